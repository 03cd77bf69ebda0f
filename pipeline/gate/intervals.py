"""How far a figure, or its ratio to the baseline's, may be from the truth."""

import math
import statistics
from collections.abc import Sequence

from pipeline.bench.starts import error_between_starts
from pipeline.bench.stats import Estimate, over_rounds

CONFIDENCE = 0.9  # each side of the interval is a one-sided 95% bound
LOOK_CONFIDENCE = 0.96  # stricter, for evidence that is judged again as it grows
# A verdict over starts needs these odds that a true value this far from the limit is on the side
# that it seems to be. One that is closer may get either verdict.
RESOLUTION, FINEST_RESOLUTION, ODDS = 0.05, 0.01, 19


def _around(value: float, reach: float) -> Estimate:
    return Estimate(value=value, low=value - reach, high=value + reach)


def _wald_margin(error: float, resolution: float) -> float:
    """How far a mean with this standard error must clear a limit to reach the odds."""
    return error**2 * math.log(ODDS) / (2 * min(max(resolution, FINEST_RESOLUTION), RESOLUTION))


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
    rounds = over_rounds(logs, LOOK_CONFIDENCE)
    assert rounds.high is not None
    return _around(rounds.value, max(_wald_margin(error, resolution), rounds.high - rounds.value))


def over_recorded_starts(
    starts: Sequence[float], rounds: Sequence[float], resolution: float = RESOLUTION
) -> Estimate:
    """The mean log of a run's starts, with the margin by which it must clear a limit.

    A single start says nothing of the noise between starts, and its margin would allow no pass. So
    it counts as two starts that agree, unless its own rounds are noisier than that.
    """
    logs = [math.log(one) for one in starts]
    error, _ = error_between_starts(logs if len(logs) > 1 else logs * 2)
    if len(logs) == 1 and len(rounds) > 1:
        error = max(error, statistics.stdev(rounds) / starts[0] / math.sqrt(len(rounds)))
    return _around(statistics.fmean(logs), _wald_margin(error, resolution))


def difference(ours: Estimate, theirs: Estimate) -> Estimate:
    """Of two runs' `over_recorded_starts`. Their margins are variances to scale, so they add."""
    assert ours.high is not None and theirs.high is not None
    return _around(ours.value - theirs.value, ours.high - ours.value + theirs.high - theirs.value)


def difference_over_rounds(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Welch's interval for the difference of two runs' means."""
    from scipy.stats import ttest_ind

    gap = statistics.fmean(ours) - statistics.fmean(theirs)
    if len(set(ours)) == len(set(theirs)) == 1:
        return _around(gap, 0)
    low, high = ttest_ind(ours, theirs, equal_var=False).confidence_interval(CONFIDENCE)
    return Estimate(value=gap, low=float(low), high=float(high))
