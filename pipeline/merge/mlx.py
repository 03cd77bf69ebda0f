"""An mlx-lm adapter's settings and tensors, translated into peft's.

mlx-lm computes `scale * x @ lora_a @ lora_b`, so its factors are the transposes of peft's. Those
for experts are stacked, and not transposed.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor

from pipeline.checkpoint import values
from pipeline.checkpoint.tensors import Shape, Slot, read_header
from pipeline.errors import BadInput
from pipeline.merge.settings import Alpha, Rank

FACTORS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
EXPERTS = re.compile(r"(.+?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+)")
FUSE = "Export a whole model with mlx_lm.fuse, and give that as the base."

Translated = tuple[str, str, Shape, Callable[[], Tensor]]  # its name, peft's, its shape, its values


class LoraParameters(BaseModel):
    rank: Rank
    scale: Alpha


def peft_settings(settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    kind = settings.get("fine_tune_type") or ("dora" if settings.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise BadInput(f"{path}: mlx-lm's fine_tune_type is {kind}; expected lora or dora. {FUSE}")
    try:
        given = LoraParameters.model_validate(settings.get("lora_parameters"))
    except ValidationError:
        raise BadInput(
            f"{path}: mlx-lm's lora_parameters is {json.dumps(settings.get('lora_parameters')):.80}"
            "; expected a positive rank and scale. Set them to what training used."
        ) from None
    return {"r": given.rank, "lora_alpha": given.scale * given.rank, "use_dora": kind == "dora"}


def _transposed(slot: Slot) -> Tensor:
    return values.read(slot).t().contiguous()


def _rows(slot: Slot, index: int, step: int, shape: Shape) -> Tensor:
    return values.read(slot, (index * step, (index + 1) * step)).reshape(shape)


def read_tensors(path: Path) -> Iterator[Translated]:
    slots = read_header(path)
    for name, slot in slots.items():
        module, _, factor = name.rpartition(".")
        b = slots.get(f"{module}.lora_b")
        experts = EXPERTS.fullmatch(module) if b and len(b.shape) == 3 else None
        if factor in FACTORS and len(slot.shape) <= 2 and not experts:
            yield name, f"{module}.{FACTORS[factor]}", slot.shape[::-1], partial(_transposed, slot)
        elif factor in FACTORS and b and experts and len(slot.shape) > 1 and 0 not in b.shape:
            step = slot.shape[0] // b.shape[0]  # early versions store lora_a as one tall matrix
            shape = (step, slot.shape[1]) if len(slot.shape) == 2 else slot.shape[1:]
            for index in range(b.shape[0]):
                renamed = f"{experts[1]}.experts.{index}.{experts[2]}.{FACTORS[factor]}"
                yield name, renamed, shape, partial(_rows, slot, index, step, shape)
        else:
            raise BadInput(
                f"{path}: {name} is not a LoRA factor that tuneship knows, and mlx-lm may lay it "
                f"out differently from the base. {FUSE}"
            )
