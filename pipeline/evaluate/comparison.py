"""Intervals for a score, and paired comparisons of two servers' answers to the same rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import Literal

from pipeline.errors import BadInput
from pipeline.evaluate.accuracy_results import Accuracy, AccuracyComparison
from pipeline.evaluate.answers import Answers

TWO_SIDED, ONE_SIDED = NormalDist().inv_cdf(0.975), NormalDist().inv_cdf(0.95)
MOST_ROWS_NEEDED = 1_000_000


def score_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval, with the scores' own variance, so that it takes fractions too."""
    count, added = len(scores), TWO_SIDED**2
    middle = (sum(scores) + added / 2) / (count + added)
    margin = TWO_SIDED * math.sqrt(count * pvariance(scores) + added / 4) / (count + added)
    mean = fmean(scores)
    return min(mean, max(0.0, middle - margin)), max(mean, min(1.0, middle + margin))


def _drop_bounds(drops: Sequence[float]) -> tuple[float, float]:
    """One-sided 95% bounds on the mean of paired differences.

    This is an adjusted Wald interval: about 1.35 lost rows and as many gained ones are added. With
    no changed row it equals Tango's score interval, where the plain one would have no width.
    """
    added = ONE_SIDED**2
    count = len(drops) + added
    middle = sum(drops) / count
    variance = (sum(drop**2 for drop in drops) + added) / count - middle**2
    margin = ONE_SIDED * math.sqrt(variance / count)
    return max(-1.0, middle - margin), min(1.0, middle + margin)


def _rows_needed(drops: Sequence[float], max_drop: float) -> int | None:
    """The rows at which a bound would clear the limit, if the drop and its variance stayed."""
    gap, variance = abs(fmean(drops) - max_drop), pvariance(drops)
    if gap < 1e-9:
        return None
    rows = ONE_SIDED**2 * (variance + math.hypot(variance, 2 * gap)) / (2 * gap**2)
    rows = max(rows, len(drops) + 1)
    step: int = 10 ** max(0, int(math.log10(rows)) - 1)  # two significant digits
    return math.ceil(rows / step) * step if rows < MOST_ROWS_NEEDED else None


def compare(candidate: Accuracy, reference: Accuracy, max_drop: float) -> AccuracyComparison:
    """The candidate's drop from the reference, on the rows that both were scored on."""
    if candidate.scorer != reference.scorer:
        raise BadInput(f"Scores by {candidate.scorer} and {reference.scorer} can't be compared.")
    if not (shared := sorted(candidate.row_scores.keys() & reference.row_scores.keys())):
        raise BadInput("The two scores have no row in common, so they can't be compared.")
    drops = [reference.row_scores[row] - candidate.row_scores[row] for row in shared]
    low, high = _drop_bounds(drops)
    outcome: Literal["passed", "rejected", "undecided"] = (
        "rejected" if low > max_drop else "passed" if high <= max_drop else "undecided"
    )
    return AccuracyComparison(
        reference_score=fmean(reference.row_scores[row] for row in shared),
        drop=fmean(drops),
        interval=(low, high),
        lost=sum(drop > 0 for drop in drops),
        gained=sum(drop < 0 for drop in drops),
        max_drop=max_drop,
        outcome=outcome,
        rows_needed=_rows_needed(drops, max_drop) if outcome == "undecided" else None,
    )


def describe(comparison: AccuracyComparison) -> str:
    """A clause that starts "accuracy drops by" or "accuracy rises by", in points out of 100."""
    rises = comparison.drop < 0
    low, high = sorted((-100 if rises else 100) * end for end in comparison.interval)
    limit = f"the limit of {100 * comparison.max_drop:g}"
    change = (
        f"accuracy {'rises' if rises else 'drops'} by {100 * abs(comparison.drop):.1f} points "
        f"(90% interval {low:.1f} to {high:.1f}; {comparison.lost} rows lost, "
        f"{comparison.gained} gained)"
    )
    if rises and comparison.outcome == "passed":
        return change
    if comparison.outcome != "undecided":
        return f"{change}, {'past' if comparison.outcome == 'rejected' else 'within'} {limit}"
    if comparison.rows_needed is None:
        return f"{change}, too close to {limit} to decide"
    subject = "any drop" if rises else "that"
    rows = f"about {comparison.rows_needed:,} rows"
    return f"{change}, and {rows} would show whether {subject} is within {limit}"


def length_ratio(candidate: Answers, reference: Answers) -> float:
    """The ratio of mean answer lengths, at the end of its paired 95% interval nearest to 1."""
    pairs = [
        (ours.tokens, theirs.tokens)
        for ours, theirs in zip(candidate.rows, reference.rows, strict=True)
        if ours.tokens and theirs.tokens
    ]
    if len(pairs) < 2:
        return 1.0
    length = fmean(theirs for _, theirs in pairs)
    ratio = fmean(ours for ours, _ in pairs) / length
    variance = pvariance([ours - ratio * theirs for ours, theirs in pairs])
    freedom = len(pairs) - 1
    from scipy.special import stdtrit  # late, since every command that reads a release gets here

    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(variance / freedom) / length
    return min(max(1.0, ratio - margin), ratio + margin)
