"""Several servers on one GPU, none of them short of KV cache."""

import math
from typing import Any

from pipeline.bench.requests import Lengths
from pipeline.checkpoint.shape import Shape
from pipeline.recipe import Workload
from pipeline.runtime.hardware import GIB, Device

SERVER_BYTES = 3 * GIB  # CUDA's context and graphs; on a CPU, Python and torch
OPEN_LOOP_ROOM = 3  # a goodput search holds more requests at once than the closed loop does


def ample_pool(
    shape: Shape, workload: Workload, streams: int, lengths: Lengths, context: int
) -> int:
    """Bytes of KV cache that the workload never fills."""
    if workload.goal == "goodput" or workload.rate:
        streams = max(streams, 16) * OPEN_LOOP_ROOM
    return 2 * shape.kv_values * max(streams * (lengths.longest + 128), context + 256)


def sharing_flags(weights: int, pool: int, device: Device) -> dict[str, Any]:
    """With the pool's size given, utilization only says how much must be free at the start."""
    share = math.floor(1000 * weights / device.memory_bytes + 10) / 1000
    return {"kv-cache-memory-bytes": pool, "gpu-memory-utilization": share}
