"""Several servers on one GPU, none of them short of KV cache."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pipeline.bench.requests import Request
from pipeline.checkpoint.shape import Shape
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.planning import Planner
from pipeline.recipe import Workload
from pipeline.runtime.hardware import Device

OPEN_LOOP_ROOM = 3  # a goodput search holds more requests at once than the closed loop does
HEAVIEST_LOAD = 4  # times the streams, at which speculation is also measured
SPARE_TOKENS = 128  # for a probe's mark, drafted tokens and the last block
STANDARD_ERRORS = 4


def tokens_per_stream(requests: Sequence[Request], streams: int) -> int:
    """Enough even if every answer runs to its limit.

    Many streams don't all hold the longest request at once. A long request stays in flight for
    longer, though, so each one is weighted by its length.
    """
    lengths = [one.length for one in requests]
    mean = fmean(lengths, lengths)
    variance = fmean([(length - mean) ** 2 for length in lengths], lengths)
    at_limits = mean + STANDARD_ERRORS * math.sqrt(variance / streams) + SPARE_TOKENS
    expected = fmean(len(one.prompt) + one.output_tokens for one in requests)
    return min(max(lengths) + SPARE_TOKENS, math.ceil(max(at_limits, HEAVIEST_LOAD * expected)))


def ample_pool(
    shape: Shape,
    workload: Workload,
    streams: int,
    requests: Sequence[Request],
    context: int,
    device: Device | None = None,
    flags: Mapping[str, Any] | None = None,
    planner: Planner = DEFAULT_ENGINE.planner,
) -> int:
    """Bytes of KV cache that the workload never fills."""
    if workload.goal == "goodput" or workload.rate:
        streams = max(streams, 16) * OPEN_LOOP_ROOM
    tokens = tokens_per_stream(requests, streams)
    return planner.pool_bytes(shape, streams, tokens, context + 256, device, flags)
