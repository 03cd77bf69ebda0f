"""Passing or rejecting a candidate by its drift, after one repair if that could help."""

from pipeline.evaluate.drift_results import Verdict, judge
from pipeline.merge import Verification
from pipeline.steps.candidate import BuiltCandidate, CandidateInputs
from pipeline.steps.repair import repair_candidate
from pipeline.steps.run import Run


def gate_candidate(
    run: Run, source: CandidateInputs, built: BuiltCandidate, verification: Verification | None
) -> BuiltCandidate:
    def judged(one: BuiltCandidate) -> Verdict:
        assert one.drifts
        effect = verification.effect_kl if verification else None
        return judge(one.drifts, run.recipe.quality, effect, source.corpus.from_user)

    if not built.drifts:
        return built
    if not (verdict := judged(built)).passed and (
        repaired := repair_candidate(run, source, built, verdict)
    ):
        built, verdict = repaired, judged(repaired)
    run.note(verdict.findings, built.report.name)
    built = built.updated(drift=verdict)
    if verdict.passed:
        return built
    return BuiltCandidate(built.updated(status="rejected", cause="; ".join(verdict.reasons)).report)
