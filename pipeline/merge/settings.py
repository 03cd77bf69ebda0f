"""The settings in adapter_config.json that affect a merge, converted to the types peft expects.

peft doesn't check them, and scripts and YAML files leave values such as 8.0, "16" and "false".
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from pipeline.errors import BadInput

MAX_ALPHA = 1e9
UNSET = ("", "none", "null", "false")


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return value


def _compiles(pattern: str) -> str:
    try:
        re.compile(rf"(.*\.)?({pattern})$")  # as peft embeds it
    except re.error as error:
        raise ValueError(str(error)) from None
    return pattern


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Rank = Annotated[int, Field(gt=0), BeforeValidator(_refuse_bool)]
Alpha = Annotated[float, Field(gt=0, le=MAX_ALPHA), BeforeValidator(_refuse_bool)]
AlphaOrZero = Annotated[float, Field(ge=0, le=MAX_ALPHA), BeforeValidator(_refuse_bool)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)]
Pattern = Annotated[str, AfterValidator(_compiles)]
Names = Annotated[list[Pattern], BeforeValidator(_as_list)]

SWITCH = (bool, "true or false")
MODULES = (list[str] | re.Pattern[str], "a list of module names, or a regular expression")
# Each setting's type, and how a message describes that.
TYPES: dict[str, tuple[Any, str]] = {
    "r": (Rank, "a positive whole number"),
    "lora_alpha": (Alpha, "a positive number of at most 1e9"),
    "rank_pattern": (dict[Pattern, Rank], "a map from regular expressions to positive ranks"),
    "alpha_pattern": (dict[Pattern, AlphaOrZero], "a map from regular expressions to alphas"),
    "use_rslora": SWITCH,
    "use_dora": SWITCH,
    "lora_bias": SWITCH,
    "ensure_weight_tying": SWITCH,
    "fan_in_fan_out": SWITCH,
    "target_modules": MODULES,
    "exclude_modules": MODULES,
    "layers_to_transform": (list[Index] | Index, "a layer's number, or a list of them"),
    "layers_pattern": (list[Pattern] | Pattern, "the name of the model's list of layers"),
    "bias": (Literal["none", "all", "lora_only"], "none, all or lora_only"),
    "target_parameters": (Names, "a list of parameter names"),
    "modules_to_save": (Names, "a list of module names"),
    "trainable_token_indices": (
        list[Index] | dict[str, list[Index]],
        "a list of token ids, or a map from module names to such lists",
    ),
}
REQUIRED = ("r", "lora_alpha")


def is_set(value: Any) -> bool:
    """False for every way of writing null, false or empty. The number 0 is a value."""
    if isinstance(value, str):
        return value.strip().lower() not in UNSET
    return value is not False and value not in (None, [], {})


def lora_settings(settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The arguments for peft's LoraConfig."""
    converted = {}
    for name, (kind, expected) in TYPES.items():
        value = settings.get(name)
        if not is_set(value) and name not in REQUIRED:
            continue
        try:
            typed = TypeAdapter(kind).validate_python(value)
        except ValidationError:
            found = json.dumps(value, ensure_ascii=False)[:80] if name in settings else "missing"
            raise BadInput(
                f"{path}: {name} is {found}; expected {expected}. Set it to what training used."
            ) from None
        converted[name] = typed.pattern if isinstance(typed, re.Pattern) else typed
    return converted
