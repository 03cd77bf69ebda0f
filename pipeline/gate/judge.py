"""Limits and comparisons. Evidence is counted in starts and rounds, and never in requests."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import Field

from pipeline.bench.measure import UNITS, Measurement
from pipeline.bench.stats import Estimate, over_rounds
from pipeline.errors import BadInput, Inconclusive, Rejected
from pipeline.evaluate.accuracy_results import AccuracyComparison
from pipeline.gate.intervals import (
    CONFIDENCE,
    LOOK_CONFIDENCE,
    difference,
    difference_over_rounds,
    over_recorded_starts,
    sequential,
)
from pipeline.record import Record

Outcome = Literal["pass", "fail", "inconclusive"]

SPEED = re.compile(r"(ttft|tpot|e2e)\.(mean|p50|p95|p99)|throughput|goodput")
DRIFT = ("kl", "top1")
ACCURACY = "accuracy"
HIGHER_IS_BETTER = ("throughput", "goodput")
OBJECTIVES = {"throughput": "throughput", "latency": "e2e.mean", "goodput": "goodput"}


class Check(Record):
    name: str
    outcome: Outcome
    detail: str
    too_close: bool = Field(default=False, exclude=True)  # another start may decide it


class Regression(Record):
    """A metric that is clearly worse than the baseline's, and that no check compared."""

    profile: str
    metric: str
    detail: str

    def __str__(self) -> str:
        return f"{self.profile}: {self.metric} got worse, and was not compared: {self.detail}"


class GatedAccuracy(Record):
    """A profile's score, and its comparison with the baseline's on the rows that both have."""

    profile: str
    scorer: str
    score: float
    interval: tuple[float, float]
    samples: int
    shared_rows: int = 0
    comparison: AccuracyComparison | None = None


class Gate(Record):
    outcome: Outcome
    accuracy: list[GatedAccuracy] = []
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


def withdrawn(check: Check, why: str) -> Check:
    """The check without its verdict, which something other than the release could explain."""
    return Check(name=check.name, outcome="inconclusive", detail=f"{check.detail}. {why}")


def overall(checks: Iterable[Check]) -> Outcome:
    outcomes = {check.outcome for check in checks}
    return "fail" if "fail" in outcomes else "pass" if outcomes == {"pass"} else "inconclusive"


def refuse_unknown_metrics(names: Iterable[str], drift: bool) -> None:
    for name in names:
        if not SPEED.fullmatch(name) and name != ACCURACY and not (drift and name in DRIFT):
            raise BadInput(
                f"There is no metric {name!r} here. Use ttft, tpot or e2e with .mean, .p50, .p95 "
                "or .p99 (in ms), accuracy, "
                f"throughput or goodput{', kl or top1' if drift else ''}."
            )


def _starts(measured: Measurement, metric: str) -> list[float] | None:
    """Only the objective is recorded for each start, and format 1 has no starts."""
    is_recorded = metric == OBJECTIVES[measured.objective] and measured.starts
    return measured.starts if is_recorded and min(measured.starts) > 0 else None


def _rounds(measured: Measurement, metric: str, live: bool) -> list[float] | None:
    if metric == "goodput":  # format 1's rounds were all at one rate, and are not goodputs
        return measured.rounds if live and measured.objective == metric else None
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


def _form(value: float) -> str:
    return ",.0f" if value >= 100 else ".1f" if value >= 10 else ".2f" if value >= 1 else ".3f"


def _unit(metric: str) -> str:
    return UNITS[metric] if metric in HIGHER_IS_BETTER else "ms"


def shown_speed(metric: str, estimate: Estimate) -> str:
    """A figure with its unit and its interval, such as "269 ms (260 to 278)"."""
    value, space, interval = shown(estimate, _form(estimate.value)).partition(" ")
    return f"{value} {_unit(metric)}{space}{interval}"


def _logs(values: Sequence[float]) -> list[float]:
    return [math.log(value) for value in values]


def _exp(logs: Estimate) -> Estimate:
    return Estimate(**{key: math.exp(value) for key, value in logs})


def within_limit(metric: str, limit: float, measured: Measurement, live: bool) -> Check:
    """A limit on speed. `live` evidence may be judged again after another start."""
    at_least = metric in HIGHER_IS_BETTER
    name = f"{metric} {'>=' if at_least else '<='} {limit:g}"
    rounds = _rounds(measured, metric, live)
    if live and rounds and min(rounds) > 0:
        estimate = _exp(sequential(_logs(rounds), len(measured.starts) or 1, servers=1))
    elif starts := _starts(measured, metric):
        estimate = _exp(over_recorded_starts(starts, measured.rounds))
    elif rounds:
        estimate = over_rounds(rounds, LOOK_CONFIDENCE if live else CONFIDENCE)
    elif metric == "goodput":
        estimate = _goodput(measured)
    else:
        return _too_few(name, metric, measured)
    return check_interval(name, estimate, limit, at_least, shown_speed(metric, estimate))


def against_baseline(
    metric: str, ours: Measurement, theirs: Measurement, tolerance: float, paired: bool
) -> Check:
    """A comparison. `paired` measurements took turns, round by round, on the same starts."""
    name, at_least = f"{metric} within {tolerance:.0%} of the baseline", metric in HIGHER_IS_BETTER
    a, b = _starts(ours, metric), _starts(theirs, metric)
    if not paired and a and b:
        ratio = difference(
            over_recorded_starts(a, ours.rounds, tolerance),
            over_recorded_starts(b, theirs.rounds, tolerance),
        )
        if a == b:  # one measurement, which the second run took from its cache
            ratio = Estimate(value=0, low=0, high=0)
    elif metric == "goodput" and not (
        paired and _goodput(ours).value and ours.meets_slo and theirs.meets_slo
    ):
        # Format 1 has a bracket, whose value is the rate that the baseline is known to sustain.
        found, known = _goodput(ours), _goodput(theirs).value
        if a and not paired:
            found = _exp(over_recorded_starts(a, ours.rounds, tolerance))
        detail = f"{shown_speed(metric, found)} against {known:{_form(known)}}"
        return check_interval(name, found, (1 - tolerance) * known, True, detail)
    elif ours.figures.rate != theirs.figures.rate:
        raise BadInput(
            f"Each was measured at its own goodput, so their {metric} can't be compared. Give it "
            "a --limit."
        )
    elif not (a := _rounds(ours, metric, paired)) or not (b := _rounds(theirs, metric, paired)):
        return _too_few(name, metric, theirs if a else ours)
    elif min(*a, *b) <= 0:  # as tpot is, where whole answers arrive in one chunk
        detail = f"{metric} was 0 in some rounds, so it has no ratio. Give it a --limit."
        return Check(name=name, outcome="inconclusive", detail=detail)
    elif paired:
        logs = [math.log(x / y) for x, y in zip(a, b, strict=True)]
        ratio = sequential(logs, len(ours.starts) or 1, servers=2, resolution=tolerance)
    else:
        ratio = difference_over_rounds(_logs(a), _logs(b))
    change = Estimate(**{key: math.expm1(value) for key, value in ratio})
    new, old = (format(mean, _form(mean)) for mean in map(statistics.fmean, (a, b)))
    detail = f"{new} against {old} {_unit(metric)}: {shown(change, '+.1%')}"
    return check_interval(name, change, -tolerance if at_least else tolerance, at_least, detail)
