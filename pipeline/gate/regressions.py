"""Metrics that got clearly worse than the baseline's, although nobody asked to compare them."""

from collections.abc import Collection

from pipeline.bench.measure import Measurement
from pipeline.evaluate.drift_results import Verdict
from pipeline.gate.judge import SPEED, Check, against_baseline


def other_speed_checks(
    ours: Measurement,
    theirs: Measurement,
    compared: Collection[str],
    tolerance: float,
    paired: bool,
) -> dict[str, Check]:
    """By metric, the comparisons that both measurements allow, apart from those in `compared`."""
    recorded = dict.fromkeys(name for one in ours.figures.rounds for name in one)
    metrics = [name for name in recorded if SPEED.fullmatch(name) and name not in compared]
    rate, their_rate = ours.figures.rate, theirs.figures.rate
    if rate != their_rate:
        # Each was measured at its own goodput. More load would explain a higher latency, and less
        # load a lower throughput, but nothing excuses a higher latency under less load.
        if not rate or not their_rate or rate > their_rate:
            return {}
        metrics = [name for name in metrics if name != "throughput"]
        figures = theirs.figures.model_copy(update={"rate": rate})
        theirs = theirs.model_copy(update={"figures": figures})
    return {name: against_baseline(name, ours, theirs, tolerance, paired) for name in metrics}


def worse_drift(ours: Verdict | None, theirs: Verdict | None, tolerance: float) -> dict[str, str]:
    """By metric, the figures of drift that grew. Unquantized weights have no verdict."""
    if not ours:
        return {}
    worse, new = {}, ours.held_out
    kl, top1, interval = 0.0, 1.0, None
    if theirs:
        old = theirs.held_out
        kl, top1, interval = old.kl_mean, old.top1, old.kl_interval
    if new.kl_interval and new.kl_interval[0] > (1 + tolerance) * (interval[1] if interval else kl):
        worse["kl"] = f"{new.kl_mean:.3g} against {kl:.3g}"
    if new.top1 < (1 - tolerance) * top1:
        worse["top1"] = f"{new.top1:.3g} against {top1:.3g}"
    return worse
