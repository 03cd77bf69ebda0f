"""peft's own layers, given one module's tensors at a time."""

import warnings
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import layer as peft_layers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from pipeline.errors import BadInput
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


def expert_updates(base: Base, name: str, loras: list[Lora]) -> dict[str, Tensor]:
    """The update of a fused experts parameter, cut into the tensors that the base stores."""
    path, _, attribute = name.rpartition(".")
    shape = base.parameters[name].shape
    holder: Any = nn.Module()
    holder.register_parameter(attribute, nn.Parameter(torch.zeros(1).expand(shape), False))
    holder.is_transposed = getattr(base.model.get_submodule(path), "is_transposed", False)
    update = torch.zeros(shape)
    for lora in loras:
        with warnings.catch_warnings(action="ignore"):
            layer = _peft_layer(peft_layers.ParamWrapper, holder, lora, parameter_name=attribute)
        for factor, part in ((layer.lora_A[NAME], lora.a), (layer.lora_B[NAME], lora.b)):
            if part.shape != tuple(factor.weight.shape):
                raise BadInput(
                    f"{part.key.text} has the shape {list(part.shape)}, and this peft lays it out "
                    f"as {list(factor.weight.shape)}. Merge it with the peft that trained it."
                )
            factor.weight.data = part.load().float()
        update += layer.get_delta_weight(NAME)
    pieces = base.pieces[name]
    if len(pieces) == 1 and base.shape(pieces[0]) == tuple(shape):
        return {pieces[0]: update}
    updates: dict[str, Tensor] = revert_weight_conversion(base.model, {name: update})
    if {k: tuple(t.shape) for k, t in updates.items()} != {k: base.shape(k) for k in pieces}:
        raise BadInput(
            f"Can't tell how {name} maps to the experts in {base.checkpoint.folder}. "
            "Load and save the base with this transformers, then merge into that copy."
        )
    return updates
