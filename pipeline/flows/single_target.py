"""One target's run as a graph of tasks: prepare the tuned model, build the candidates, race."""

from dataclasses import replace
from functools import partial

from prefect.futures import PrefectFuture

from pipeline.errors import BadInput, Rejected, TuneshipError
from pipeline.flows.tasks import as_task, call, submit
from pipeline.manifest import Release
from pipeline.merge import Verification
from pipeline.report import CandidateReport
from pipeline.runtime import progress
from pipeline.steps.answers import OwnAnswers
from pipeline.steps.candidate import BuiltCandidate, CandidateInputs, survivors
from pipeline.steps.check import check_merged
from pipeline.steps.draft import draft_for, refuse_unfit_drafts, with_draft
from pipeline.steps.drift import measure_candidate
from pipeline.steps.drift_gate import gate_candidate
from pipeline.steps.find_engine import (
    Engines,
    entries,
    find_engines,
    release_for_checks,
    shortest_context,
    would_install,
)
from pipeline.steps.general_text import general_text
from pipeline.steps.last_engine import remember_engines
from pipeline.steps.merge import merge_adapters
from pipeline.steps.plan import plan_candidates, to_build
from pipeline.steps.preflight import check_registries, refuse_long_workload, requests_within_context
from pipeline.steps.quantize import quantize_candidate
from pipeline.steps.race import racing_candidates, run_race, search_context, unquantized_context
from pipeline.steps.read_inputs import Inputs, read_inputs
from pipeline.steps.reference import reference_answers
from pipeline.steps.release import release_winner
from pipeline.steps.run import Run
from pipeline.steps.second_chance import awaits_recovery, recover_drifting, recover_inaccurate
from pipeline.steps.split_data import split_data
from pipeline.steps.task import choose_task
from pipeline.steps.variants import refuse_unservable_variants, served_variants, with_variants
from pipeline.steps.verify_merge import verify_merged

STATUS_BY_EXIT_CODE = {Rejected.exit_code: "rejected", BadInput.exit_code: "skipped"}


def _preflight(run: Run) -> tuple[Inputs, Engines]:
    reading = as_task("read the inputs", partial(read_inputs, run), retried=True).submit()
    if would_install(run):
        reading.result()  # installing takes minutes, which a bad input must not wait for
    titles = ", ".join(kind.title for _, kind in entries(run.recipe))
    engines = call(f"find {titles}", find_engines, run)
    remember_engines(run, engines)
    inputs = reading.result()
    refuse_long_workload(run, inputs, engines)
    refuse_unservable_variants(run, inputs, engines)
    refuse_unfit_drafts(run, inputs.base_files.config)
    if run.target.is_here:
        call("check the release's size", check_registries, run, inputs)
    return inputs, engines


def _prewarm_first_steps(run: Run, inputs: Inputs) -> None:
    """Every other step waits for these, and planning takes as long as their imports."""
    if inputs.adapters:
        run.prewarm("merge", "pipeline.merge.stream")
    if not run.recipe.calibration.general_data:
        run.prewarm("general text", "pipeline.evaluate.generate")


def _prewarm_later_steps(run: Run, inputs: Inputs, candidates: list[CandidateReport]) -> None:
    if inputs.adapters:
        run.prewarm("verify", "pipeline.merge.unmerged")
    if inputs.variants:
        run.prewarm("variants", "pipeline.merge.unmerged")
    run.prewarm("reference", "pipeline.evaluate.generate")
    for one in to_build(candidates):
        if one.name not in inputs.prebuilt:
            run.prewarm(f"quantize {one.name}", "pipeline.quantize.compress")


def _dropped(run: Run, built: BuiltCandidate, error: TuneshipError) -> BuiltCandidate:
    """An error becomes the candidate's status, so the others finish."""
    status = STATUS_BY_EXIT_CODE.get(error.exit_code, "failed")
    if not run.children.stopped:
        progress.log.warning("%s: %s: %s", built.report.name, status, error)
    return BuiltCandidate(built.updated(status=status, cause=str(error)).report)


def _build_candidate(
    run: Run,
    source: CandidateInputs,
    candidate: CandidateReport,
    verification: PrefectFuture[Verification | None],
) -> BuiltCandidate:
    """The steps of one candidate. If it awaits recovery, its gate comes after that."""
    built, name = BuiltCandidate(candidate), candidate.name
    try:
        with run.crashes_logged(name):
            built = call(f"make {name}", quantize_candidate, run, source, candidate)
            built = call(f"drift {name}", measure_candidate, run, source, built)
            if awaits_recovery(run, source, built, verified := verification.result()):
                return built
            return call(f"gate {name}", gate_candidate, run, source, built, verified)
    except TuneshipError as error:
        return _dropped(run, built, error)


def _recover_and_gate(
    run: Run, source: CandidateInputs, built: list[BuiltCandidate], verified: Verification | None
) -> list[BuiltCandidate]:
    """Which candidate is recovered depends on the drift of all, so this waits for them."""

    def gate(one: BuiltCandidate, may_repair: bool) -> BuiltCandidate:
        try:
            with run.crashes_logged(one.report.name):
                return gate_candidate(run, source, one, verified, may_repair)
        except TuneshipError as error:
            return _dropped(run, one, error)

    if not any(awaits_recovery(run, source, one, verified) for one in built):
        return built
    gating = {
        one.report.name: submit(f"gate {one.report.name}", gate, one, may_repair)
        for one, may_repair in call("recover", recover_drifting, run, source, built, verified)
    }
    return [gating[one.report.name].result() if one.report.name in gating else one for one in built]


def single_target(run: Run, fresh: bool) -> Release | None:
    """None where the race is left to another machine."""
    inputs, engines = _preflight(run)
    _prewarm_first_steps(run, inputs)
    candidates = call("plan", plan_candidates, run, inputs, engines)
    release = release_for_checks(run, engines)

    quantizing = bool(to_build(candidates))
    merging = submit("merge", merge_adapters, run, inputs)
    sampling = submit("general text", general_text, run, inputs, quantizing)
    _prewarm_later_steps(run, inputs, candidates)
    merged = merging.result()
    tuned = call("check", check_merged, run, inputs, merged, release)
    corpus = call("split the data", split_data, run, inputs, tuned, sampled := sampling.result())
    config, workload = tuned.files.config, run.recipe.workload
    requests = requests_within_context(run, engines, config, workload, corpus.held_out)
    tokens = shortest_context(run, engines, config)
    task = choose_task(run, corpus, tokens)
    variants = call("variants", served_variants, run, inputs, engines, tuned, corpus)

    # One after the other: both are short, and the quantizers need the memory.
    verifying = submit("verify the merge", verify_merged, run, inputs, merged, corpus)
    answering = as_task(
        "reference answers", partial(reference_answers, run, tuned, corpus, tokens)
    ).submit(return_state=False, wait_for=[verifying])
    if not run.resources.shares:  # steps go one at a time, so those that can end the run go first
        verifying.result(), answering.result()
    general = sampled.examples if sampled else inputs.general
    source = CandidateInputs(inputs, tuned, corpus, release, general=general)
    answers, drafting = None, None
    if early := unquantized_context(run, engines, candidates, tuned, requests, task, fresh):
        # Answering and drafting need only the unquantized model, so they wait for no quantizer.
        answers = OwnAnswers(run, inputs, early)
        source = replace(source, answers=answers.if_available)
        if run.resources.shares and len(early.by_engine) == len(engines):
            drafting = submit("draft", draft_for, run, answers, tuned, early)
    building = [submit(c.name, _build_candidate, run, source, c, verifying) for c in candidates]
    verified, reference = verifying.result(), answering.result()
    built = [future.result() for future in building]
    built = survivors(run, _recover_and_gate(run, source, built, verified))
    if not run.target.is_here:
        return None

    context = search_context(run, engines, built, requests, reference, task, fresh)
    answers = answers or OwnAnswers(run, inputs, context)
    context = with_variants(context, variants)
    drafting = drafting or submit("draft", draft_for, run, answers, tuned, context)
    context = with_draft(run, context, tuned, drafting.result())
    run.children.dismiss_waiting()  # their steps were cached
    result = call("race", run_race, run, context)
    if again := call("recover accuracy", recover_inaccurate, run, source, built, verified, result):
        built, context = again, replace(context, candidates=racing_candidates(engines, again))
        run.children.dismiss_waiting()
        result = call("second race", run_race, run, context)
    if not result.winner:
        raise Rejected(result.why)
    return release_winner(run, inputs, context, result, built)
