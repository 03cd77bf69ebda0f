"""Which of two trials is preferred when they are equally fast, and who leads a search round."""

from collections.abc import Sequence

from pipeline.search.context import SearchContext
from pipeline.search.results import Trial, TrialResult

LEAST_GAIN = 1.02  # a smaller gain is not worth leaving a default for


def loss_of(context: SearchContext, trial: Trial) -> tuple[float, int]:
    """How lossy the trial is: its artifact's KL, and then its number of lossy flags."""
    lossy_flags = sum(context.engine.is_lossy(flag) for flag in trial.tuned)
    return context.candidates[trial.candidate].kl, lossy_flags


def preference(context: SearchContext, trial: Trial) -> tuple[float, int, int]:
    """Lower is better: the less lossy trial, and then the one that keeps more defaults."""
    return *loss_of(context, trial), len(trial.tuned)


def contenders(context: SearchContext, results: Sequence[TrialResult]) -> list[TrialResult]:
    return [
        one for one in results if one.qualifies and context.candidates[one.trial.candidate].may_win
    ]


def leader_of(context: SearchContext, results: Sequence[TrialResult]) -> TrialResult | None:
    """The preferred one among those that are as good as the fastest."""
    if not (qualified := contenders(context, results)):
        return None
    best = max(one.merit for one in qualified)
    level = [one for one in qualified if one.merit * LEAST_GAIN >= best]
    return min(level, key=lambda one: (preference(context, one.trial), -one.merit))
