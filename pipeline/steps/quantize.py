"""Quantizing one candidate, or taking in a prebuilt one, and checking its files."""

from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.gguf_file import read_gguf
from pipeline.checkpoint.layout import UNQUANTIZED, read_layout
from pipeline.checks.gguf_metadata import gguf_not_read
from pipeline.errors import Rejected
from pipeline.findings import describe, errors_in
from pipeline.quantize import Artifact, Job, quantize_into, resident_bytes
from pipeline.quantize.step import job_for
from pipeline.report import CandidateReport
from pipeline.runtime.files import digest_of
from pipeline.runtime.resources import ResourceRequest
from pipeline.runtime.store import MODEL_FOLDER, Stored
from pipeline.steps.candidate import BuiltCandidate, CandidateInputs
from pipeline.steps.check import CheckedModel, check_folder
from pipeline.steps.plan import artifact_bytes
from pipeline.steps.quantize_gguf import quantize_gguf
from pipeline.steps.run import Run

SAID_ONCE = {gguf_not_read.rule.name}  # it is the same for every GGUF candidate


def check_artifact(
    run: Run, source: CandidateInputs, candidate: CandidateReport, folder: Path, key: object
) -> CheckedModel:
    name, tuned = candidate.name, source.tuned
    served_by = [one.engine for one in candidate.engines if not one.cause]
    model = check_folder(
        run, name, folder, [key, tuned.digest], tuned.folder, source.engine_release, served_by
    )
    known = tuned.inspected.checked.findings
    own = [found for found in model.inspected.checked.findings if found not in known]
    alike = [found for found in own if found.rule in SAID_ONCE]
    run.note(alike)
    if errors := errors_in(run.note([found for found in own if found not in alike], name)):
        raise Rejected(describe(errors))
    return model


def quantize_candidate(
    run: Run, source: CandidateInputs, candidate: CandidateReport
) -> BuiltCandidate:
    name, plan = candidate.name, candidate.plan
    if candidate.status != "ready" or not plan:
        return BuiltCandidate(candidate)
    if name == UNQUANTIZED:
        return BuiltCandidate(candidate, source.tuned)
    if prebuilt := source.inputs.prebuilt.get(name):
        files = Checkpoint(prebuilt.folder)
        layout = read_layout(files.config)
        artifact = Artifact(
            scheme=plan.scheme,
            format=layout.container if layout else "safetensors",
            group_size=plan.group_size,
        )
        if files.gguf:
            artifact = Artifact(scheme=read_gguf(files.gguf).scheme, format="gguf")
        model = check_artifact(
            run, source, candidate, prebuilt.folder, prebuilt.origin(files.files).digest
        )
        return BuiltCandidate(candidate, model).updated(artifact=artifact)

    job = job_for(run.recipe, name, plan)
    stored = (
        quantize_gguf(run, source, job) if job.is_gguf else _compress(run, source, candidate, job)
    )
    run.note(stored.result.findings)
    model = check_artifact(run, source, candidate, stored.folder / MODEL_FOLDER, stored.digest)
    return BuiltCandidate(candidate, model).updated(artifact=stored.result)


def _compress(
    run: Run, source: CandidateInputs, candidate: CandidateReport, job: Job
) -> Stored[Artifact]:
    name = candidate.name
    text, size = job.text(source.corpus.calibration), source.tuned.files.weights_bytes
    resident = resident_bytes(source.tuned.files, job, sum(map(len, text)))

    def quantize(entry: Path) -> Artifact:
        arguments = (
            source.tuned.folder,
            job,
            source.corpus.calibration,
            entry / MODEL_FOLDER,
            run.compute,
        )
        run.prewarm(f"drift {name}", "pipeline.evaluate.logits")
        return run.run_in_subprocess(f"quantize {name}", quantize_into, *arguments)

    request = ResourceRequest(
        gpu=resident, host=size, disk=2 * artifact_bytes(run, candidate, size)
    )
    return run.step(
        f"quantize {name}", [source.tuned.digest, job, digest_of(text)], Artifact, quantize, request
    )
