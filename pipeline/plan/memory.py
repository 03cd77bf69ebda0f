"""Bytes and ceilings. All of it is arithmetic, so all of it is a prediction."""

import math

from pipeline.checkpoint.layout import BLOCK, Layout
from pipeline.hardware import GIB, Device
from pipeline.plan.kernels import KERNELS_REORDERED, Host
from pipeline.plan.shape import Linear, Shape

UTILIZATION = 0.92  # vLLM's default before 0.35, and what it reverts to
CONTEXT_BYTES = int(0.6 * GIB)  # CUDA's own, which torch's total leaves out
GRAPH_BYTES = GIB


def batch_defaults(device: Device) -> tuple[int, int]:
    """vLLM's max-num-batched-tokens and max-num-seqs."""
    if device.is_cpu:
        return 2048, 128
    large = device.memory_bytes >= 70 * GIB and "A100" not in device.name
    return (8192, 1024) if large else (2048, 256)


def _linear_bytes(linear: Linear, layout: Layout | None) -> float:
    if layout is None:
        return 2 * linear.size
    groups = math.ceil(linear.inputs / layout.group_size) if layout.group_size > 0 else 1
    scales = groups * linear.outputs / (BLOCK if layout.scales == "block" else 1)
    each = 2 + (not layout.symmetric) * layout.bits / 8 if layout.weight_only_int else 4
    return linear.size * layout.bits / 8 + scales * each


def weights_bytes(shape: Shape, layout: Layout | None) -> int:
    """On one rank."""
    linears = sum(_linear_bytes(linear, layout) * linear.copies for linear in shape.linears)
    return int(linears + 2 * (shape.embedding * (2 - shape.tied) + shape.small))


def working_bytes(shape: Shape, device: Device) -> int:
    """The peak of one full batch: its widest layer or its logits, and buffers outside torch."""
    tokens, sequences = batch_defaults(device)
    widest = (
        max(linear.outputs * linear.active for linear in shape.linears) / shape.linears[0].copies
    )
    forward = 2 * tokens * (1.5 * widest + 4 * shape.hidden)
    return int(max(forward, 3 * 4 * sequences * shape.vocabulary) + GIB // 4)


def kv_bytes(shape: Shape, weights: int, host: Host, limit: int | None) -> int:
    """What the default flags leave for the KV cache on one rank."""
    total, working = host.device.memory_bytes - CONTEXT_BYTES, working_bytes(shape, host.device)
    if limit:
        budget = min(limit, total) * UTILIZATION
    elif host.since(KERNELS_REORDERED):
        budget = total - CONTEXT_BYTES - GRAPH_BYTES - max(GIB, 0.75 * working)
    else:
        budget = total * UTILIZATION
    return max(0, int(budget - weights - working))


def decode_ceiling(shape: Shape, layout: Layout | None, device: Device) -> float | None:
    """Tokens a second for one stream: every step reads the weights once."""
    if not device.bandwidth_gbps:
        return None
    linears = sum(_linear_bytes(linear, layout) * linear.active for linear in shape.linears)
    return device.bandwidth_gbps * 1e9 / (linears + 2 * shape.embedding)


def prefill_floor(shape: Shape, layout: Layout | None, device: Device, tokens: int) -> float | None:
    """Milliseconds at the card's peak arithmetic, which only 8-bit activations double."""
    if not device.tflops:
        return None
    eight_bit = (
        layout and layout.activations and (layout.number == "int" or device.capability >= 89)
    )
    matrices = 2 * tokens * sum(linear.size * linear.active for linear in shape.linears)
    attention = 2 * tokens**2 * shape.attention_width
    return (matrices / (2 if eight_bit else 1) + attention) / (device.tflops * 1e9)
