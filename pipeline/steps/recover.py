"""Distilling one 4-bit candidate against the tuned model, and measuring its drift again."""

from pathlib import Path

from pipeline.checkpoint.layout import read_layout
from pipeline.errors import TuneshipError
from pipeline.quantize import Artifact
from pipeline.quantize.job import NOT_RECOVERED
from pipeline.quantize.recovery.step import is_recoverable, recover_into
from pipeline.quantize.recovery.text import learnable_general, recovery_text
from pipeline.runtime import progress
from pipeline.runtime.files import digest_of
from pipeline.runtime.hardware import GIB
from pipeline.runtime.resources import ResourceRequest
from pipeline.runtime.store import MODEL_FOLDER, Stored
from pipeline.steps.candidate import BuiltCandidate, CandidateInputs
from pipeline.steps.check import memory_for
from pipeline.steps.drift import measure_candidate
from pipeline.steps.quantize import check_artifact
from pipeline.steps.run import Run
from pipeline.steps.split_data import training_examples

GPU_SHARE = 0.6  # the rest is for the steps that run beside it
PREDICTIONS_BYTES = 4 * GIB


def has_four_bits(built: BuiltCandidate) -> bool:
    return bool(built.model and is_recoverable(read_layout(built.model.files.config)))


def can_recover(run: Run, source: CandidateInputs, built: BuiltCandidate) -> bool:
    mode, artifact = run.recipe.recovery.mode, built.report.artifact
    if mode == "off" or (mode == "auto" and not run.compute.gpu):
        return False
    is_plain = artifact is not None and not artifact.recovery and not artifact.kept_layers
    return is_plain and built.report.name not in source.inputs.prebuilt and has_four_bits(built)


def _resources(run: Run, source: CandidateInputs) -> ResourceRequest:
    size, least = source.tuned.files.weights_bytes, memory_for(source.tuned.files, 2)
    share = int(GPU_SHARE * run.target.machine.device.memory_bytes)
    gpu = max(least.gpu, min(share, 10 * size + 32 * GIB))
    return ResourceRequest(gpu=gpu, host=size + PREDICTIONS_BYTES, disk=size // 2, timed=True)


def _distilled(run: Run, source: CandidateInputs, built: BuiltCandidate) -> Stored[Artifact]:
    recipe, inputs, model, artifact = run.recipe, source.inputs, built.model, built.report.artifact
    assert model and artifact
    name, own = f"recover {built.report.name}", training_examples(recipe, inputs)
    general = learnable_general(source.general, recipe.calibration, recipe.quality)
    run.prewarm(name, "pipeline.quantize.recovery.distil")
    answers, request = source.answers(), _resources(run, source)
    compute = run.compute_within(request)

    def recover(entry: Path) -> Artifact:
        written = [(row.prompt, row.answer) for row in answers.result.training] if answers else []
        with run.in_process:
            text = recovery_text(
                source.tuned.folder, own, general, written, recipe.trust_remote_code
            )
        run.prewarm(f"drift {built.report.name}", "pipeline.evaluate.logits")
        arguments = (source.tuned.folder, model.folder, artifact, text, recipe.recovery.budget_s)
        return run.run_in_subprocess(name, recover_into, *arguments, entry / MODEL_FOLDER, compute)

    texts = [digest_of([one.digest.hex() for one in rows]) for rows in (own, general)]
    key = [source.tuned.digest, model.digest, texts, answers and answers.key]
    return run.step(name, [key, recipe.recovery.budget_s], Artifact, recover, request)


def recover_candidate(
    run: Run, source: CandidateInputs, built: BuiltCandidate
) -> BuiltCandidate | None:
    """None, with a finding, if recovery failed or gave nothing better."""
    name = built.report.name
    try:
        stored = _distilled(run, source, built)
        run.note(stored.result.findings)
        if not stored.result.recovery:
            return None
        model = check_artifact(
            run, source, built.report, stored.folder / MODEL_FOLDER, stored.digest
        )
        recovered = BuiltCandidate(built.report, model).updated(artifact=stored.result)
        return measure_candidate(run, source, recovered)
    except TuneshipError as error:
        if run.children.stopped:
            raise
        progress.log.warning("%s goes on without recovery: %s", name, error)
        found = NOT_RECOVERED.found(f"Recovery failed: {error}")
        run.note([found.model_copy(update={"severity": "warning"})], name)
        return None
