"""A launch command, read as vLLM's parser reads it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.engines.vllm.explain import rules
from pipeline.engines.vllm.flag_table import flag_table, nearest
from pipeline.engines.vllm.flags import arguments
from pipeline.errors import BadInput
from pipeline.findings import Finding
from pipeline.recipe.load import read_yaml

_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Z][A-Z0-9_]*)=(.*)")
_IMAGE = re.compile(r"(?:[\w.:-]+/)+vllm[\w-]*(?::v?(?P<version>\d+\.\d+[\d.]*)?[\w.-]*)?")
_FLAG = re.compile(r"--?[A-Za-z].*", re.S)
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_NO_SWAP = "vLLM doesn't swap: it computes a preempted request again."
REMOVED = {
    "--swap-space": _NO_SWAP,
    "--preemption-mode": _NO_SWAP,
    "--use-v2-block-manager": "There is only one block manager.",
    "--disable-log-requests": "Requests are logged only with --enable-log-requests.",
}
INVENTED = {
    "flash-att": "vLLM picks FlashAttention itself, where the GPU has it.",
    "log-stats": "Statistics are logged by default.",
    "scheduler-policy": "--scheduling-policy exists, and sets priorities, not speed.",
    "max-parallel-requests": "--max-num-seqs limits the requests in a batch.",
    "max-batch-size": "--max-num-seqs limits the requests in a batch.",
    "continuous": "Batching is always continuous.",
}


@dataclass
class Launch:
    vllm: str
    env: dict[str, str]
    model: str | None = None
    flags: dict[str, str | bool] = field(default_factory=dict)  # by full name, without dashes
    findings: list[Finding] = field(default_factory=list)

    def text(self, name: str) -> str:
        return value if isinstance(value := self.flags.get(name), str) else ""

    def number(self, name: str) -> float | None:
        """None if it is absent, or a word such as auto."""
        found = re.fullmatch(r"(\d*\.?\d+)([kmgKMG]?)", self.text(name))
        return float(found[1]) * _SCALES.get(found[2], 1) if found else None

    def ranks(self, kind: str) -> int:
        return int(self.number(f"{kind}-parallel-size") or 1)


@dataclass(frozen=True)
class Command:
    env: dict[str, str]
    words: list[str]  # what vLLM's parser gets
    vllm: str | None = None  # from an image's tag


def split_command(launch: Sequence[str] | str) -> Command:
    words = [launch] if isinstance(launch, str) else list(launch)
    if len(words) == 1:
        try:
            words = shlex.split(re.sub(r"\\\r?\n", " ", words[0]), comments=True)
        except ValueError as error:
            raise BadInput(f"Can't split the command into words: {error}.") from None
    env, version, start = {}, None, None
    in_container = any(Path(word).name in ("docker", "podman") for word in words[:3])
    for at, word in enumerate(words):
        if assigned := _ASSIGNMENT.fullmatch(word):
            env[assigned[1]] = assigned[2]
        elif word.startswith("vllm.entrypoints"):
            return Command(env, words[at + 1 :], version)
        elif Path(word).name == "vllm" and words[at + 1 : at + 2] == ["serve"]:
            return Command(env, words[at + 2 :], version)
        elif in_container and start is None and (image := _IMAGE.fullmatch(word)):
            version, start = image["version"], at + 1
    if start is None:
        raise BadInput(
            "Found no `vllm serve`, vLLM module or vLLM image in the command. "
            "Write it as: tuneship explain --gpu A10 -- vllm serve MODEL ..."
        )
    return Command(env, words[start + (words[start : start + 1] == ["serve"]) :], version)


def _unknown(spelled: str, vllm: str) -> Finding:
    if why := REMOVED.get(spelled):
        return rules.REMOVED_FLAG.found(f"vLLM {vllm} has no {spelled}. {why}", flag=spelled)
    hint = next((f" {why}" for part, why in INVENTED.items() if part in spelled), None)
    message = f"vLLM {vllm} has no flag {spelled}.{hint or nearest(spelled, vllm)}"
    return rules.UNKNOWN_FLAG.found(message, flag=spelled)


def _resolve(spelled: str, launch: Launch) -> str | None:
    table = flag_table(launch.vllm)
    if spelled in table:
        return spelled
    longer = [one for one in table if one.startswith(spelled)]
    if len(longer) != 1:
        launch.findings.append(_unknown(spelled, launch.vllm))
        return None
    message = f"There is no {spelled}, and vLLM reads it as {longer[0]}."
    launch.findings.append(rules.FLAG_PREFIX.found(message, flag=spelled, read_as=longer[0]))
    return longer[0]


def _groups(words: Sequence[str]) -> Iterator[tuple[str | None, list[str]]]:
    """Each flag, with the words up to the next one."""
    flag, rest = None, list[str]()
    for word in words:
        if _FLAG.fullmatch(word):
            yield flag, rest
            word = re.sub(r"^-O=?(?=\d$)", "--optimization-level=", word)
            flag, equals, value = word.partition("=")
            rest = [value] if equals else []
        else:
            rest.append(word)
    yield flag, rest


def _take(words: Sequence[str], launch: Launch) -> None:
    for given, rest in _groups(words):
        if given is None:
            launch.model = rest[0] if rest else launch.model
            continue
        name, dotted, _ = given.partition(".")
        if not (spelled := _resolve(name.replace("_", "-"), launch)):
            continue
        flag = flag_table(launch.vllm)[spelled]
        if flag.values == "none":
            launch.flags[flag.name] = spelled == f"--{flag.name}" or spelled[1] != "-"
        else:
            launch.flags[flag.name] = " ".join(rest if flag.values == "many" else rest[:1])
        extra = [] if flag.values == "many" else rest[flag.values == "one" :]
        if extra and (launch.model or extra[0].lower() in ("true", "false")):
            takes = "is a switch and takes no" if flag.values == "none" else "takes one"
            launch.findings.append(rules.INVALID_VALUE.found(f"{spelled} {takes} value."))
        elif extra:
            launch.model = extra[0]
        elif not dotted and rest and flag.refuses(rest[0]):
            message = f"{spelled} has no value {rest[0]}. It takes {', '.join(flag.choices)}."
            launch.findings.append(rules.INVALID_VALUE.found(message, flag=spelled))


def _config_words(path: Path, launch: Launch) -> list[str]:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise BadInput(f"{path} must map flags to values.")
    for key, value in list(settings.items()):
        dropped = value is False and (launch.vllm.startswith("0.26") or "_" in str(key))
        if dropped or value is None:
            what = "ignores it" if dropped else 'reads it as the word "None"'
            message = f"{key} is {'false' if dropped else 'null'} in {path.name}, and vLLM {what}."
            launch.findings.append(rules.CONFIG_MISREAD.found(message, key=key))
            del settings[key]
    return arguments({str(key): value for key, value in settings.items()})


def read_launch(command: Command, vllm: str) -> Launch:
    launch, words = Launch(vllm, command.env), command.words
    if any(word.startswith("--config=") for word in words):
        message = "vLLM ignores --config=FILE, so nothing in that file applies."
        launch.findings.append(rules.CONFIG_MISREAD.found(message))
    if "--config" in words[:-1]:
        _take(_config_words(Path(words[words.index("--config") + 1]), launch), launch)
    _take(words, launch)
    launch.model = launch.model or launch.text("model") or None
    return launch
