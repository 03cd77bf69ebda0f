"""Where a probe's time went, by the server's own Prometheus metrics."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from pipeline.engines.client import Endpoint
from pipeline.errors import EnvironmentFailure
from pipeline.record import Record

# By tuneship's names: requests, queue_s, prefill_s, decode_s, preemptions, prefix_hits,
# prefix_queries, prompt_tokens, output_tokens, and the gauge kv_use.
Counters = dict[str, float]


class ServerSide(Record):
    """Means for a request."""

    queue_ms: float
    prefill_ms: float
    decode_ms: float
    preemptions: int
    prefix_hit_share: float
    kv_use: float | None = None  # the highest share of the KV cache that was seen in use


def read_metrics(endpoint: Endpoint) -> dict[str, float]:
    """Each metric by the server's own name, summed over its labels. Empty if it has none."""
    totals = defaultdict[str, float](float)
    try:
        for family in text_string_to_metric_families(endpoint.request("/metrics", timeout=10)):
            for sample in family.samples:
                totals[sample.name] += sample.value
    except (EnvironmentFailure, ValueError):
        return {}
    return dict(totals)


def read_counters(endpoint: Endpoint) -> Counters:
    names = endpoint.dialect.metric_names
    totals = read_metrics(endpoint) if names else {}
    return {ours: totals[theirs] for ours, theirs in names.items() if theirs in totals}


def between(before: Counters, after: Counters, kv_use: float | None = None) -> ServerSide | None:
    def grew(name: str) -> float:
        return after.get(name, 0) - before.get(name, 0)

    if not (requests := grew("requests")) > 0:
        return None
    return ServerSide(
        queue_ms=1000 * grew("queue_s") / requests,
        prefill_ms=1000 * grew("prefill_s") / requests,
        decode_ms=1000 * grew("decode_s") / requests,
        preemptions=round(grew("preemptions")),
        prefix_hit_share=grew("prefix_hits") / (grew("prefix_queries") or 1),
        kv_use=kv_use,
    )
