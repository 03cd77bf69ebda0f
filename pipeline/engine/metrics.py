"""Where a probe's time went, by the server's own counters."""

import re

from pipeline.engine.client import Endpoint
from pipeline.errors import EnvironmentFailure
from pipeline.record import Record

Counters = dict[str, float]


class ServerSide(Record):
    """Means for a request."""

    queue_ms: float
    prefill_ms: float
    decode_ms: float
    preemptions: int
    prefix_hit_share: float


def read_counters(endpoint: Endpoint) -> Counters:
    """Each metric summed over its labels. Empty for a server that has none."""
    counters: Counters = {}
    try:
        page = endpoint.request("/metrics", timeout=10)
    except EnvironmentFailure:
        return counters
    for name, value in re.findall(r"^vllm:(\w+)(?:\{.*\})? ([\d.e+-]+)$", page, re.M):
        counters[name] = counters.get(name, 0) + float(value)
    return counters


def between(before: Counters, after: Counters) -> ServerSide | None:
    def grew(name: str) -> float:
        return after.get(name, 0) - before.get(name, 0)

    if not (requests := grew("request_queue_time_seconds_count")) > 0:
        return None
    queue, prefill, decode = (
        1000 * grew(f"request_{phase}_time_seconds_sum") / requests
        for phase in ("queue", "prefill", "decode")
    )
    return ServerSide(
        queue_ms=queue,
        prefill_ms=prefill,
        decode_ms=decode,
        preemptions=round(grew("num_preemptions_total")),
        prefix_hit_share=grew("prefix_cache_hits_total") / (grew("prefix_cache_queries_total") or 1),
    )
