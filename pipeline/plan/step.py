"""Each scheme's outlook on one target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.families import NEEDS_BFLOAT16
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import (
    SCHEMES,
    UNQUANTIZED,
    Layout,
    layout_for,
    read_layout,
    scheme_of,
)
from pipeline.checkpoint.shape import Refused, Shape, shape_of
from pipeline.checkpoint.source import fetch_model
from pipeline.engines.vllm import memory
from pipeline.engines.vllm.kernels import (
    MARLIN_GROUPS,
    SLOW,
    Host,
    Marlin,
    hazard,
    marlin_fit,
    select,
)
from pipeline.engines.vllm.versions import target_version
from pipeline.errors import BadInput
from pipeline.record import Record
from pipeline.runtime.hardware import GIB, Device, device_named, this_machine

CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
READ_VERSIONS = ("0.26", "0.35")


class SchemePlan(Record):
    """None means unknown, or that it doesn't apply."""

    scheme: str
    runs: bool | None
    reason: str
    group_size: int | None = None
    kernel: str | None = None  # the one that serves the most weights
    kernels: list[str] = []
    marlin: Marlin | None = None
    marlin_compatible: bool | None = None
    weights_bytes: int | None = None  # on each GPU
    kv_tokens: int | None = None
    concurrency: float | None = None
    decode_ceiling_tokens_per_s: float | None = None
    prefill_floor_ms: float | None = None


class Plan(Record):
    gpu: str
    tp: int
    vllm: str
    input_tokens: int
    output_tokens: int
    candidates: list[SchemePlan]
    notes: list[str]


@dataclass(frozen=True)
class Setup:
    device: Device
    vllm: str
    tp: int = 1
    input_tokens: int = 1024
    output_tokens: int = 128
    max_bytes: int | None = None


def _refuse_model(config: Config, layout: Layout | None, host: Host, made_here: bool) -> None:
    if host.device.is_cpu:
        if config.head_dim not in CPU_HEAD_SIZES:
            raise Refused(f"vLLM's CPU attention has no head size {config.head_dim}.")
    elif host.sm < 75:
        raise Refused("vLLM holds no code for GPUs below compute capability 7.5.")
    elif host.sm < 80 and config.family in NEEDS_BFLOAT16:
        raise Refused(f"{config.family} overflows float16, and this GPU has no bfloat16.")
    if layout and made_here and config.family == "gpt2":
        raise Refused("GPT-2 stores its matrices as Conv1D, which llm-compressor doesn't quantize.")


def _kernels(shape: Shape, layout: Layout, host: Host) -> list[str]:
    """Experts go through vLLM's MoE kernels, so only their shapes are checked here."""
    shares: dict[str, int] = {}
    for linear in shape.linears:
        kernel = select(layout, linear, host)
        if problem := hazard(layout, linear, host):
            raise Refused(problem)
        if not linear.is_expert:
            shares[kernel] = shares.get(kernel, 0) + linear.size * linear.copies
    return sorted(shares, key=lambda kernel: -shares[kernel])


def _largest_group(shape: Shape, layout: Layout) -> Layout:
    if layout.scales == "group":
        for size in MARLIN_GROUPS:
            if size < 0 or all(linear.inputs % size == 0 for linear in shape.linears):
                return layout.grouped(size)
    return layout


def _remarks(shape: Shape, layout: Layout, kernels: list[str], host: Host) -> list[str]:
    remarks = [f"{kernel} is a slow fallback." for kernel in kernels if kernel in SLOW]
    if layout.number == "float" and 0 < host.sm < 89:
        remarks.append("This GPU has no FP8 arithmetic: it saves memory, and no prefill time.")
        if any(linear.is_expert for linear in shape.linears):
            remarks.append("Its experts need --moe-backend marlin.")
    if layout.scales == "block" and host.sm >= 90:
        remarks.append("Where DeepGEMM is available, vLLM takes that.")
    return remarks


def _candidate(
    config: Config, scheme: str, layout: Layout | None, setup: Setup, made_here: bool
) -> SchemePlan:
    host, device = Host(setup.device, setup.vllm, config.dtype == "float16"), setup.device
    try:
        if not (shape := shape_of(config, setup.tp)):
            reason = f"unknown: tuneship can't size the {config.family} architecture."
            group = layout.group_size if layout else None
            return SchemePlan(scheme=scheme, runs=None, reason=reason, group_size=group)
    except Refused as refusal:
        return SchemePlan(scheme=scheme, runs=False, reason=str(refusal), marlin_compatible=False)
    marlin, remarks = None, []
    if layout:
        narrow = next((one for one in shape.linears if one.inputs % 128), None)
        if made_here and narrow and layout.scales == "group":
            layout = _largest_group(shape, layout)
            remarks.append(f"{narrow.width()}, which group size 128 does not divide.")
        fits = [marlin_fit(layout, linear, host) for linear in shape.linears]
        marlin, why = max(fits, key=lambda fit: ("fits", "padded", "no").index(fit[0]))
        remarks += [why] * bool(why and not device.is_cpu)
    weights = memory.weights_bytes(shape, layout)
    outlook = SchemePlan(
        scheme=scheme,
        runs=False,
        reason="",
        group_size=layout.group_size if layout else None,
        marlin=marlin,
        marlin_compatible=marlin in ("fits", "padded"),
        weights_bytes=None if config.is_multimodal else weights,
    )
    try:
        _refuse_model(config, layout, host, made_here)
        kernels = _kernels(shape, layout, host) if layout else []
    except Refused as refusal:
        return outlook.model_copy(update={"reason": str(refusal)})
    remarks += _remarks(shape, layout, kernels, host) if layout else []
    tokens = memory.kv_bytes(shape, weights, host, setup.max_bytes) // (2 * shape.kv_values)
    length = setup.input_tokens + setup.output_tokens
    if not (runs := tokens >= length):
        remarks = [
            f"{weights / GIB:.1f} GiB of weights leave room for {tokens:,} KV tokens, and one "
            f"request needs {length:,}."
        ]
    sized = not (config.is_multimodal or config.sliding_layers or device.is_cpu)
    return outlook.model_copy(
        update={
            "runs": runs,
            "reason": " ".join(remarks) or "Every layer fits.",
            "kernel": kernels[0] if kernels else "UnquantizedLinearMethod",
            "kernels": kernels,
            "kv_tokens": tokens if sized else None,
            "concurrency": round(tokens / length, 1) if sized else None,
            "decode_ceiling_tokens_per_s": memory.decode_ceiling(shape, layout, device),
            "prefill_floor_ms": memory.prefill_floor(shape, layout, device, setup.input_tokens),
        }
    )


def plan_for(
    config: Config,
    setup: Setup,
    schemes: Sequence[str] | None = None,
    format: str = "compressed-tensors",
) -> Plan:
    """For a quantized model, the one candidate is that model."""
    if own := read_layout(config):
        candidates = [_candidate(config, scheme_of(own), own, setup, False)]
    else:
        candidates = [
            _candidate(
                config, name, None if name == UNQUANTIZED else layout_for(name, format), setup, True
            )
            for name in ([UNQUANTIZED, *SCHEMES] if schemes is None else schemes)
        ]
    notes = ["Every figure is a prediction from config.json, for vLLM's default flags."]
    if not setup.device.is_cpu and not setup.vllm.startswith(READ_VERSIONS):
        notes.append(
            f"Kernel choices are known for vLLM {' and '.join(READ_VERSIONS)}; {setup.vllm} may "
            "differ."
        )
    if config.is_multimodal:
        notes.append("Only the language model is sized, so memory is unknown.")
    elif config.sliding_layers:
        notes.append("Sliding-window layers keep fewer tokens, so the KV capacity is unknown.")
    return Plan(
        gpu=setup.device.name,
        tp=setup.tp,
        vllm=setup.vllm,
        input_tokens=setup.input_tokens,
        output_tokens=setup.output_tokens,
        candidates=candidates,
        notes=notes,
    )


def worth_trying(device: Device) -> list[str]:
    """16 bits, the 8-bit arithmetic that the device has, and 4 bits."""
    if device.is_cpu:
        return [UNQUANTIZED, "int8", "gptq"]
    return [UNQUANTIZED, "fp8" if device.capability >= 89 else "int8", "awq", "gptq"]


def plan(
    model: str | Path,
    gpu: str | None = None,
    *,
    tp: int = 1,
    vllm: str | None = None,
    format: str = "compressed-tensors",
    input_tokens: int = 1024,
    output_tokens: int = 128,
) -> Plan:
    """`gpu` is a card's name, `cpu`, or `sm=8.6,memory=48`. Default: this machine's."""
    if min(tp, input_tokens, output_tokens) < 1:
        raise BadInput("tp, input_tokens and output_tokens must each be at least 1.")
    device = device_named(gpu) if gpu else this_machine().device
    path = Path(model)
    config = (
        Config.read(path)
        if path.is_file()
        else Checkpoint(fetch_model(model, weights=False).folder).config
    )
    setup = Setup(device, target_version(vllm, device.is_cpu), tp, input_tokens, output_tokens)
    return plan_for(config, setup, format=format)
