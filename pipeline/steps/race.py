"""Racing the candidates in the engine. Each round has its own cache key, in search/race.py."""

import time
from collections.abc import Sequence

from pipeline.bench.requests import Request
from pipeline.capacity.variants import comparison_sentences
from pipeline.checkpoint.layout import UNQUANTIZED
from pipeline.errors import EnvironmentFailure
from pipeline.evaluate.served_drift import Reference
from pipeline.evaluate.task import Task
from pipeline.evaluate.variant_rules import NOT_COMPARED
from pipeline.report import CandidateReport
from pipeline.runtime import progress
from pipeline.search import Candidate, Race, SearchContext, race
from pipeline.search.drafters import drafting_of
from pipeline.search.merged_comparison import compare_with_merged
from pipeline.steps.candidate import BuiltCandidate, refuse_incomplete
from pipeline.steps.check import CheckedModel
from pipeline.steps.find_engine import Engines
from pipeline.steps.run import Run

NO_REFERENCE = Reference(scored=[], answers=[], answer_tokens=0)


def racing_candidates(engines: Engines, built: Sequence[BuiltCandidate]) -> dict[str, Candidate]:
    """Each artifact on each engine that serves it.

    The least lossy one comes first, since the others' answers are compared with its own.
    """
    candidates = []
    for name, engine in engines.items():
        for one in built:
            report, model = one.report, one.model
            own = next((on for on in report.engines if on.engine == name and not on.cause), None)
            if not own:
                continue
            assert model and own.plan
            drift = None if report.name == engine.unquantized_scheme else report.drift
            kl = drift.held_out.kl_mean if drift else 0.0
            candidates.append(
                Candidate(own.name, model.folder, model.digest, own.plan, kl, own.may_win, name)
            )
    return {one.name: one for one in sorted(candidates, key=lambda one: one.kl)}


def search_context(
    run: Run,
    engines: Engines,
    built: Sequence[BuiltCandidate],
    requests: list[Request],
    reference: Reference,
    task: Task | None,
    fresh: bool,
) -> SearchContext:
    return SearchContext(
        recipe=run.recipe,
        engine=next(iter(engines.values())),
        engines=engines,
        machine=run.target.machine,
        candidates=racing_candidates(engines, built),
        requests=requests,
        reference=reference,
        store=run.store,
        logs=run.logs,
        task=task,
        fresh=fresh,
    )


def unquantized_context(
    run: Run,
    engines: Engines,
    candidates: Sequence[CandidateReport],
    tuned: CheckedModel,
    requests: list[Request],
    task: Task | None,
    fresh: bool,
) -> SearchContext | None:
    """A context of the merged model alone, for the steps that need not wait for a quantizer.

    None where no engine here serves it as it is.
    """
    own = next((one for one in candidates if one.name == UNQUANTIZED), None)
    if not own or own.status != "ready" or not run.target.is_here:
        return None
    plans = [one.model_copy(update={"may_win": True}) for one in own.engines]
    built = BuiltCandidate(own, tuned).updated(engines=plans)
    return search_context(run, engines, [built], requests, NO_REFERENCE, task, fresh)


def _failed_servers(context: SearchContext, result: Race) -> dict[str, str]:
    """The cause, for each candidate that lost only because its server failed.

    That is one that failed in every trial, or that led and then failed its confirmation.
    A trial of other flags or of a draft may fail without that: the race is there to find out.
    So may an artifact on the user's own server, if that served another: no plan knows its formats.
    """
    failures = {}
    for name, candidate in context.candidates.items():
        if not candidate.may_win or (result.winner and result.winner.trial.candidate == name):
            continue
        own = context.for_candidate(name)
        served = {one.trial.candidate for one in result.results if one.startup} & {*own.candidates}
        if own.recipe.engines[0].is_custom and served and name not in served:
            continue
        finalists, trials = (
            [
                one
                for one in results
                if one.trial.candidate == name and not drafting_of(context, one.trial)
            ]
            for results in (result.finalists, result.results)
        )
        deciding = finalists or trials
        if deciding and all(one.failure for one in deciding):
            failures[name] = str(deciding[0].failure)
    return failures


def _with_merged_comparison(run: Run, context: SearchContext, result: Race) -> Race:
    """Adds to the verdict how the winner's variants compare with one deployment for each."""
    if not (winner := result.winner) or not winner.variants or not winner.measured:
        return result
    started, name = time.monotonic(), "race: against merged"
    with progress.stage(name):
        found, is_cached = compare_with_merged(context, winner)
    run.took(name, started, 0 if is_cached else time.monotonic() - started, is_cached)
    run.note(found.findings)
    if not found.speedup:
        run.note([NOT_COMPARED.found(found.failure or "With fixed lengths, no load met the SLO.")])
    target, device = run.recipe.target, context.machine.device.name
    said = comparison_sentences(found, winner.measured, target.count, device, target.price_per_hour)
    result = result.model_copy(update={"merged": found, "why": " ".join([result.why, *said])})
    run.record(race=result)
    return result


def run_race(run: Run, context: SearchContext) -> Race:
    """The result has no winner if every candidate was rejected."""

    def after_round(so_far: Race) -> None:
        done = so_far.rounds[-1]
        seconds = 0 if done.cached else done.seconds
        run.took(f"race: {done.name}", time.monotonic() - seconds, seconds, done.cached)
        run.record(race=so_far)

    result = race(context, after_round)
    run.note(result.findings)
    run.record(race=result)
    if all(one.failure for one in result.results):
        who = "No engine served a" if context.has_several_engines else f"{context.titles} served no"
        causes = {one.trial.label: one.failure for one in result.results}
        if len(causes) == 1:
            raise EnvironmentFailure(f"{who} candidate. {result.results[0].failure}")
        lines = "".join(f"\n{label}: {cause}" for label, cause in causes.items())
        raise EnvironmentFailure(f"{who} candidate.{lines}")
    refuse_incomplete(run, _failed_servers(context, result))
    return _with_merged_comparison(run, context, result)
