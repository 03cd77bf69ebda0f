"""CUDA graphs that hold a whole step, attention included, for a GPU that waits for its host.

By default vLLM has such graphs only for steps that decode alone. In a step that also holds a
prompt, the host launches each layer's attention between two smaller graphs. Triton's attention can
be captured for any batch. FlashAttention's graphs fix the longest query, which garbles mixed ones.
"""

from collections.abc import Mapping
from typing import Any

from pipeline.checkpoint.layout import read_layout
from pipeline.engines.launch import Flag
from pipeline.engines.roofline import decode_ceiling
from pipeline.engines.tuning import Deployment

COMPILATION, MODE = "compilation-config", "cudagraph_mode"
GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
FULL = {MODE: "FULL"}
SETTLING_FLAGS = {
    "attention-backend",
    "attention-config",
    COMPILATION,
    "enforce-eager",
    "optimization-level",
}
TRITON_READS_FP8_FROM = 89
REASON = (
    "The GPU waits for the host, which launches a whole step at once if one CUDA graph holds it. "
    "With prompts in the step, that takes Triton's attention."
)


def has_own_graph_settings(flags: Mapping[str, Any]) -> bool:
    """Whether the flags turn graphs off, or may set their sizes in a place of their own."""
    return "enforce-eager" in flags or flags.get(COMPILATION, FULL) != FULL


def full_graph_flags(
    deployment: Deployment, longest_step_ms: float, may_use_fp8_cache: bool = False
) -> list[Flag]:
    """There are none where reading the weights takes longer than `longest_step_ms`."""
    shape, device, pinned = deployment.shape, deployment.device, deployment.recipe.engine.flags
    if device.is_cpu or not shape or SETTLING_FLAGS & {name.split(".")[0] for name in pinned}:
        return []
    if any(layer.kind in ("latent", "state") for layer in shape.cache):  # Triton's serves neither
        return []
    if shape.tower:  # a graph would keep no image's span, within which some models attend both ways
        return []
    has_fp8_cache = (
        may_use_fp8_cache
        or str(pinned.get("kv-cache-dtype")).startswith("fp8")
        or deployment.config.get("quantization_config", {}).get("kv_cache_scheme")
    )
    if has_fp8_cache and device.capability < TRITON_READS_FP8_FROM:
        return []
    ceiling = decode_ceiling(shape, read_layout(deployment.config), device)
    if not ceiling or 1000 / ceiling > longest_step_ms:
        return []
    return [
        Flag(name="attention-backend", value="TRITON_ATTN", reason=REASON),
        Flag(name=COMPILATION, value=FULL, reason=REASON),
    ]
