"""Limits and comparisons. Intervals are over rounds, as requests in one round are correlated."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import Field

from pipeline.bench.measure import Measurement
from pipeline.bench.stats import Estimate, over_rounds
from pipeline.errors import BadInput, Inconclusive, Rejected
from pipeline.record import Record

TrialResult = Literal["pass", "fail", "inconclusive"]

CONFIDENCE = 0.9  # each side of the interval is a one-sided 95% bound
LOOK_CONFIDENCE = 0.96  # for each look at growing evidence, so that all three keep that bound
SPEED = re.compile(r"(ttft|tpot|e2e)\.(mean|p50|p95|p99)|throughput|goodput")
DRIFT = ("kl", "top1")
HIGHER_IS_BETTER = ("throughput", "goodput")
OBJECTIVES = {"throughput": "throughput", "latency": "e2e.mean", "goodput": "goodput"}


class Check(Record):
    name: str
    outcome: TrialResult
    detail: str
    too_close: bool = Field(default=False, exclude=True)  # more rounds may decide it


class Regression(Record):
    """A metric that is clearly worse than the baseline's, and that no check compared."""

    profile: str
    metric: str
    detail: str

    def __str__(self) -> str:
        return f"{self.profile}: {self.metric} got worse, and was not compared: {self.detail}"


class Gate(Record):
    outcome: TrialResult
    evidence: Literal["recorded", "measured"]
    checks: list[Check]
    notes: list[str] = []
    promoted: str | None = None
    release: str | None = None  # a path or an exact version, as is the baseline
    baseline: str | None = None
    worse: list[Regression] = []

    @property
    def remarks(self) -> list[str]:
        """All that a reader should know beside the checks, a sentence each."""
        compared = [f"Compared {self.release} with {self.baseline}."] if self.baseline else []
        return [*compared, *map(str, self.worse), *self.notes]

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": Rejected.exit_code, "inconclusive": Inconclusive.exit_code}[
            self.outcome
        ]


def overall(checks: Iterable[Check]) -> TrialResult:
    outcomes = {check.outcome for check in checks}
    return "fail" if "fail" in outcomes else "pass" if outcomes == {"pass"} else "inconclusive"


def refuse_unknown_metrics(names: Iterable[str], drift: bool) -> None:
    for name in names:
        if not SPEED.fullmatch(name) and not (drift and name in DRIFT):
            raise BadInput(
                f"There is no metric {name!r} here. Use ttft, tpot or e2e with .mean, .p50, .p95 "
                f"or .p99 (in ms), throughput or goodput{', kl or top1' * drift}."
            )


def _rounds(measured: Measurement, metric: str) -> list[float] | None:
    values = [one.get(metric) for one in measured.figures.rounds]
    return [v for v in values if v is not None] if len(values) > 1 and None not in values else None


def _too_few(name: str, metric: str, measured: Measurement) -> Check:
    rounds = max(1, len(measured.figures.rounds))
    detail = (
        f"{rounds} rounds of about {measured.figures.requests // rounds} requests are too few for "
        f"{metric}. Each round needs 20 for p95 and 100 for p99: measure with longer probes."
    )
    return Check(name=name, outcome="inconclusive", detail=detail)


def check_interval(
    name: str, estimate: Estimate, limit: float, at_least: bool, detail: str
) -> Check:
    """Passes or fails only if the whole interval lies on one side of the limit."""
    low = -math.inf if estimate.low is None else estimate.low
    high = math.inf if estimate.high is None else estimate.high
    if low >= limit if at_least else high <= limit:
        return Check(name=name, outcome="pass", detail=detail)
    if high < limit if at_least else low > limit:
        return Check(name=name, outcome="fail", detail=detail)
    return Check(name=name, outcome="inconclusive", detail=detail, too_close=True)


def _goodput(measured: Measurement) -> Estimate:
    if measured.objective != "goodput":
        raise BadInput(
            f"The manifest was measured for {measured.objective}, so it holds no goodput."
        )
    return measured.score


def shown(estimate: Estimate, form: str) -> str:
    if estimate.low == estimate.high:
        return format(estimate.value, form)
    low, high = ("?" if end is None else format(end, form) for end in (estimate.low, estimate.high))
    return f"{estimate.value:{form}} ({low} to {high})"


def within_limit(metric: str, limit: float, measured: Measurement, live: bool) -> Check:
    """A limit on speed. `live` evidence may be judged again with more rounds."""
    at_least = metric in HIGHER_IS_BETTER
    name = f"{metric} {'>=' if at_least else '<='} {limit:g}"
    if rounds := _rounds(measured, metric):
        estimate = over_rounds(rounds, LOOK_CONFIDENCE if live else CONFIDENCE)
    elif metric == "goodput":
        estimate = _goodput(measured)
    else:
        return _too_few(name, metric, measured)
    return check_interval(name, estimate, limit, at_least, shown(estimate, ".5g"))


def log_ratio(ours: Sequence[float], theirs: Sequence[float], paired: bool) -> Estimate:
    """Rounds that took turns are compared in pairs, and others by Welch's interval."""
    from scipy.special import stdtrit

    a, b = ([math.log(value) for value in values] for values in (ours, theirs))
    if paired:  # a server that holds no rate has fewer rounds
        return over_rounds([x - y for x, y in zip(a, b, strict=False)], LOOK_CONFIDENCE)
    gap, spreads = (
        statistics.fmean(a) - statistics.fmean(b),
        [statistics.variance(v) / len(v) for v in (a, b)],
    )
    if not (total := sum(spreads)):
        return Estimate(value=gap, low=gap, high=gap)
    freedom = total**2 / (spreads[0] ** 2 / (len(a) - 1) + spreads[1] ** 2 / (len(b) - 1))
    reach = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
    return Estimate(value=gap, low=gap - reach, high=gap + reach)


def against_baseline(
    metric: str, ours: Measurement, theirs: Measurement, tolerance: float, paired: bool
) -> Check:
    name, at_least = f"{metric} within {tolerance:.0%} of the baseline", metric in HIGHER_IS_BETTER
    # Recorded goodput is a bracket, compared with the rate that the baseline is known to sustain.
    if metric == "goodput" and not (paired and ours.meets_slo and theirs.meets_slo):
        found, known = _goodput(ours), _goodput(theirs).value
        detail = f"{shown(found, '.4g')} against {known:.4g} requests/s"
        return check_interval(name, found, (1 - tolerance) * known, True, detail)
    if ours.figures.rate != theirs.figures.rate:
        raise BadInput(
            f"Each was measured at its own goodput, so their {metric} can't be compared. Give it "
            "a --limit."
        )
    if not (a := _rounds(ours, metric)) or not (b := _rounds(theirs, metric)):
        return _too_few(name, metric, theirs if a else ours)
    if min(*a, *b) <= 0:  # as tpot is, where whole answers arrive in one chunk
        detail = f"{metric} was 0 in some rounds, so it has no ratio. Give it a --limit."
        return Check(name=name, outcome="inconclusive", detail=detail)
    ratio = log_ratio(a, b, paired)
    change = Estimate(**{key: math.expm1(value) for key, value in ratio})
    detail = f"{statistics.fmean(a):.5g} against {statistics.fmean(b):.5g}: {shown(change, '+.1%')}"
    return check_interval(name, change, -tolerance if at_least else tolerance, at_least, detail)
