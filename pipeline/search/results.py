"""What a race records. The aliases are the names that report.json was released with."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from pydantic import AliasChoices, ConfigDict, Field

from pipeline.bench.measure import Measurement
from pipeline.checkpoint.layout import UNQUANTIZED
from pipeline.engines.launch import Flag
from pipeline.engines.protocol import Startup
from pipeline.evaluate.accuracy_results import Accuracy, ChatCheck
from pipeline.evaluate.served_drift import ServedDrift
from pipeline.evaluate.task import ChangedAnswer
from pipeline.evaluate.variants import ServedAdapter
from pipeline.findings import Finding
from pipeline.record import Record

Phase = Literal["search", "confirmation", "final check"]
REJECTED_FOR_ACCURACY = "rejected for accuracy"


def racing_name(artifact: str, engine: str, is_first_engine: bool) -> str:
    """A candidate's name: the artifact's on the first engine, and `fp8@sglang` on another."""
    return artifact if is_first_engine else f"{artifact}@{engine}"


def artifact_of(candidate: str) -> str:
    return candidate.partition("@")[0]


class _Aliased(Record):
    model_config = ConfigDict(serialize_by_alias=True)


class Trial(_Aliased):
    """A candidate with the flags that are tried on it."""

    candidate: str = Field(
        validation_alias=AliasChoices("candidate", "entry"), serialization_alias="entry"
    )
    tuned: list[Flag] = []

    @property
    def entry(self) -> str:
        return self.candidate

    @property
    def artifact(self) -> str:
        return artifact_of(self.candidate)

    @property
    def label(self) -> str:
        def shown(flag: Flag) -> str:
            value = flag.value
            if isinstance(value, dict):  # its first word and its first number, as in `eagle3:3`
                words = [one for one in value.values() if isinstance(one, str)]
                numbers = [one for one in value.values() if isinstance(one, int)]
                value = ":".join(map(str, [*words[:1], *numbers[:1]]))
            return f"{flag.name}={value if isinstance(value, str) else json.dumps(value)}"

        return " ".join([self.candidate, *map(shown, self.tuned)])

    @property
    def changes(self) -> list[list[Flag]]:
        """The tuned flags, with those that only work together in one list."""
        return [list(flags) for _, flags in groupby(self.tuned, lambda flag: flag.reason)]

    def with_flags(self, flags: list[Flag]) -> "Trial":
        """These replace any of the same names. They are sorted, so one set is always one trial."""
        by_name = {flag.name: flag for flag in (*self.tuned, *flags)}
        tuned = sorted(by_name.values(), key=lambda flag: flag.reason)
        return self.model_copy(update={"tuned": tuned})

    def without(self, flags: list[Flag]) -> "Trial":
        return self.model_copy(update={"tuned": [one for one in self.tuned if one not in flags]})


class VariantResult(Record):
    """A launch's quality under one variant's name. Its fields mean what a trial's do."""

    served: ServedAdapter
    accuracy: Accuracy | None = None
    compared_with: str | None = None
    length_ratio: float = 1.0


class TrialResult(Record):
    trial: Trial
    startup: Startup | None = None
    engine_version: str | None = None  # as the running server gave it
    served: ServedDrift | None = None
    chat_checks: list[ChatCheck] = []
    engine_checks: list[ChatCheck] = []  # of fairness, and those that the engine can't give
    accuracy: Accuracy | None = None
    compared_with: str | None = None  # the trial that the next two and the accuracy's drop refer to
    length_ratio: float = 1.0  # of the answers, as far as a difference is shown
    changed_answers: list[ChangedAnswer] = []  # these quote the user's text
    variants: dict[str, VariantResult] = {}
    scoring_seconds: float | None = None
    findings: list[Finding] = []
    objections: list[str] = []  # from the quality gates inside the engine
    measured: Measurement | None = None
    failure: str | None = None  # the server didn't start, or stopped answering
    measured_at: str = ""

    @property
    def qualifies(self) -> bool:
        return bool(self.measured and self.measured.meets_slo and not self.objections)

    @property
    def missing_checks(self) -> list[str]:
        return [one.name for one in self.engine_checks if one.outcome == "missing"]

    def with_checks(self, checks: Sequence[ChatCheck]) -> "TrialResult":
        """These replace any engine checks of the same names. A failed one is an objection."""
        by_name = {one.name: one for one in (*self.engine_checks, *checks)}
        failed = [f"{one.name} failed: {one.detail}" for one in checks if one.outcome == "failed"]
        facts = {"engine_checks": [*by_name.values()], "objections": [*self.objections, *failed]}
        return self.model_copy(update=facts)

    @property
    def variant_accuracy(self) -> dict[str, Accuracy]:
        return {name: one.accuracy for name, one in self.variants.items() if one.accuracy}

    @property
    def scores(self) -> list[Accuracy]:
        """Its own and its variants'. A rejected one is first, and then the one that lost most."""

        def harm(score: Accuracy) -> tuple[bool, float]:
            paired = score.comparison
            return (paired.outcome == "rejected", paired.drop) if paired else (False, -1)

        found = filter(None, [self.accuracy, *self.variant_accuracy.values()])
        return sorted(found, key=harm, reverse=True)

    @property
    def is_rejected_for_accuracy(self) -> bool:
        return any(one.comparison and one.comparison.outcome == "rejected" for one in self.scores)

    @property
    def merit(self) -> float:
        """Its speed per token or per request, whichever is worse against the reference.

        So a candidate gains nothing from answers that stop early, or that ramble.
        """
        if not self.measured:
            return 0
        per_request = self.measured.objective == "goodput"
        other = self.length_ratio if per_request else 1 / self.length_ratio
        return self.measured.merit * min(1, other)

    @property
    def problem(self) -> str | None:
        if self.failure or self.objections:
            return self.failure or "; ".join(self.objections)
        return None if self.qualifies else "misses the SLO"


class SearchRound(_Aliased):
    """One start of several trials' servers, measured in turns."""

    name: str
    phase: Phase = "search"
    results: list[TrialResult] = Field(
        validation_alias=AliasChoices("results", "outcomes"), serialization_alias="outcomes"
    )
    seconds: float
    shared: bool = False  # the servers had KV caches of a fixed size, so as to share the GPU
    cached: bool = False
    findings: list[Finding] = []

    @property
    def outcomes(self) -> list[TrialResult]:
        return self.results

    def result_of(self, trial: Trial) -> TrialResult | None:
        return next((one for one in self.results if one.trial == trial), None)


class LoadGain(Record):
    """Output tokens a second at one load: the winner's, and the same launch's with no draft."""

    streams: int
    with_draft: float
    without_draft: float

    @property
    def gain(self) -> float:
        return self.with_draft / self.without_draft


class Payoff(Record):
    """What speculative decoding does for the winner."""

    method: str
    drafted_tokens: int
    acceptance_length: float | None = None  # these two at the workload's load
    acceptance_by_position: list[float] = []
    loads: list[LoadGain] = []


class MergedComparison(Record):
    """The winner with its variants, and as one merged model, on answers of the same lengths."""

    variants: int
    unmerged: Measurement | None = None
    merged: Measurement | None = None
    failure: str | None = None
    findings: list[Finding] = []

    @property
    def speedup(self) -> float | None:
        """Of the merged model. None if either has no figure, as when no rate met the SLO."""
        if self.unmerged and self.merged and self.unmerged.merit and self.merged.merit:
            return self.merged.merit / self.unmerged.merit
        return None


class Race(_Aliased):
    rounds: list[SearchRound] = Field(
        validation_alias=AliasChoices("rounds", "heats"), serialization_alias="heats"
    )
    finalists: list[TrialResult] = []  # each over all of its confirmation starts
    winner: TrialResult | None = None  # one of those
    flags: list[Flag] = []  # these and env as they are published, with secrets withheld
    env: dict[str, str] = {}
    baseline: Measurement | None = None  # from the same starts as the winner
    baseline_name: str = UNQUANTIZED  # the unquantized model on the first engine
    speculation: Payoff | None = None  # None: the winner doesn't speculate
    merged: MergedComparison | None = None  # None: the winner serves no variants
    why: str = ""  # empty until the race has ended
    findings: list[Finding] = []

    @property
    def results(self) -> list[TrialResult]:
        return [result for one in self.rounds for result in one.results]

    @property
    def heats(self) -> list[SearchRound]:
        return self.rounds

    @property
    def outcomes(self) -> list[TrialResult]:
        return self.results
