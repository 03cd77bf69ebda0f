"""One target's run as a graph of tasks."""

from collections.abc import Sequence
from functools import partial

from prefect.futures import PrefectFuture

from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.errors import BadInput, Rejected, TuneshipError
from pipeline.flows.tasks import as_task
from pipeline.manifest import Release
from pipeline.merge import Verification
from pipeline.report import CandidateReport
from pipeline.runtime import progress
from pipeline.steps import finish, inputs, tuned
from pipeline.steps import plan as planning
from pipeline.steps.candidates import BuiltCandidate, CandidateBuilder
from pipeline.steps.run import Run


def _candidate(
    shop: CandidateBuilder,
    candidate: CandidateReport,
    verification: PrefectFuture[Verification | None],
) -> BuiltCandidate:
    """An error becomes the candidate's status, so that the others finish and are cached."""
    made, name = BuiltCandidate(candidate), candidate.name
    try:
        with shop.run.crashes_logged(name):
            made = as_task(f"make {name}", partial(shop.make, candidate))()
            made = as_task(f"drift {name}", partial(shop.measure, made))()
            return as_task(f"gate {name}", partial(shop.gate, made, verification.result()))()
    except TuneshipError as error:
        status = {Rejected.exit_code: "rejected", BadInput.exit_code: "skipped"}.get(
            error.exit_code, "failed"
        )
        if not shop.run.children.stopped:
            progress.log.warning("%s: %s: %s", name, status, error)
        return BuiltCandidate(made.updated(status=status, cause=str(error)).report)


def _expect_steps(run: Run, given: inputs.Inputs, candidates: Sequence[CandidateReport]) -> None:
    if given.adapters:
        run.prewarm("verify", "pipeline.merge.unmerged")
    run.prewarm("reference", "pipeline.evaluate.generate")
    for one in candidates[1:]:
        if one.status == "ready" and one.name not in given.prebuilt:
            run.prewarm(f"quantize {one.name}", "pipeline.quantize.compress")


def one_target(run: Run, fresh: bool, again: Sequence[str]) -> Release | None:
    """None where the race is left to another machine."""
    gathering = as_task("read the inputs", partial(inputs.gather, run), retried=True).submit()
    if DEFAULT_ENGINE.would_install(run.recipe.engine.command, run.place.machine):
        gathering.result()  # that takes minutes, which a bad input must not wait for
    engine = as_task("find vLLM", partial(inputs.engine_for, run))()
    vllm = (
        engine.release if engine else DEFAULT_ENGINE.target_release(None, run.place.device.is_cpu)
    )
    given = gathering.result()
    if engine:
        as_task("check the release's size", partial(inputs.check_registries, run, given))()
    candidates = as_task("plan", partial(planning.planned, run, given, vllm))()

    quantizing = any(one.status == "ready" for one in candidates[1:])
    merging = as_task("merge", partial(tuned.merged, run, given)).submit()
    sampling = as_task("general text", partial(tuned.general_text, run, given, quantizing)).submit()
    _expect_steps(run, given, candidates)
    merged = merging.result()
    model = as_task("check", partial(tuned.checked, run, given, merged, vllm))()
    corpus = as_task(
        "split the data", partial(tuned.corpus_of, run, given, model, sampling.result())
    )()

    shop = CandidateBuilder(run, given, model, corpus, vllm)
    verifying = as_task(
        "verify the merge", partial(tuned.verified, run, given, merged, corpus)
    ).submit()
    # One after the other: both are short, and the quantizers need the memory.
    answering = as_task(
        "reference answers", partial(tuned.reference_of, run, model, corpus)
    ).submit(return_state=False, wait_for=[verifying])
    if not run.slots.shares:  # steps go one at a time, so those that can end the run go first
        verifying.result(), answering.result()
    making = [
        as_task(one.name, partial(_candidate, shop, one, verifying)).submit() for one in candidates
    ]
    verifying.result()
    reference = answering.result()
    made = finish.survivors(run, [future.result() for future in making])
    run.children.dismiss_waiting()  # their steps were cached
    if not engine:
        finish.hand_over(run, again)
        return None
    course = finish.course_for(shop, engine, made, reference, fresh)
    result = as_task("race", partial(finish.raced, run, course))()
    return finish.released(shop, course, result, made)
