"""The loads, beside the workload's own, at which a finalist is measured once."""

from collections.abc import Sequence

from pipeline.search.context import SearchContext
from pipeline.search.drafters import drafting_of, without_speculation
from pipeline.search.results import Trial, TrialResult
from pipeline.search.sharing import HEAVIEST_LOAD

FEW, MANY = 8, 64  # streams


def curve_streams(
    context: SearchContext, result: TrialResult, trials: Sequence[Trial]
) -> list[int]:
    """Lighter loads, and heavier ones where they show if speculation among `trials` still pays."""
    streams, own = context.streams, result.measured and result.measured.figures.streams
    counts = {1, FEW} if FEW < streams <= MANY else {1, min(FEW, streams // 4), streams // 4} - {0}
    drafted = [one for one in trials if drafting_of(context, one)]
    compared = [context.baseline, *drafted, *(without_speculation(context, one) for one in drafted)]
    if not drafted or result.trial not in compared:
        return sorted(counts - {streams})
    if context.machine.device.is_cpu:
        heavier = {streams, 2 * streams}
    elif streams < MANY // 2:
        heavier = {streams, FEW, HEAVIEST_LOAD * streams, MANY}
    else:
        heavier = {streams, MANY, 2 * streams, HEAVIEST_LOAD * streams}
    if result.startup and result.startup.kv_tokens:
        heavier = {n for n in heavier if n * context.lengths.mean <= result.startup.kv_tokens}
    return sorted(n for n in counts | heavier if n != own)
