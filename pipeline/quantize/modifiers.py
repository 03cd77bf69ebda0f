"""Each scheme as llm-compressor's modifiers."""

from typing import Any

import torch
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

from pipeline.checkpoint.layout import BLOCK, ROUTER, TOWER, Layout
from pipeline.checkpoint.loading import Model
from pipeline.quantize.job import Job
from pipeline.quantize.wiring import awq_pairs, smoothquant_pairs

LEFT_ALONE = [r"re:(.*\.)?(lm_head|embed_out)$", f"re:{ROUTER.pattern}", f"re:{TOWER.pattern}"]
KV_SCALES = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}
SMOOTHING = 0.8


def _group(layout: Layout) -> dict[str, Any]:
    number = {"num_bits": layout.bits, "type": layout.number}
    weights: dict[str, Any] = number | {"symmetric": layout.symmetric, "strategy": layout.scales}
    if layout.scales == "group":
        weights["group_size"] = layout.group_size
    if layout.scales == "block":
        weights["block_structure"] = [BLOCK, BLOCK]
    inputs = {
        "token": {"strategy": "token", "dynamic": True},
        "group": {"strategy": "group", "group_size": BLOCK, "dynamic": True},
        "static": {"strategy": "tensor", "dynamic": False, "observer": "static_minmax"},
    }.get(layout.activations or "")
    return {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs and number | inputs,
    }


def modifiers(model: Model, job: Job, damping: float, offloaded: bool) -> list[Any]:
    settings = {
        "config_groups": {"group_0": _group(job.layout)},
        "ignore": LEFT_ALONE,
        "kv_cache_scheme": KV_SCALES if job.has_kv_scales else None,
    }
    if job.layout.number == "float":
        return [QuantizationModifier(**settings)]
    if job.scheme == "awq":
        cache = {"offload_device": torch.device("cpu")} if offloaded else {}
        return [AWQModifier(mappings=awq_pairs(model), **cache), QuantizationModifier(**settings)]
    # Its batches are sized by the card's free memory, whatever this process may use of it.
    batched = None if offloaded else 2 if job.fast else "auto"
    gptq = GPTQModifier(
        **settings, actorder="static", dampening_frac=damping, batched_quantization=batched
    )
    if job.scheme != "int8":
        return [gptq]
    return [
        SmoothQuantModifier(smoothing_strength=SMOOTHING, mappings=smoothquant_pairs(model)),
        gptq,
    ]
