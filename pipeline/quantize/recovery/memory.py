"""Fitting recovery's training into the memory that there is."""

from dataclasses import dataclass

import torch

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.loading import Model, decoder_layers
from pipeline.errors import BadInput
from pipeline.runtime.hardware import GIB

LEAST_BATCH_TOKENS = 256
TRAINED_BYTES = 16  # a value, its gradient and AdamW's two moments, in 32 bits
SMALLEST_GROUP = 32


@dataclass(frozen=True)
class MemoryPlan:
    batch_tokens: int
    checkpointing: bool  # each layer's activations are computed again for the backward pass


def plan_memory(model: Model, free: int, batch_tokens: int) -> MemoryPlan:
    """The quickest way to train in `free` bytes. `model` has the student's shapes."""
    config, layers, item = (
        Config(model.config.to_dict()),
        decoder_layers(model),
        model.dtype.itemsize,
    )
    shapes = [one.weight.shape for one in layers.modules() if isinstance(one, torch.nn.Linear)]
    weights = sum(shape.numel() for shape in shapes)
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    widest = max(max(shape) for shape in shapes)
    experts = config.get("num_experts_per_tok", 0)
    expert_width = config.get("moe_intermediate_size", 0) or 4 * hidden

    # A 4-bit weight takes one byte. Fused experts and embeddings stay as they are.
    resident = model.get_memory_footprint() - (item - 1) * weights
    resident += TRAINED_BYTES * weights // SMALLEST_GROUP
    scratch = 16 * max(shape.numel() for shape in shapes) + min(GIB, 16 * batch_tokens * vocabulary)
    layer_per_token = item * (16 * hidden + 4 * widest + experts * (4 * expert_width + 3 * hidden))

    def spare_tokens(checkpointing: bool) -> int:
        live_layers = 2 if checkpointing else len(layers)
        unpacked = (item + 1) * weights * live_layers // len(layers)
        per_token = live_layers * layer_per_token + item * (len(layers) * hidden + 3 * vocabulary)
        left = 0.9 * free - resident - scratch - unpacked
        return int(left // per_token)

    if (tokens := spare_tokens(False)) >= 2 * batch_tokens // 3:
        return MemoryPlan(min(tokens, batch_tokens), checkpointing=False)
    if (tokens := spare_tokens(True)) >= LEAST_BATCH_TOKENS:
        return MemoryPlan(min(tokens, batch_tokens), checkpointing=True)
    raise BadInput(
        f"Recovery doesn't fit in the {free / GIB:.1f} GiB that are free: it needs "
        f"{(resident + scratch) / GIB:.1f} GiB for this model's weights, and more for a batch. "
        "Run it on a larger GPU."
    )
