"""The race from start to end: search rounds, confirmation starts, and the winner's final check."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pipeline.bench.measure import Measurement
from pipeline.bench.throttle import Throttle
from pipeline.evaluate.accuracy_rules import NO_UNQUANTIZED_REFERENCE, UNDECIDED
from pipeline.evaluate.comparison import describe
from pipeline.findings import Finding
from pipeline.manifest.environment import flags_for_manifest, for_manifest
from pipeline.plan.audit import audit
from pipeline.runtime import progress
from pipeline.runtime.code_digest import code_digest
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.files import digest_of
from pipeline.search.confirmation import Standings
from pipeline.search.context import SearchContext
from pipeline.search.launches import flags_of, launch_key, launch_of, plan_of
from pipeline.search.payoff import draft_findings, payoff_of
from pipeline.search.results import Phase, Race, SearchRound, Trial, TrialResult
from pipeline.search.rounds import RoundPlan, run_trials
from pipeline.search.rules import BUSY, CHECK_MISSING, SLOWER_ALONE, bottleneck_findings
from pipeline.search.trials import next_trials
from pipeline.search.variants import variant_findings
from pipeline.search.verdict import why_it_won, why_none_won

SEEDS_PER_START = 1000
SLOWER_ALONE_BELOW = 0.8

RoundRunner = Callable[[SearchContext, RoundPlan], SearchRound]


class _NotCacheable(Exception):
    """A round with a failed server, or on a busy device: the cause may be gone next time."""

    def __init__(self, done: SearchRound) -> None:
        self.done = done


def _accepts_busy_device(context: SearchContext) -> bool:
    return BUSY.name in context.recipe.ignore


def _measure_round(context: SearchContext, plan: RoundPlan) -> SearchRound:
    throttle = Throttle()
    with exclusive_use(context.machine.device) as others:
        started = time.monotonic()
        results, shared = run_trials(context, plan, throttle)
    for one in results:
        said = "; ".join(str(part) for part in (one.measured, one.problem) if part)
        progress.log.info("race: %s: %s: %s", plan.name, one.trial.label, said)
    busy = [BUSY.found(f"{others} as the servers start.")] if others else []
    done = SearchRound(
        name=plan.name,
        phase=plan.phase,
        results=results,
        seconds=time.monotonic() - started,
        shared=shared,
        findings=[*busy, *throttle.findings],
    )
    disturbed = throttle.findings or (busy and not _accepts_busy_device(context))
    if disturbed or any(one.failure for one in results):
        raise _NotCacheable(done)
    return done


def run_round(context: SearchContext, plan: RoundPlan) -> SearchRound:
    """From the store if it holds this round, and else measured."""
    recipe = context.recipe
    trials = [
        (one, launch_key(context, one), context.candidates[one.candidate].may_win)
        for one in plan.trials
    ]
    load = [recipe.workload.model_copy(update={"trace": None}), digest_of(context.requests)]
    probes = [recipe.tuning.probe_s, recipe.tuning.rounds, plan.seed, plan.with_curve]
    key = [plan.name, trials, load, probes, recipe.quality, digest_of(context.reference)]
    key += [recipe.evaluation.max_drop, context.task and context.task.cache_key()]
    key += [one.checks_key() for one in context.variants]
    key.append(_accepts_busy_device(context))  # so that such figures reach no other recipe
    engines = dict.fromkeys(type(context.for_trial(one).engine) for one in plan.trials)
    key.append(code_digest(*engines))  # the store adds the code of `measure`
    if context.has_several_engines:  # which adds checks, and sets the reference for accuracy
        key.append([*context.engines])

    def measure(_: Path) -> SearchRound:
        return _measure_round(context, plan)

    with progress.stage(f"race: {plan.name}"):
        try:
            stored = context.store.build("race", key, SearchRound, measure, context.fresh)
        except _NotCacheable as uncached:
            return uncached.done
    return stored.result.model_copy(update={"cached": stored.cached})


def _plan(phase: Phase, trials: Sequence[Trial], rounds: Sequence[SearchRound]) -> RoundPlan:
    def last_measurement(trial: Trial) -> Measurement | None:
        results = (one.result_of(trial) for one in reversed(rounds))
        return next((one.measured for one in results if one and one.qualifies), None)

    number = 1 + sum(one.phase == phase for one in rounds)
    confirmed = [one.trial for done in rounds if done.phase == phase for one in done.results]
    return RoundPlan(
        name=f"{phase} {number}",
        phase=phase,
        trials=trials,
        seed=0 if phase == "search" else SEEDS_PER_START * number,
        with_curve=phase == "confirmation" and any(one not in confirmed for one in trials),
        expected=[last_measurement(one) for one in trials],
    )


def _next_round(context: SearchContext, rounds: Sequence[SearchRound]) -> RoundPlan | None:
    has_time = sum(one.seconds for one in rounds) <= context.recipe.tuning.budget_s
    searching = all(one.phase == "search" for one in rounds)
    if searching and (trials := next_trials(context, rounds)):
        if not rounds and len(trials) == 1 and not context.recipe.tuning.flags:
            return _plan("confirmation", trials, rounds)  # there is nothing to search for
        if has_time:
            return _plan("search", trials, rounds)
        progress.log.info("The time budget is spent, so %d trials are left out.", len(trials) - 1)
    standings = Standings(context, rounds)
    if trials := standings.next_start(may_extend=has_time):
        return _plan("confirmation", trials, rounds)
    if standings.winner and standings.needs_final_check():
        return _plan("final check", [standings.winner], rounds)
    return None


def _audited(context: SearchContext, result: TrialResult, shared: bool) -> Iterator[Finding]:
    """Where the server's log differs from the plan."""
    engine, trial = context.engine, result.trial
    if result.startup and engine.runs_as_planned(launch_of(context, trial).flags):
        chosen = {flag.name: flag.value for flag in trial.tuned}
        own_cache = not shared and not context.machine.device.is_cpu
        as_planned = own_cache and engine.keeps_planned_cache(chosen | context.recipe.engine.flags)
        planned = plan_of(context, trial)
        yield from audit(trial.label, planned, result.startup, as_planned, type(engine))


def _findings(standings: Standings, winner: TrialResult | None) -> Iterator[Finding]:
    context = standings.context
    for done in standings.rounds:
        yield from done.findings
        for one in done.results:
            yield from _audited(context.for_trial(one.trial), one, done.shared)
    yield from draft_findings(standings)
    for one in standings.finalists:
        if one.measured and (one == winner or one.measured.figures.client_bound):
            yield from bottleneck_findings(one.trial.label, one.measured)
    for check in winner.engine_checks if winner else ():
        if check.outcome == "missing":
            yield CHECK_MISSING.found(f"The winner has no {check.name} check. {check.detail}")
    if winner and winner.accuracy:
        yield from winner.findings
        if (comparison := winner.accuracy.comparison) and comparison.outcome == "undecided":
            yield UNDECIDED.found(f"{winner.trial.label}: {describe(comparison)}.")
        if (reference := winner.compared_with or winner.trial.label) != context.baseline.label:
            yield NO_UNQUANTIZED_REFERENCE.found(f"The reference for accuracy is {reference}.")
    yield from variant_findings(context, winner) if winner else ()
    alone = standings.final_check(winner.trial) if winner else None
    if winner and alone and alone.merit < SLOWER_ALONE_BELOW * winner.merit:
        yield SLOWER_ALONE.found(f"Alone it ran at {alone.measured}, against {winner.measured}.")


def _concluded(context: SearchContext, rounds: list[SearchRound]) -> Race:
    standings = Standings(context, rounds)
    winner = standings.finalist(standings.winner) if standings.winner else None
    baseline = standings.finalist(context.baseline)
    findings = {  # a busy device is reported once, though each round has its own figures
        found.rule if found.rule == BUSY.name else found.message: found
        for found in _findings(standings, winner)
    }
    result = Race(
        rounds=rounds,
        finalists=standings.finalists,
        baseline=baseline.measured if baseline else None,
        baseline_name=context.baseline.label,
        speculation=payoff_of(standings, winner.trial) if winner else None,
        findings=list(findings.values()),
    )
    if not winner:
        latest = {one.trial.label: one for one in (*result.results, *result.finalists)}
        return result.model_copy(update={"why": why_none_won(context, list(latest.values()))})
    launch = launch_of(context, winner.trial)
    values = flags_for_manifest(launch.flags)
    flags = [
        flag.model_copy(update={"value": values[flag.name]})
        for flag in flags_of(context, winner.trial)
    ]
    why = why_it_won(standings, winner.trial)
    return result.model_copy(
        update={"winner": winner, "flags": flags, "env": for_manifest(launch.env), "why": why}
    )


def race(
    context: SearchContext,
    after_round: Callable[[Race], None] = lambda _: None,
    runner: RoundRunner = run_round,
) -> Race:
    """`after_round` is given the race so far, which is all there is if it is interrupted."""
    rounds: list[SearchRound] = []
    while plan := _next_round(context, rounds):
        rounds.append(runner(context, plan))
        after_round(Race(rounds=rounds))
    return _concluded(context, rounds)
