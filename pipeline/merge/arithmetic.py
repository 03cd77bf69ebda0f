"""peft's own layers, given one module's tensors at a time."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import layer as peft_layers
from torch import Tensor, nn

from pipeline.merge.base import Base
from pipeline.merge.edits import Lora

NAME = "default"


def _peft_layer(kind: Any, module: nn.Module, lora: Lora, **extra: Any) -> Any:
    dora = lora.magnitude is not None
    config = LoraConfig(use_rslora=lora.rslora, use_dora=dora, init_lora_weights=False)
    layer = kind(module, NAME, config=config, r=lora.rank, lora_alpha=lora.alpha, **extra)
    layer.set_scale(NAME, lora.weight)
    return layer.requires_grad_(False)


class RowMerger:
    """Merges into any run of a matrix's rows: LoRA and DoRA treat each output on its own."""

    def __init__(self, lora: Lora, transposed: bool) -> None:
        self.layer = _peft_layer(peft_layers.Linear, nn.Linear(1, 1, bias=False), lora)
        self.a, self.b = lora.a.load().float(), lora.b.load().float()
        self.magnitude = lora.magnitude.load().float() if lora.magnitude else None
        # A transposed matrix has its outputs in columns, and DoRA needs each of those whole.
        self.by_columns = transposed and self.magnitude is not None
        if transposed and not self.by_columns:
            self.a, self.b = self.b.T, self.a.T

    def merge(self, block: Tensor, start: int) -> None:
        rows = slice(None) if self.by_columns else slice(start, start + len(block))
        layer = self.layer
        layer.base_layer.weight.data = block.T if self.by_columns else block
        layer.lora_A[NAME].weight.data = self.a
        layer.lora_B[NAME].weight.data = self.b[rows]
        if self.magnitude is not None:
            layer.lora_magnitude_vector[NAME].weight.data = self.magnitude[rows]
        layer.merge()
        layer.merged_adapters.clear()


def fused_update(base: Base, name: str, lora: Lora) -> Callable[[int], Tensor]:
    """A function that gives one expert's update, as transformers holds that expert."""
    experts, *shape = base.parameters[name].shape
    holder: Any = nn.Module()
    holder.weight = nn.Parameter(torch.zeros(1).expand(experts, *shape), False)
    holder.is_transposed = getattr(base.module_of(name), "is_transposed", False)
    with warnings.catch_warnings(action="ignore"):
        layer = _peft_layer(peft_layers.ParamWrapper, holder, lora, parameter_name="weight")
    layer.lora_A[NAME].weight.data = lora.a.load().float()
    layer.lora_B[NAME].weight.data = lora.b.load().float()
    left, right, scale = layer.get_delta_factors(NAME)
    return lambda index: scale * left[index] @ right[index]
