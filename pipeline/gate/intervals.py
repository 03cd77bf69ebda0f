"""How far a figure, or its ratio to the baseline's, may be from the truth."""

import math
import statistics
from collections.abc import Sequence

from pipeline.bench.starts import error_between_starts
from pipeline.bench.stats import Estimate, over_rounds, t_interval

CONFIDENCE = 0.9  # each side of the interval is a one-sided 95% bound
LOOK_CONFIDENCE = 0.96  # stricter, for evidence that is judged again as it grows
# Fresh starts are added until a true value this far from the limit has these odds of being on
# the side that it seems to be.
RESOLUTION, FINEST_RESOLUTION, ODDS = 0.05, 0.01, 19


def _around(value: float, reach: float) -> Estimate:
    return Estimate(value=value, low=value - reach, high=value + reach)


def sequential(
    logs: Sequence[float], starts: int, servers: int, resolution: float = RESOLUTION
) -> Estimate:
    """The mean of `logs`, with the margin by which it must clear a limit for the gate to stop.

    `logs` has the rounds of each start in turn: the log of one server's figure, or of the ratio of
    two `servers`. The margin is that of Wald's sequential test over starts, and never less than
    the interval over rounds. A 95% bound over starts would need some twenty to pass an equal model.
    """
    size = len(logs) // starts
    means = [statistics.fmean(logs[at : at + size]) for at in range(0, len(logs), size)]
    error, _ = error_between_starts(means, servers)
    resolution = min(max(resolution, FINEST_RESOLUTION), RESOLUTION)
    rounds = over_rounds(logs, LOOK_CONFIDENCE)
    assert rounds.high is not None
    margin = error**2 * math.log(ODDS) / (2 * resolution)
    return _around(rounds.value, max(margin, rounds.high - rounds.value))


def difference_over_starts(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The difference of two runs' mean logs, from one log for each start."""
    if ours == theirs:  # one measurement, which the second run took from its cache
        return _around(0, 0)
    errors, freedoms = zip(*map(error_between_starts, (ours, theirs)), strict=True)
    gap = statistics.fmean(ours) - statistics.fmean(theirs)
    return t_interval(gap, math.hypot(*errors), sum(freedoms), CONFIDENCE)


def difference_over_rounds(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Welch's interval for the difference of two runs' means."""
    from scipy.stats import ttest_ind

    gap = statistics.fmean(ours) - statistics.fmean(theirs)
    if len(set(ours)) == len(set(theirs)) == 1:
        return _around(gap, 0)
    low, high = ttest_ind(ours, theirs, equal_var=False).confidence_interval(CONFIDENCE)
    return Estimate(value=gap, low=float(low), high=float(high))
