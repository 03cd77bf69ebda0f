"""Where a probe's time went, by the server's own counters."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from pipeline.engines.client import Endpoint
from pipeline.errors import EnvironmentFailure
from pipeline.record import Record

T = TypeVar("T")
Counters = dict[str, float]

POLL_SECONDS = 1.0


class ServerSide(Record):
    """Means for a request."""

    queue_ms: float
    prefill_ms: float
    decode_ms: float
    preemptions: int
    prefix_hit_share: float
    kv_use: float | None = None  # the highest share of the KV cache that was seen in use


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


@contextmanager
def watching(read: Callable[[], T | None], seen: list[T], seconds: float) -> Iterator[None]:
    """A gauge has to be read while the load is on."""
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(seconds):
            if (value := read()) is not None:
                seen.append(value)

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def watching_kv(endpoint: Endpoint, seen: list[float]) -> AbstractContextManager[None]:
    return watching(lambda: read_counters(endpoint).get("kv_cache_usage_perc"), seen, POLL_SECONDS)


def between(before: Counters, after: Counters, kv_use: float | None = None) -> ServerSide | None:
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
        prefix_hit_share=grew("prefix_cache_hits_total")
        / (grew("prefix_cache_queries_total") or 1),
        kv_use=kv_use,
    )
