"""Figures over several starts of one launch. Starts differ by more than the rounds of one do."""

import math
import statistics
from collections.abc import Sequence

from pipeline.bench.measurement import Measurement
from pipeline.bench.stats import CONFIDENCE, Estimate, t_interval
from pipeline.recipe import Slo

# Two or three starts can agree by luck, so their spread is pooled with that of this many
# imagined starts, whose standard deviation is about what a small model showed on an H200.
PRIOR_STARTS, PRIOR_DEVIATION = 4, 0.04


def error_between_starts(logs: Sequence[float], servers: int = 1) -> tuple[float, int]:
    """The standard error of the mean, and its degrees of freedom.

    `logs` has the log of one server's score for each start, or of the ratio of two `servers`.
    """
    mean, freedom = statistics.fmean(logs), PRIOR_STARTS + len(logs) - 1
    squares = PRIOR_STARTS * servers * PRIOR_DEVIATION**2 + sum((one - mean) ** 2 for one in logs)
    return math.sqrt(squares / freedom / len(logs)), freedom


def over_starts(scores: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """The geometric mean, so that the ratio of two such figures is their mean gain."""
    if min(scores) <= 0:
        return Estimate(value=statistics.fmean(scores))
    logs = [math.log(one) for one in scores]
    interval = t_interval(statistics.fmean(logs), *error_between_starts(logs), confidence)
    return Estimate(**{key: math.exp(value) for key, value in interval})


def combine_starts(starts: Sequence[Measurement], slo: Slo) -> Measurement:
    """One measurement for all the starts. Its latencies are those of the median start."""
    typical = sorted(starts, key=lambda one: one.merit)[(len(starts) - 1) // 2]
    requests = [one.figures.requests for one in starts]
    attainment = statistics.fmean([one.figures.attainment for one in starts], requests)
    scores = [one.score.value for one in starts]
    holds = all(scores) if typical.objective == "goodput" else attainment >= slo.attainment
    return typical.model_copy(
        update={
            "score": over_starts(scores),
            "meets_slo": holds,
            "starts": scores,
            "rounds": [score for one in starts for score in one.rounds],
            "curve": max((one.curve for one in starts), key=len),
        }
    )
