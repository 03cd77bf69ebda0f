"""Keeping a 4-bit candidate's most sensitive layers in 16 bits, when it drifts too far."""

from dataclasses import replace
from pathlib import Path

from pipeline.checkpoint.layout import read_layout
from pipeline.evaluate.drift_results import Verdict
from pipeline.quantize import Artifact
from pipeline.quantize.repair import HOPELESS, needed_share, repair_into
from pipeline.runtime.files import digest_of
from pipeline.runtime.store import MODEL_FOLDER
from pipeline.steps.candidate import BuiltCandidate, CandidateInputs
from pipeline.steps.check import memory_for
from pipeline.steps.drift import measure_candidate
from pipeline.steps.quantize import check_artifact
from pipeline.steps.run import Run


def repair_candidate(
    run: Run, source: CandidateInputs, built: BuiltCandidate, verdict: Verdict
) -> BuiltCandidate | None:
    name, model, artifact = built.report.name, built.model, built.report.artifact
    assert model and artifact
    layout, share = read_layout(model.files.config), needed_share(verdict, run.recipe.quality)
    repairable = name not in source.inputs.prebuilt and layout and layout.bits == 4
    if not (run.recipe.quality.repair and repairable and share > HOPELESS):
        return None

    def repair(entry: Path) -> Artifact:
        arguments = (
            source.tuned.folder,
            model.folder,
            artifact,
            share,
            source.corpus.calibration,
            entry / MODEL_FOLDER,
        )
        return run.run_in_subprocess(f"repair {name}", repair_into, *arguments, run.compute)

    key = [model.digest, share, digest_of(source.corpus.calibration)]
    request = replace(memory_for(source.tuned.files, 2), disk=2 * model.files.weights_bytes)
    stored = run.step(f"repair {name}", key, Artifact, repair, request)
    run.note(stored.result.findings)
    repaired = check_artifact(
        run, source, built.report, stored.folder / MODEL_FOLDER, stored.digest
    )
    plan = built.report.plan
    if plan and plan.weights_bytes:  # the plan knows no mixed precision
        added = (
            repaired.files.weights_bytes - model.files.weights_bytes
        ) // run.recipe.target.count
        plan = plan.model_copy(
            update={"weights_bytes": plan.weights_bytes + added, "kv_tokens": None}
        )
    return measure_candidate(
        run,
        source,
        BuiltCandidate(built.report, repaired).updated(artifact=stored.result, plan=plan),
    )
