"""How quantized weights are stored: the schemes that we write, and reading a config's own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeline.checkpoint.config import Config
from pipeline.errors import BadInput

PER_CHANNEL = -1
BLOCK = 128
NVFP4_GROUP = 16
FP4_CAPABILITY = 100  # Blackwell, the first GPUs with FP4 arithmetic
UNQUANTIZED = "bf16"
MXFP4 = "mxfp4"  # gpt-oss as it is published, which we read and don't write
ROUTER = re.compile(r".*\.(gate|router|router\.proj|shared_expert_gate)$")
TOWER = re.compile(
    r"(.*\.)?(embed_vision|embed_audio|vision\w*|visual|audio\w*|multi_?modal\w*|connector)\..*"
)
# vLLM serves the members of each set as one matrix.
FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")),
    *(("in_proj_qkv", "in_proj_z"), ("q_a_proj", "kv_a_proj_with_mqa")),
)
GLOBAL_SCALES = ("weight_global_scale", "input_global_scale")
PARTS = (
    *("qweight", "qzeros", "scales", "g_idx"),
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "input_scale", "input_zero_point"),
    *GLOBAL_SCALES,
)
SCALE_PARTS = ("scales", "weight_scale", "weight_scale_inv")


@dataclass(frozen=True)
class Layout:
    container: str = "compressed-tensors"  # or awq, gptq, fp8, mxfp4
    number: Literal["int", "float"] = "int"
    bits: int = 4
    symmetric: bool = True
    # With tensor_group, each group has an FP8 scale, and the tensor has a global scale too.
    scales: Literal["group", "channel", "tensor", "block", "tensor_group"] = "group"
    group_size: int = PER_CHANNEL
    activations: Literal["token", "tensor", "static", "group", "tensor_group"] | None = None
    act_order: bool = False

    @property
    def weight_only_int(self) -> bool:
        return self.number == "int" and not self.activations

    @property
    def is_nvfp4(self) -> bool:
        return (self.number, self.bits, self.scales) == ("float", 4, "tensor_group")

    @property
    def has_groups(self) -> bool:
        return self.scales in ("group", "tensor_group")

    def grouped(self, size: int) -> "Layout":
        return replace(self, group_size=size, scales="group" if size > 0 else "channel")


_FP8 = Layout(number="float", bits=8)
SCHEMES = {
    "fp8": replace(_FP8, scales="channel", activations="token"),
    "fp8-static": replace(_FP8, scales="tensor", activations="static"),
    "fp8-block": replace(_FP8, scales="block", group_size=BLOCK, activations="group"),
    "int8": Layout(bits=8, scales="channel", activations="token"),
    "awq": Layout(symmetric=False, group_size=128),
    "gptq": Layout(group_size=128),
    "gptq8": Layout(bits=8, group_size=128),
    "autoround": Layout(group_size=128),
    "nvfp4": Layout(
        number="float", scales="tensor_group", group_size=NVFP4_GROUP, activations="tensor_group"
    ),
}


def layout_for(scheme: str, format: str) -> Layout:
    """INT8 and NVFP4 have no native form, and vLLM's own FP8 layout has no per-channel scales."""
    layout = SCHEMES[scheme]
    if format != "native" or scheme in ("int8", "nvfp4"):
        return layout
    if scheme == "fp8":
        return replace(layout, container="fp8", scales="tensor")
    if layout.number == "float":
        return replace(layout, container="fp8")
    return replace(layout, container="awq" if scheme == "awq" else "gptq")


def scheme_of(layout: Layout) -> str:
    """The nearest of our names for a checkpoint that some other tool may have made."""
    if layout.container == MXFP4:
        return MXFP4
    if layout.is_nvfp4:
        return "nvfp4"
    if layout.number == "float":
        static = "fp8-static" if layout.activations == "static" else "fp8"
        return "fp8-block" if layout.scales == "block" else static
    if layout.activations:
        return "int8"
    if layout.container == "awq" or (layout.container != "gptq" and not layout.symmetric):
        return "awq"
    return "gptq8" if layout.bits == 8 else "gptq"


def _compressed_tensors(settings: dict[str, Any]) -> Layout:
    layouts = set()
    for group in settings["config_groups"].values():
        weights, inputs = group["weights"], group.get("input_activations")
        size = weights.get("group_size") or (weights.get("block_structure") or [PER_CHANNEL])[-1]
        strategy: Any = weights.get("strategy") or ("group" if size > 0 else "channel")
        activations: Any = inputs and (
            inputs.get("strategy") if inputs.get("dynamic") else "static"
        )
        layouts.add(
            Layout(
                number=weights.get("type", "int"),
                bits=weights["num_bits"],
                symmetric=weights.get("symmetric", True),
                scales=strategy,
                group_size=size,
                activations=activations or None,
                act_order=weights.get("actorder") in ("group", "dynamic", True),
            )
        )
    if len(layouts) != 1:
        raise BadInput(f"The model mixes {len(layouts)} quantization schemes; tuneship reads one.")
    return layouts.pop()


def read_layout(config: Config) -> Layout | None:
    """None for unquantized weights."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    method = str(settings.get("quant_method")).lower()
    try:
        if method == "compressed-tensors":
            return _compressed_tensors(settings)
        if method in ("awq", "gptq"):
            size = settings.get("group_size") or settings["q_group_size"]
            return Layout(
                container=method,
                bits=settings.get("bits") or settings["w_bit"],
                symmetric=settings["sym"] if method == "gptq" else not settings["zero_point"],
                act_order=bool(settings.get("desc_act")) and size > 0,
            ).grouped(size)
        if method == MXFP4 and config.family == "gpt_oss":
            return Layout(container=MXFP4, number="float", group_size=32)
        if method == "fp8":
            static = settings.get("activation_scheme") == "static"
            name = "fp8-block" if settings.get("weight_block_size") else "fp8"
            return layout_for("fp8-static" if static else name, "native")
    except (KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"The {method} quantization_config lacks a valid {error}.") from None
    raise BadInput(
        f"The model is quantized with {method}; tuneship reads awq, gptq, fp8 and "
        "compressed-tensors. Start from the 16-bit weights."
    )


def quantized_layers(names: Mapping[str, object]) -> dict[str, list[str]]:
    """Each quantized module, with the parts that are stored for it."""
    split = (name.rpartition(".") for name in names)
    modules = [module for module, _, part in split if part in SCALE_PARTS]
    return {m: [part for part in PARTS if f"{m}.{part}" in names] for m in modules}
