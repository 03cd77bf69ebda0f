"""Each scheme as llm-compressor's modifiers."""

from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modeling.offset_norm import CalibrationOffsetNorm
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

from pipeline.checkpoint.layout import BLOCK, ROUTER, TOWER, Layout
from pipeline.checkpoint.loading import Model, decoder_layers
from pipeline.quantize.job import Job
from pipeline.quantize.wiring import Wiring

# Linear attention's gates have one or two outputs a head, too few for the quantized kernels.
LEFT_ALONE = [f"re:{ROUTER.pattern}", f"re:{TOWER.pattern}", r"re:.*\.in_proj_(a|b|ba)$"]
# vLLM unpacks DeepSeek's kv_b_proj to decode, and fails on a quantized one with a cached prefix.
LEFT_ALONE.append(r"re:.*\.kv_b_proj$")
KV_SCALES = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}
SMOOTHING = 0.8
AUTOROUND_ITERATIONS = 200  # for each layer


def storable_scales(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The nearest scales after which `weight - 1` is a bfloat16 number.

    Gemma's and Qwen3.5's norms store that difference. A smoothed weight is often near 0.02, where
    rounding it would be off by up to a tenth, with nothing to balance that.
    """
    weight = weight.to(scales.device, torch.float32)
    stored = (weight / scales - 1).bfloat16().float() + 1
    stored = torch.where(stored == 0, weight.sign() * 2**-8, stored)
    return torch.where(weight == 0, scales, weight / stored).to(scales.dtype)


class OffsetNormSmoothQuantModifier(SmoothQuantModifier):  # type: ignore[misc]
    """SmoothQuant, with scales that a norm which adds 1 to its weights can hold."""

    def _calculate_smoothing_scales(self, balance_layers: Any, activation_scales: Any) -> Any:
        scales = super()._calculate_smoothing_scales(balance_layers, activation_scales)
        mappings: Any = self.resolved_mappings_
        norm = next(one.smooth_layer for one in mappings if one.balance_layers is balance_layers)
        offset = isinstance(norm, CalibrationOffsetNorm)
        return storable_scales(norm.weight, scales) if offset else scales


def _group(layout: Layout) -> dict[str, Any]:
    if layout.is_nvfp4:
        return dict(preset_name_to_scheme("NVFP4", ["Linear"]))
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


def _outside_layers(model: Model) -> list[str]:
    """Output heads, and projectors that text never reaches, whatever their names."""
    inside = set(decoder_layers(model).modules())
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and module not in inside
        and not TOWER.fullmatch(name)
    ]


def _autoround(settings: dict[str, Any], offloaded: bool) -> Any:
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    batch = 2 if offloaded else 8
    return AutoRoundModifier(
        **settings, iters=AUTOROUND_ITERATIONS, batch_size=batch, enable_torch_compile=False
    )


def modifiers(model: Model, wiring: Wiring, job: Job, damping: float, offloaded: bool) -> list[Any]:
    settings = {
        "config_groups": {"group_0": _group(job.layout)},
        "ignore": [*LEFT_ALONE, *_outside_layers(model), *wiring.unreached],
        "kv_cache_scheme": KV_SCALES if job.has_kv_scales else None,
    }
    if job.scheme == "autoround":
        return [_autoround(settings, offloaded)]
    if not job.uses_gptq and not (job.scheme == "awq" and wiring.pairs):
        return [QuantizationModifier(**settings)]
    if job.scheme == "awq":
        cache = {"offload_device": torch.device("cpu")} if offloaded else {}
        useful = (pair for pair in wiring.pairs if not pair.readers[0].endswith("kv_b_proj$"))
        mappings = [AWQMapping(pair.source, pair.readers) for pair in useful]
        return [AWQModifier(mappings=mappings, **cache), QuantizationModifier(**settings)]
    # Its batches are sized by the card's free memory, whatever this process may use of it.
    batched = None if offloaded else 2 if job.fast else "auto"
    gptq = GPTQModifier(
        **settings, actorder="static", dampening_frac=damping, batched_quantization=batched
    )
    # OLMo 2's norms follow its blocks, so only its MLP can be smoothed.
    pairs = [pair for pair in wiring.pairs if pair.from_norm] or [
        pair for pair in wiring.pairs if pair.source.endswith(r"\.up_proj$")
    ]
    if job.scheme != "int8" or not job.smooths or not pairs:
        return [gptq]
    smoothed = [[pair.readers, pair.source] for pair in pairs]
    return [OffsetNormSmoothQuantModifier(smoothing_strength=SMOOTHING, mappings=smoothed), gptq]
