"""What an adapter's tensor names mean, and which of the base's tensors they belong to."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

PEFT_PREFIX = "base_model.model."
WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
Role = Literal["A", "B", "B_bias", "magnitude", "tokens", "trained", "frozen", "whole"]

# Each factor's name as peft saves it, and as it may appear with the adapter's name left in.
_NAME = r"(\.(?!weight$|bias$)\w+)?"
_FACTORS: list[tuple[Role, str, str]] = [
    ("A", "lora_A.weight", rf"lora_A{_NAME}\.weight"),
    ("B", "lora_B.weight", rf"lora_B{_NAME}\.weight"),
    ("B_bias", "lora_B.bias", rf"lora_B{_NAME}\.bias"),
    ("A", "lora_embedding_A", rf"lora_embedding_A{_NAME}"),
    ("B", "lora_embedding_B", rf"lora_embedding_B{_NAME}"),
    ("magnitude", "lora_magnitude_vector", rf"lora_magnitude_vector{_NAME}(\.weight)?"),
    (
        "tokens",
        "token_adapter.trainable_tokens_delta",
        rf"token_adapter\.trainable_tokens_delta{_NAME}",
    ),
]
_COPIES: list[tuple[Role, str]] = [
    ("trained", r"\.modules_to_save(\.default)?(?=\.)"),
    ("frozen", r"\.(original_module|(token_adapter\.)?base_layer)(?=\.)"),
]


@dataclass(frozen=True)
class Key:
    text: str
    role: Role
    target: str  # the parameter that it changes, in the adapter's own naming
    factor: str = ""  # peft's suffix for it, if it is not a whole parameter

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]


def parse_key(text: str) -> Key:
    name = WRAPPERS.sub("", text).removeprefix(PEFT_PREFIX)
    for role, factor, pattern in _FACTORS:
        if found := re.fullmatch(rf"(.+?)\.{pattern}", name):
            return Key(text, role, f"{found[1]}.weight", factor)
    for role, marker in _COPIES:
        if re.search(marker, name):
            return Key(text, role, re.sub(marker, "", name))
    return Key(text, "whole", name)


@dataclass(frozen=True)
class Renaming:
    """Swaps one leading path for another. A name outside that path stays as it is."""

    old: str = ""
    new: str = ""

    def __call__(self, name: str, known: Collection[str]) -> str:
        renamed = self.new + name.removeprefix(self.old) if name.startswith(self.old) else name
        return renamed if renamed in known else name

    def __str__(self) -> str:
        return f"{self.old + '*'!r} to {self.new + '*'!r}"


def _tails(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name that keeps its layer number and its module in the tail."""
    parts = name.split(".")
    numbered = next((i for i, part in enumerate(parts) if part.isdigit()), len(parts))
    for cut in range(max(1, min(numbered, len(parts) - 1))):
        yield "".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])


def renamings(
    keys: list[Key], known: dict[str, str], fits: Callable[[Key, str], bool]
) -> list[Renaming]:
    """Every distinct renaming under which all keys fit. `known` maps names to tensors."""
    strays = [key.target for key in keys if key.target not in known]
    if not strays:
        return [Renaming()]
    outcomes: dict[tuple[str, ...], Renaming] = {}
    for old, tail in _tails(max(strays, key=len)):
        for new in sorted(n.removesuffix(tail) for n in known if f".{n}".endswith(f".{tail}")):
            rename = Renaming(old, new)
            tensors = tuple(known.get(rename(key.target, known), "") for key in keys)
            if all(name and fits(key, name) for key, name in zip(keys, tensors, strict=True)):
                outcomes.setdefault(tensors, rename)
    return list(outcomes.values())
