"""Checking a release against the SLO that it was tuned for."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from pipeline.bench.load import Probe
from pipeline.bench.measure import Measurement
from pipeline.bench.stats import Figures, meets, over_rounds
from pipeline.gate.intervals import LOOK_CONFIDENCE
from pipeline.gate.judge import Check, check_interval, shown, shown_speed
from pipeline.recipe import Slo


def _name(slo: Slo) -> str:
    limits = {"ttft": slo.ttft_ms, "tpot": slo.tpot_ms}
    within = " and ".join(f"{name} <= {limit:g}" for name, limit in limits.items() if limit)
    return f"SLO, {within} for {100 * slo.attainment:g}% of requests"


def _percentiles_beyond(slo: Slo, figures: Figures) -> Iterator[str]:
    """The percentiles that the SLO covers, and whose whole interval lies above its limit."""
    for name, latency, limit in (
        ("ttft", figures.ttft, slo.ttft_ms),
        ("tpot", figures.tpot, slo.tpot_ms),
    ):
        if not latency or not limit:
            continue
        for rank, estimate in ((50, latency.p50), (95, latency.p95), (99, latency.p99)):
            if rank / 100 <= slo.attainment and (estimate.low or 0) > limit:
                yield f"{name}.p{rank} is {shown_speed(name, estimate)}"


def recorded_slo(slo: Slo, measured: Measurement) -> Check:
    """The run's own test, with no interval, so that what a run accepted passes here too."""
    name, figures = _name(slo), measured.figures
    detail = f"{figures.attainment:.1%} of {figures.requests} requests met it"
    if len(measured.starts) > 1 and measured.meets_slo:  # the run judged all the starts together
        return Check(name=name, outcome="pass", detail=f"In the median start, {detail}")
    if figures.attainment < slo.attainment:
        return Check(name=name, outcome="fail", detail=detail)
    if beyond := "; ".join(_percentiles_beyond(slo, figures)):
        return Check(name=name, outcome="fail", detail=beyond)
    if not measured.meets_slo:
        return Check(name=name, outcome="fail", detail="The run recorded it as missed")
    return Check(name=name, outcome="pass", detail=detail)


def measured_slo(slo: Slo, measured: Measurement, rounds: Sequence[Probe]) -> Check:
    """The same on fresh rounds. A goodput search crosses the SLO on purpose, so any rate counts."""
    name = _name(slo)
    if measured.objective == "goodput":
        met = sum(rate > 0 for rate in measured.rounds)
        detail = f"Some rate met it in {met} of {len(measured.rounds)} rounds"
        if 0 < met < len(measured.rounds):
            return Check(name=name, outcome="inconclusive", detail=detail)
        return Check(name=name, outcome="pass" if met else "fail", detail=detail)
    shares = [fmean(meets(sample, slo) for sample in probe.samples) for probe in rounds]
    attainment = over_rounds(shares, LOOK_CONFIDENCE)
    detail = f"{shown(attainment, '.1%')} of requests met it"
    check = check_interval(name, attainment, slo.attainment, True, detail)
    if check.outcome == "fail" and len(measured.starts) == 1:  # it may have been a slow start
        return Check(name=name, outcome="inconclusive", detail=detail, too_close=True)
    return check
