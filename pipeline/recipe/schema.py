import difflib
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pipeline.record import Record

SECRET = re.compile(r"(^|[-_])(api[-_]?key|token|secret|password|credentials?)$|ACCESS_KEY", re.I)
OURS = {"model", "host", "port", "served-model-name", "config", "uds"}


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _key(spelled: Any) -> str:
    return str(spelled).strip().lower().replace("-", "_")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _no_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    if secret := next(filter(SECRET.search, settings), None):
        raise ValueError(
            f"{re.split('[:= ]', secret)[0]} is a secret, and a recipe is shared. "
            "Set it in the environment of the command instead"
        )
    return settings


def _variables(env: dict[str, str]) -> dict[str, str]:
    _no_secrets({name: value for name, value in env.items() if value != f"${{{name}}}"})
    return env


def _flag_names(flags: dict[str, Any]) -> dict[str, Any]:
    named = {name.lstrip("-").replace("_", "-"): value for name, value in flags.items()}
    if taken := sorted(OURS & set(named)):
        raise ValueError(f"tuneship sets {taken[0]} itself; remove it")
    return _no_secrets(named)


Lower = BeforeValidator(_lower)
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]*$"
Name = Annotated[str, Field(pattern=NAME_PATTERN, max_length=96)]
Share = Annotated[float, Field(ge=0, le=1)]
SchemeName = Literal["bf16", "fp8", "fp8-static", "fp8-block", "int8", "awq", "gptq", "gptq8"]
Format = Literal["compressed-tensors", "native"]
Flags = dict[str, Any]


class Section(Record):
    """Forgives the letter case of keys, and suggests a key for one that it doesn't know."""

    model_config = ConfigDict(
        use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keyed: dict[str, Any] = {}
        for spelled, value in given.items():
            key = _key(spelled)
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key, cls.model_fields, 1)
                hint = f"Did you mean {close[0]}?" if close else ""
                raise ValueError(
                    f"unknown key {spelled!r}. {hint or 'Known: ' + ', '.join(cls.model_fields)}"
                )
            if key in keyed:
                raise ValueError(f"{key} is given twice")
            keyed[key] = value
        return {
            key: value
            for key, value in keyed.items()
            if value is not None or type(None) in _members(cls.model_fields[key].annotation)
        }


def _members(annotation: Any) -> tuple[Any, ...]:
    return tuple(getattr(annotation, "__args__", ()))


class Adapter(Section):
    path: str
    """A hub id, an adapter's folder or a trainer's output folder."""
    weight: float = 1.0
    """Multiplies this adapter's LoRA update."""


def _adapter(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Prebuilt(Section):
    name: Name
    path: str
    """A checkpoint that AutoAWQ, AutoGPTQ or llm-compressor made from the same fine-tune."""


class Calibration(Section):
    samples: PositiveInt = 128
    """Token windows that the quantizer sees."""
    length: Annotated[int, Field(ge=16)] = 2048
    """Tokens in each window."""
    general_share: Share = 0.25
    """The share of windows filled with general text."""
    general_data: str | None = None
    """A file or hub data set of general text. Default: text sampled from the base model."""
    kv_scales: bool = False
    """Calibrate scales for an FP8 KV cache. vLLM then uses one by default."""
    seed: int = 0


class Quality(Section):
    max_kl: PositiveFloat = 0.10
    """Limit on mean KL(tuned, artifact), in nats, on held-out data."""
    min_top1: Share = 0.88
    """Least share of positions at which both models put the same token first."""
    min_retention: Annotated[float, Field(le=1)] | None = 0.5
    """Least 1 - KL(tuned, artifact) / KL(tuned, base). null: report it only."""
    max_general_kl: PositiveFloat | None = None
    """Limit on mean KL on general text. null: warn above 0.25."""
    samples: PositiveInt = 64
    """Held-out rows to measure on."""
    length: Annotated[int, Field(ge=16)] = 1024
    """Tokens kept of each."""
    generations: PositiveInt = 16
    """Held-out prompts that each server must answer as soundly as the reference."""
    generation_tokens: Annotated[int, Field(ge=8)] = 256
    """The token limit of those answers."""
    repair: bool = True
    """Keep the most sensitive layers in 16 bits when a 4-bit artifact misses a limit."""


class Slo(Section):
    ttft_ms: PositiveFloat | None = None
    """Limit on the time to the first token."""
    tpot_ms: PositiveFloat | None = None
    """Limit on the mean time for each later token."""
    attainment: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of requests that must meet every limit."""


PRESETS = {
    "chat": {"input_tokens": 512, "output_tokens": 256, "prefix_tokens": 128},
    "long-documents": {"input_tokens": 6144, "output_tokens": 256, "concurrency": 8},
    "batch": {"input_tokens": 1024, "output_tokens": 128, "concurrency": 256},
}


class Workload(Section):
    preset: Annotated[Literal["chat", "long-documents", "batch"], Lower] | None = None
    """Typical lengths and streams, for the keys below that are left out."""
    objective: Annotated[Literal["goodput", "latency", "throughput"], Lower] | None = None
    """Default: goodput if there is an SLO, else throughput."""
    slo: Slo = Slo()
    concurrency: PositiveInt | None = None
    """Streams in the closed-loop probes. Default: 64 on a GPU, 4 on a CPU; 1 for latency."""
    rate: PositiveFloat | None = None
    """Requests a second. With the latency objective, measure at this rate instead."""
    input_tokens: PositiveInt | None = None
    """Prompt length. Default: the prompts in the data, as they are."""
    output_tokens: Annotated[int, Field(ge=2)] | None = None
    """Answer length. Default: that of the answers in the data, else 128."""
    prefix_tokens: NonNegativeInt = 0
    """How many of input_tokens all prompts share, as with a system prompt."""
    trace: str | None = None
    """A file of recorded requests, each with input_length and output_length in tokens."""

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keys = {_key(key): value for key, value in given.items() if value is not None}
        preset = PRESETS.get(str(_lower(keys.get("preset"))), {})
        return given | {key: value for key, value in preset.items() if key not in keys}

    @property
    def has_slo(self) -> bool:
        return bool(self.slo.ttft_ms or self.slo.tpot_ms)

    @property
    def goal(self) -> str:
        return self.objective or ("goodput" if self.has_slo else "throughput")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.objective == "goodput" and not self.has_slo:
            raise ValueError("goodput needs an SLO, such as slo: {ttft_ms: 500, tpot_ms: 30}")
        if self.rate and self.goal != "latency":
            raise ValueError(f"rate goes with objective: latency, and this one is {self.goal}")
        if self.prefix_tokens and self.prefix_tokens >= (self.input_tokens or 0):
            raise ValueError("prefix_tokens is a part of input_tokens, so that must be larger")
        if self.trace and (self.input_tokens or self.output_tokens):
            raise ValueError("a trace gives the lengths; remove the preset or the token counts")
        return self


class Target(Section):
    gpu: str | None = None
    """A card's name, `cpu`, or `sm=8.6,memory=48`. Default: this machine's."""
    count: PositiveInt = 1
    """GPUs that one deployment uses."""
    max_memory_gib: PositiveFloat | None = None
    """Use no more of each GPU than this, in any step."""


class PoolTarget(Target):
    pool: Name
    """The Prefect work pool whose workers have this GPU."""
    workload: Workload | None = None
    """Default: the recipe's."""


class EngineSettings(Section):
    command: Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)] | None = None
    """What stands for `vllm`. `{model}` in it becomes the model's folder, for a mount."""
    flags: Annotated[Flags, AfterValidator(_flag_names)] = {}
    """`vllm serve` flags that every candidate gets, and the manifest keeps."""
    env: Annotated[dict[str, str], AfterValidator(_variables)] = {}
    """Environment variables. The manifest keeps the values of known tuning settings only."""
    start_timeout_s: PositiveFloat = 900


class Tuning(Section):
    probe_s: PositiveFloat = 3
    """How long a probe keeps sending requests."""
    rounds: Annotated[int, Field(ge=2)] = 3
    """Probes of each server in each start."""
    starts: PositiveInt = 2
    """Fresh starts of the finalists and the baseline. A close race gets up to 3 times as many."""
    flags: bool = True
    """Search flags as well as artifacts. Flags in engine.flags are never changed."""
    budget_s: PositiveFloat = 1800
    """After the race has taken this long, it tries no more flags and adds no more starts."""


class Recipe(Section):
    version: Literal[1] = 1
    """The recipe format."""
    name: Name
    """What the model is published and served as."""
    base: str
    """A hub id, optionally with `@revision`, or a folder."""
    adapters: Annotated[
        tuple[Annotated[Adapter, BeforeValidator(_adapter)], ...], BeforeValidator(_listed)
    ] = ()
    """None: ship the base as it is."""
    data: str | None = None
    """A file or a hub data set, split into calibration, drift text and benchmark prompts."""
    candidates: (
        Annotated[
            tuple[Annotated[SchemeName | Prebuilt, Lower], ...],
            BeforeValidator(_listed),
            Field(min_length=1),
        ]
        | None
    ) = None
    """Default: what the plan finds worth trying."""
    format: Annotated[Format, Lower] = "compressed-tensors"
    """native: the AutoAWQ, AutoGPTQ and vLLM FP8 layouts, for the schemes that have one."""
    context_length: PositiveInt | None = None
    """The context to serve. Past the model's own, YaRN is written into its config."""
    trust_remote_code: bool = False
    """Allow Python files that come with the model to run."""
    ignore: Annotated[tuple[Annotated[str, Lower], ...], BeforeValidator(_listed)] = ()
    """Rules that are neither reported nor fixed."""
    calibration: Calibration = Calibration()
    quality: Quality = Quality()
    workload: Workload = Workload()
    target: Target = Target()
    targets: tuple[PoolTarget, ...] = ()
    """In place of target: several, each raced on its own work pool, for one manifest."""
    engine: EngineSettings = EngineSettings()
    tuning: Tuning = Tuning()
    publish: Annotated[tuple[str, ...], BeforeValidator(_listed)] | None = None
    """Folders, or hf://, mlflow:// and oci:// registries. Default: `registry` in --out."""

    @model_validator(mode="after")
    def _one_kind_of_target(self) -> Self:
        if self.targets and self.target != Target():
            raise ValueError("give target or targets, not both")
        return self

    @model_validator(mode="after")
    def _distinct_candidates(self) -> Self:
        names = [c if isinstance(c, str) else c.name for c in self.candidates or ()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"candidates lists {twice} twice")
        if any(isinstance(c, Prebuilt) and c.name == "bf16" for c in self.candidates or ()):
            raise ValueError("bf16 names the unquantized weights; give the checkpoint another name")
        return self
