"""Comparing speed where the prompts or the answers have changed in length.

Shorter answers flatter the time for a request, and longer ones flatter throughput, as they spread
the prompt's cost over more tokens. The time for each token gains from neither.
"""

from dataclasses import dataclass
from typing import Self

from pipeline.bench.measure import Measurement
from pipeline.bench.requests import Lengths
from pipeline.bench.stats import Estimate
from pipeline.gate.judge import Check, against_baseline, withdrawn
from pipeline.manifest import Profile

PER_TOKEN, PER_REQUEST = "tpot.mean", "e2e.mean"
# Fresh training data never gives quite the same lengths. An answer's token costs far more time.
PROMPT_TOLERANCE, ANSWER_TOLERANCE = 0.1, 0.05
MUCH_SHORTER = 0.5
WAY_OUT = "Add --measure, which sends both the same requests."


def as_timed(measured: Measurement, profile: Profile) -> Measurement:
    """Without starts that give the time for an answer of the expected length, not its real one."""
    if profile.request_kind == "chat" and measured.objective == "latency":
        return measured.model_copy(update={"starts": []})
    return measured


def _scaled(measured: Measurement, factor: float) -> Measurement:
    score = {key: value and value * factor for key, value in measured.score}
    return measured.model_copy(
        update={
            "score": Estimate(**score),
            "starts": [one * factor for one in measured.starts],
            "rounds": [one * factor for one in measured.rounds],
        }
    )


@dataclass(frozen=True)
class LengthChange:
    """Mean lengths in tokens, each as the release's and then the baseline's."""

    prompts: tuple[float, float]
    answers: tuple[float, float]

    @classmethod
    def between(cls, *sides: tuple[Lengths, Measurement]) -> Self:
        """Chat answers end where they end, so their measured length counts where there is one."""
        prompts = [max(1, lengths.input_tokens) for lengths, _ in sides]
        answers = [one.figures.output_tokens or lengths.output_tokens for lengths, one in sides]
        change = cls((prompts[0], prompts[1]), (answers[0], answers[1]))
        if sides[0][1].objective == "latency" and not change.matters:
            # Its score is the time for an answer of the expected length, which must be alike too.
            return cls(change.prompts, (sides[0][0].output_tokens, sides[1][0].output_tokens))
        return change

    @classmethod
    def recorded(cls, ours: Profile, theirs: Profile) -> Self:
        return cls.between((ours.lengths, ours.measured), (theirs.lengths, theirs.measured))

    @property
    def prompt_ratio(self) -> float:
        return self.prompts[0] / self.prompts[1]

    @property
    def answer_ratio(self) -> float:
        return self.answers[0] / self.answers[1]

    @property
    def prompts_changed(self) -> bool:
        return abs(self.prompt_ratio - 1) > PROMPT_TOLERANCE

    @property
    def matters(self) -> bool:
        return self.prompts_changed or abs(self.answer_ratio - 1) > ANSWER_TOLERANCE

    def note(self, ours: Measurement, theirs: Measurement) -> str:
        pairs = {"tokens in an answer": self.answers}
        if self.prompts_changed:
            pairs["tokens in a prompt"] = self.prompts
        if (new := ours.figures.end_to_end) and (old := theirs.figures.end_to_end):
            pairs["ms for a request"] = (new.mean, old.mean)
        changes = (
            f"{a:,.0f} {name} against {b:,.0f} ({a / b - 1:+.0%})" for name, (a, b) in pairs.items()
        )
        return f"Lengths differ from the baseline's. The release has {', '.join(changes)}."

    def compare(
        self, metric: str, ours: Measurement, theirs: Measurement, tolerance: float
    ) -> Check:
        """Compares recorded figures, and withdraws a verdict that the lengths could explain."""
        check = against_baseline(metric, ours, theirs, tolerance, paired=False)
        if metric == "goodput":
            # A request's cost grows with its lengths, but at most in proportion to one of them.
            for ratio in (self.answer_ratio, self.prompt_ratio if self.prompts_changed else 1):
                per_token = against_baseline(metric, _scaled(ours, ratio), theirs, tolerance, False)
                if per_token.outcome != check.outcome:
                    return withdrawn(check, f"Counted in tokens, the verdict differs. {WAY_OUT}")
        elif self.prompts_changed and check.outcome == "fail" and self.prompt_ratio > 1:
            slowdown = (1 + tolerance) * self.prompt_ratio
            allowed = 1 - 1 / slowdown if metric == "throughput" else slowdown - 1
            if against_baseline(metric, ours, theirs, allowed, paired=False).outcome != "fail":
                return withdrawn(check, f"The longer prompts could explain it. {WAY_OUT}")
        elif self.prompts_changed and check.outcome == "pass":
            least = MUCH_SHORTER if metric.startswith("tpot") else 1
            if self.prompt_ratio < least:
                return withdrawn(check, f"The shorter prompts could explain it. {WAY_OUT}")
        return check
