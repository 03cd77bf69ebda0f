"""Figures from probes, with how far each can be trusted."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy

from pipeline.bench.load import Probe, Sample
from pipeline.engines.metrics import ServerSide
from pipeline.recipe import Slo
from pipeline.record import Record

CONFIDENCE = 0.95
BUSY_CLIENT = 0.9


class Estimate(Record):
    """A value and its 95% interval. A bound that the samples can't give is None."""

    value: float
    low: float | None = None
    high: float | None = None


class Latency(Record):
    """Milliseconds."""

    mean: float
    p50: Estimate
    p95: Estimate
    p99: Estimate


class Figures(Record):
    """One load, over one or more rounds."""

    streams: int | None = None
    rate: float | None = None
    requests: int
    failures: int
    first_failure: str | None = None
    requests_per_s: float
    tokens_per_s: Estimate  # output tokens; the interval is over rounds
    ttft: Latency | None
    tpot: Latency | None
    itl: Latency | None
    end_to_end: Latency | None
    attainment: float  # the share of requests that succeeded within the SLO
    client_bound: bool
    server: ServerSide | None = None
    gpu_busy: float | None = None  # the share of the time in which the GPU ran a kernel
    output_tokens: float | None = None  # the mean of a request
    cut_off_share: float | None = None  # of the answers, those that a token limit ended
    rounds: list[dict[str, float]] = []


def t_interval(mean: float, error: float, freedom: float, confidence: float) -> Estimate:
    from scipy.special import stdtrit

    reach = float(stdtrit(freedom, (1 + confidence) / 2)) * error
    return Estimate(value=mean, low=mean - reach, high=mean + reach)


def over_rounds(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(value=mean)
    error = statistics.stdev(values) / math.sqrt(len(values))
    return t_interval(mean, error, len(values) - 1, confidence)


@cache
def _bounding_ranks(size: int, share: float) -> tuple[int, int]:
    from scipy.stats import binom

    low, high = binom.interval(CONFIDENCE, size, share)
    return int(low), int(high)


def percentile(ordered: Sequence[float], share: float) -> Estimate:
    """The interval lies between two order statistics, so it assumes no distribution."""
    low, high = _bounding_ranks(len(ordered), share)
    return Estimate(
        value=float(numpy.quantile(ordered, share)),
        low=ordered[low - 1] if low > 0 else None,
        high=ordered[high] if high < len(ordered) else None,
    )


def latency(seconds: Sequence[float]) -> Latency | None:
    if not seconds:
        return None
    ordered = sorted(1000 * value for value in seconds)
    p50, p95, p99 = (percentile(ordered, share) for share in (0.5, 0.95, 0.99))
    return Latency(mean=statistics.fmean(ordered), p50=p50, p95=p95, p99=p99)


def meets(sample: Sample, slo: Slo) -> bool:
    return (
        not sample.error
        and 1000 * sample.ttft <= (slo.ttft_ms or math.inf)
        and 1000 * sample.tpot <= (slo.tpot_ms or math.inf)
    )


def tokens_per_s(probe: Probe) -> float:
    """Waiting for the longest answer at a probe's end says more of the probe than of the server."""
    if probe.loaded_tokens is not None:
        return probe.loaded_tokens / probe.loaded_seconds
    return sum(sample.tokens for sample in probe.samples if not sample.error) / probe.loaded_seconds


def request_ms(probe: Probe, answer_tokens: float | None) -> float:
    """The mean time of a request, had its answer that many tokens. None: as long as it was.

    At one length for all servers, none gains by stopping early. Where every answer was a single
    token, a later token is taken to cost as much as the first.
    """
    samples = probe.samples
    if answer_tokens is None:
        return 1000 * statistics.fmean(sample.end_to_end for sample in samples)
    ttft = statistics.fmean(sample.ttft for sample in samples)
    later = sum(sample.tokens - 1 for sample in samples)
    per_token = sum(sample.decode_seconds for sample in samples) / later if later else ttft
    return 1000 * (ttft + per_token * (answer_tokens - 1))


def round_figures(probe: Probe) -> dict[str, float]:
    """One round by metric. A percentile needs enough requests for one to lie beyond it."""
    good, figures = (
        [one for one in probe.samples if not one.error],
        {"throughput": tokens_per_s(probe)},
    )
    for name, seconds in (
        ("ttft", [sample.ttft for sample in good]),
        ("tpot", [sample.tpot for sample in good]),
        ("e2e", [sample.end_to_end for sample in good]),
    ):
        ordered = sorted(1000 * value for value in seconds)
        if ordered:
            figures[f"{name}.mean"] = statistics.fmean(ordered)
        for rank in (50, 95, 99):
            if len(ordered) * (100 - rank) >= 100:
                figures[f"{name}.p{rank}"] = percentile(ordered, rank / 100).value
    return figures


def summarize(
    probes: Sequence[Probe],
    slo: Slo,
    *,
    streams: int | None = None,
    rate: float | None = None,
    server: ServerSide | None = None,
) -> Figures:
    samples = [sample for probe in probes for sample in probe.samples]
    good = [sample for sample in samples if not sample.error]
    return Figures(
        streams=streams,
        rate=rate,
        requests=len(samples),
        failures=len(samples) - len(good),
        first_failure=next((sample.error for sample in samples if sample.error), None),
        requests_per_s=len(good) / sum(probe.seconds for probe in probes),
        tokens_per_s=over_rounds([tokens_per_s(probe) for probe in probes]),
        ttft=latency([sample.ttft for sample in good]),
        tpot=latency([sample.tpot for sample in good if sample.tokens > 1]),
        itl=latency([later - at for sample in good for at, later in pairwise(sample.chunks)]),
        end_to_end=latency([sample.end_to_end for sample in good]),
        attainment=sum(meets(sample, slo) for sample in samples) / len(samples),
        client_bound=max(probe.client_load for probe in probes) > BUSY_CLIENT,
        server=server,
        output_tokens=statistics.fmean(sample.tokens for sample in good) if good else None,
        cut_off_share=statistics.fmean(sample.cut_off for sample in good) if good else None,
        rounds=[round_figures(probe) for probe in probes],
    )
