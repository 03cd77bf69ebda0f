"""One candidate: quantized or taken in, checked again, measured for drift, and repaired."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import UNQUANTIZED, read_layout
from pipeline.data.corpus import Corpus
from pipeline.errors import Rejected
from pipeline.evaluate.drift import measure_drift
from pipeline.evaluate.drift_results import Drifts, Verdict, judge
from pipeline.findings import describe, errors_in
from pipeline.merge import Verification
from pipeline.quantize import Artifact, Job, quantize_into, resident_bytes
from pipeline.quantize.repair import HOPELESS, needed_share, repair_into
from pipeline.report import CandidateReport
from pipeline.runtime.files import digest_of
from pipeline.runtime.resources import ResourceRequest
from pipeline.steps.inputs import Inputs
from pipeline.steps.plan import artifact_bytes
from pipeline.steps.run import Run
from pipeline.steps.tuned import MODEL, Model, inspect, to_hold


@dataclass(frozen=True)
class BuiltCandidate:
    report: CandidateReport
    model: Model | None = None  # None: it has dropped out
    drifts: Drifts | None = None

    def updated(self, **facts: object) -> "BuiltCandidate":
        return replace(self, report=self.report.model_copy(update=facts))


@dataclass(frozen=True)
class CandidateBuilder:
    """What every candidate is made from and held against."""

    run: Run
    inputs: Inputs
    tuned: Model
    corpus: Corpus
    vllm: str

    def _checked(self, name: str, folder: Path, key: object) -> Model:
        model = inspect(
            self.run, name, folder, [key, self.tuned.digest], self.tuned.folder, self.vllm
        )
        known = self.tuned.inspected.checked.findings
        own = [found for found in model.inspected.checked.findings if found not in known]
        if errors := errors_in(self.run.note(own, name)):
            raise Rejected(describe(errors))
        return model

    def make(self, candidate: CandidateReport) -> BuiltCandidate:
        run, name, plan = self.run, candidate.name, candidate.plan
        if candidate.status != "ready" or not plan:
            return BuiltCandidate(candidate)
        if name == UNQUANTIZED:
            return BuiltCandidate(candidate, self.tuned)
        if source := self.inputs.prebuilt.get(name):
            files = Checkpoint(source.folder)
            layout = read_layout(files.config)
            artifact = Artifact(
                scheme=plan.scheme,
                format=layout.container if layout else "safetensors",
                group_size=plan.group_size,
            )
            model = self._checked(name, source.folder, source.origin(files.files).digest)
            return BuiltCandidate(candidate, model).updated(artifact=artifact)

        job = Job(
            scheme=name,
            format=run.recipe.format,
            group_size=plan.group_size,
            kv_scales=run.recipe.calibration.kv_scales,
        )
        text, size = job.text(self.corpus.calibration), self.tuned.files.weights_bytes
        resident = resident_bytes(self.tuned.files, job, sum(map(len, text)))

        def quantize(entry: Path) -> Artifact:
            arguments = (
                self.tuned.folder,
                job,
                self.corpus.calibration,
                entry / MODEL,
                run.compute,
            )
            run.prewarm(f"drift {name}", "pipeline.evaluate.logits")
            return run.run_in_subprocess(f"quantize {name}", quantize_into, *arguments)

        need = ResourceRequest(
            gpu=resident, host=size, disk=2 * artifact_bytes(run, candidate, size)
        )
        stored = run.step(
            f"quantize {name}", [self.tuned.digest, job, digest_of(text)], Artifact, quantize, need
        )
        run.note(stored.result.findings)
        return BuiltCandidate(
            candidate, self._checked(name, stored.folder / MODEL, stored.digest)
        ).updated(artifact=stored.result)

    def measure(self, made: BuiltCandidate) -> BuiltCandidate:
        run, quality, model = self.run, self.run.recipe.quality, made.model
        if model is None or model is self.tuned:
            return made
        name = f"drift {made.report.name}"

        def measure(_: Path) -> Drifts:
            return run.run_in_subprocess(
                name,
                measure_drift,
                self.tuned.folder,
                model.folder,
                self.corpus,
                quality.samples,
                quality.length,
                run.compute,
            )

        rows = [self.corpus.drift_rows(quality.samples, quality.length), self.corpus.general]
        stored = run.step(
            name,
            [self.tuned.digest, model.digest, rows],
            Drifts,
            measure,
            to_hold(self.tuned.files, 2),
        )
        return replace(made, drifts=stored.result)

    def _repaired(self, made: BuiltCandidate, verdict: Verdict) -> BuiltCandidate | None:
        run, name, model, artifact = self.run, made.report.name, made.model, made.report.artifact
        assert model and artifact
        layout, share = read_layout(model.files.config), needed_share(verdict, run.recipe.quality)
        ours = name not in self.inputs.prebuilt and layout and layout.bits == 4
        if not (run.recipe.quality.repair and ours and share > HOPELESS):
            return None

        def repair(entry: Path) -> Artifact:
            arguments = (
                self.tuned.folder,
                model.folder,
                artifact,
                share,
                self.corpus.calibration,
                entry / MODEL,
            )
            return run.run_in_subprocess(f"repair {name}", repair_into, *arguments, run.compute)

        key = [model.digest, share, digest_of(self.corpus.calibration)]
        need = replace(to_hold(self.tuned.files, 2), disk=2 * model.files.weights_bytes)
        stored = run.step(f"repair {name}", key, Artifact, repair, need)
        run.note(stored.result.findings)
        mended = self._checked(name, stored.folder / MODEL, stored.digest)
        plan = made.report.plan
        if plan and plan.weights_bytes:  # the plan knows no mixed precision
            added = (
                mended.files.weights_bytes - model.files.weights_bytes
            ) // run.recipe.target.count
            plan = plan.model_copy(
                update={"weights_bytes": plan.weights_bytes + added, "kv_tokens": None}
            )
        return self.measure(
            BuiltCandidate(made.report, mended).updated(artifact=stored.result, plan=plan)
        )

    def gate(self, made: BuiltCandidate, verification: Verification | None) -> BuiltCandidate:
        def judged(one: BuiltCandidate) -> Verdict:
            assert one.drifts
            effect = verification.effect_kl if verification else None
            return judge(one.drifts, self.run.recipe.quality, effect, self.corpus.from_user)

        if not made.drifts:
            return made
        if not (verdict := judged(made)).passed and (mended := self._repaired(made, verdict)):
            made, verdict = mended, judged(mended)
        self.run.note(verdict.findings, made.report.name)
        made = made.updated(drift=verdict)
        if verdict.passed:
            return made
        return BuiltCandidate(
            made.updated(status="rejected", cause="; ".join(verdict.reasons)).report
        )
