"""The search: which trials each round holds. It only nominates; confirmation decides."""

from collections.abc import Iterable, Iterator, Sequence

from pipeline.bench.measure import Measurement
from pipeline.engines.launch import Flag
from pipeline.engines.tuning import Bottlenecks
from pipeline.recipe import Slo
from pipeline.search.context import SearchContext
from pipeline.search.drafters import drafting_of
from pipeline.search.launches import deployment_of
from pipeline.search.ranking import LEAST_GAIN, WITHIN_REACH, engine_leaders, rounds_of
from pipeline.search.results import SearchRound, Trial, TrialResult
from pipeline.search.speculation import first_speculative_trials, next_speculative_trials


def bottlenecks(measured: Measurement, slo: Slo) -> Bottlenecks:
    figures, loads = measured.figures, [measured.figures, *measured.curve]
    sides = [load.server for load in loads if load.server]
    misses = [load for load in loads if load.rate and load.attainment < slo.attainment]
    tpot = min(misses, key=lambda load: load.rate or 0).tpot if misses else None
    return Bottlenecks(
        preempted=any(side.preemptions for side in sides),
        prefix_hit_share=max((side.prefix_hit_share for side in sides), default=None),
        limited_by_tpot=bool(tpot and slo.tpot_ms and tpot.p95.value > slo.tpot_ms),
        ttft_ms=figures.ttft.p50.value if figures.ttft else None,
        step_ms=figures.itl.p50.value if figures.itl else None,
        gpu_busy=figures.gpu_busy,
    )


def _extended(
    context: SearchContext,
    start: Trial,
    changes: Iterable[list[Flag]],
    replaceable: Sequence[Flag] = (),
) -> list[Trial]:
    """`start` with each change that leaves the recipe's flags alone, and its own but for those."""
    pinned = {name.removeprefix("no-") for name in context.recipe.engine.flags}
    taken = pinned | {flag.name for flag in start.tuned if flag not in replaceable}
    return [
        start.with_flags(flags)
        for flags in changes
        if context.recipe.tuning.flags and not taken.intersection(flag.name for flag in flags)
    ]


def first_trials(context: SearchContext) -> list[Trial]:
    """Those of one engine."""
    trials = [Trial(candidate=name) for name in context.candidates]
    for plain in [one for one in trials if context.candidates[one.candidate].may_win]:
        changes = context.engine.propose(deployment_of(context, plain), None)
        trials += _extended(context, plain, changes)
    return [*trials, *first_speculative_trials(context)]


def proposed_trials(
    context: SearchContext, leader: TrialResult, tried: Sequence[Trial]
) -> list[Trial]:
    """The engine's proposals for the leader. A flag is proposed once for each artifact.

    Trials with a draft that lost say nothing of what their other flags gain without it.
    """
    assert leader.measured
    own = [one for one in tried if one.candidate == leader.trial.candidate]
    if not drafting_of(context, leader.trial):
        own = [one for one in own if not drafting_of(context, one)]
    used = {flag.name for one in own for flag in one.tuned}
    seen = bottlenecks(leader.measured, context.recipe.workload.slo)
    changes = context.engine.propose(deployment_of(context, leader.trial), seen)
    return _extended(context, leader.trial, (one for one in changes if one[0].name not in used))


def _other_gains(last: SearchRound, leader: Trial) -> Iterator[list[Flag]]:
    """Changes to the leader's artifact that also gained in this round, and may add to its own."""
    own = [one for one in last.results if one.trial.candidate == leader.candidate]
    start = own[0]
    for one in own[1:]:
        added = [flag for flag in one.trial.tuned if flag not in start.trial.tuned]
        if added and one.qualifies and one.merit >= LEAST_GAIN * start.merit:
            yield added


def _trials_after(
    context: SearchContext, leader: TrialResult, rounds: Sequence[SearchRound]
) -> list[Trial]:
    """One engine's next trials, with its leader first.

    When nothing is left to add, each of the leader's changes is taken out in turn, so that no
    flag ships merely because it came with another.
    """
    start, tried = leader.trial, [one.trial for done in rounds for one in done.results]
    added = proposed_trials(context, leader, tried)
    added += next_speculative_trials(context, leader, rounds)
    inherited = rounds[-1].results[0].trial.tuned  # the flags that the last round started from
    added += _extended(context, start, _other_gains(rounds[-1], start), inherited)
    removed = [start.without(change) for change in start.changes]
    if drafting_of(context, start):  # confirmation measures the leader without its draft anyway
        removed = [one for one in removed if drafting_of(context, one)]
    for trials in (added, removed):
        if untried := {one.label: one for one in trials if one not in tried}:
            return [start, *untried.values()]
    return []


def next_trials(context: SearchContext, rounds: Sequence[SearchRound]) -> list[Trial]:
    """The next round's trials. There are none once the search is over.

    Each engine has a search of its own, so no flag passes from one engine to another.
    """
    if not rounds:
        return [trial for own in context.by_engine for trial in first_trials(own)]
    trials = []
    for leader in engine_leaders(context, rounds, WITHIN_REACH):
        own = context.for_trial(leader.trial)
        trials += _trials_after(own, leader, rounds_of(own, rounds))
    return trials
