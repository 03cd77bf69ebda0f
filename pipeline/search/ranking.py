"""Who won, and why, in words."""

import math
import statistics
from collections.abc import Sequence

from pipeline.bench.measure import LEAST_GAIN, Measurement
from pipeline.bench.stats import over_rounds
from pipeline.checkpoint.layout import UNQUANTIZED
from pipeline.search.context import SearchContext, Trial, TrialResult

CLEAR_GAIN = 1.25
BASELINE = Trial(entry=UNQUANTIZED)


def _gains(ours: Measurement, theirs: Measurement) -> list[float]:
    """Logs of ratios. A round sends both the same requests, so rounds pair up."""
    pairs = zip(ours.rounds, theirs.rounds, strict=False)
    return [math.log(ours.merit_of(a) / theirs.merit_of(b)) for a, b in pairs]


def _leads(ours: Measurement, theirs: Measurement) -> bool:
    return statistics.fmean(_gains(ours, theirs)) >= math.log(LEAST_GAIN)


def _fastest(course: SearchContext, outcomes: Sequence[TrialResult]) -> TrialResult:
    """In the rounds that all ran, as the machine may have changed its speed in a tie-break."""

    def merit(one: TrialResult) -> float:
        if not one.measured or one.measured.objective == "goodput":
            return one.merit
        shared = one.measured.rounds[: course.recipe.tuning.rounds]
        return one.measured.merit_of(statistics.fmean(shared))

    return max(outcomes, key=merit)


def beats(ours: Measurement, theirs: Measurement) -> bool:
    """By more than the noise."""
    if ours.objective == "goodput":  # it held a higher rate than one that the other failed
        return ours.score.value >= LEAST_GAIN * (theirs.score.high or math.inf)
    if not _leads(ours, theirs):
        return False
    gains = _gains(ours, theirs)
    return min(gains) > math.log(CLEAR_GAIN) or (over_rounds(gains, confidence=0.9).low or 0) > 0


def ranked(course: SearchContext, outcomes: Sequence[TrialResult]) -> list[TrialResult]:
    """Best first. Of those that the fastest doesn't beat, fewer flags win, and then less drift."""
    left = [one for one in outcomes if one.qualifies and course.entries[one.trial.entry].may_win]
    order = []
    while left:
        fastest = _fastest(course, left).measured
        assert fastest
        level = [
            one
            for one in left
            if one.measured
            and (
                one.measured is fastest
                or (one.measured.complete and not beats(fastest, one.measured))
            )
        ]
        order.append(
            min(level, key=lambda one: (len(one.trial.tuned), course.entries[one.trial.entry].kl))
        )
        left.remove(order[-1])
    return order


def too_close(course: SearchContext, outcomes: Sequence[TrialResult]) -> list[TrialResult]:
    """The fastest, and those that it leads by a gain which is worth having and still unproven.

    Empty where more rounds could not change the winner. Goodput is a bracket, and has no rounds.
    """
    order = ranked(course, outcomes)
    if not order or course.recipe.workload.goal == "goodput":
        return []
    fastest = _fastest(course, order)
    assert fastest.measured
    preferred = order[: order.index(fastest)]
    slower = [one for one in preferred if one.measured and _leads(fastest.measured, one.measured)]
    return [fastest, *slower] if order[0] in slower else []


def why_it_won(course: SearchContext, winner: TrialResult, outcomes: Sequence[TrialResult]) -> str:
    """From the heat that `winner` ran in, where it met its rivals on equal terms."""
    assert winner.measured
    label, goal = winner.trial.label, winner.measured.objective
    rivals = [one for one in ranked(course, outcomes) if one.trial != winner.trial]
    if not rivals:
        return f"{label} was the only candidate to pass every gate, at {winner.measured}."
    rival = _fastest(course, rivals)
    assert rival.measured
    if beats(winner.measured, rival.measured) or not rival.measured.complete:
        best = "lowest" if goal == "latency" else "highest"
        return (
            f"{label} had the {best} {goal} of those that passed the drift gate: "
            f"{winner.measured}, against {rival.measured} for {rival.trial.label}."
        )
    simpler = len(winner.trial.tuned) < len(rival.trial.tuned)
    return (
        f"{label} ({winner.measured}) and {rival.trial.label} ({rival.measured}) are within the "
        f"noise of each other, and {label} {'keeps more defaults' if simpler else 'drifts less'}."
    )


def why_none_won(course: SearchContext, outcomes: Sequence[TrialResult]) -> str:
    timed = [one for one in outcomes if one.measured and course.entries[one.trial.entry].may_win]
    if not timed:
        return "No candidate ran soundly in vLLM."

    def overshoot(outcome: TrialResult) -> float:
        assert outcome.measured
        figures = outcome.measured.figures
        limits = ((figures.ttft, slo.ttft_ms), (figures.tpot, slo.tpot_ms))
        return max((seen.p95.value / limit for seen, limit in limits if seen and limit), default=0)

    slo, device = course.recipe.workload.slo, course.machine.device
    closest = min(timed, key=overshoot)
    assert closest.measured
    figures, planned = closest.measured.figures, course.entries[closest.trial.entry].planned
    load = f"{figures.rate:.2g} requests/s" if figures.rate else f"{figures.streams} at a time"
    seen = [
        f"{name} {one.p95.value:,.1f} ms"
        for name, one in (("TTFT", figures.ttft), ("TPOT", figures.tpot))
        if one
    ]
    sentences = [
        f"Nothing meets the SLO. {closest.trial.label} came closest, with p95 "
        f"{' and '.join(seen)} at {load}."
    ]
    if slo.ttft_ms and (floor := planned.prefill_floor_ms) and floor > slo.ttft_ms:
        sentences.append(
            f"At its peak arithmetic the {device.name} needs {floor:,.0f} ms for such a prompt."
        )
    if (
        slo.tpot_ms
        and (ceiling := planned.decode_ceiling_tokens_per_s)
        and 1000 / ceiling > slo.tpot_ms
    ):
        sentences.append(
            f"At its full bandwidth the {device.name} needs {1000 / ceiling:.1f} ms a token."
        )
    return " ".join(sentences)
