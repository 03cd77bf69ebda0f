"""The result of measuring one server for an objective."""

from pipeline.bench.stats import Estimate, Figures
from pipeline.record import Record

UNITS = {"throughput": "tokens/s", "latency": "ms a request", "goodput": "requests/s"}


class Measurement(Record):
    objective: str
    score: Estimate  # in the objective's unit
    meets_slo: bool
    complete: bool = True  # False: dropped early, so the score is rough
    rounds: list[float] = []  # the score in each round
    figures: Figures  # at the score's load; for goodput, the highest rates that held
    curve: list[Figures] = []  # every load that was tried
    first_request_ms: float | None = None
    starts: list[float] = []  # the score of each fresh start, where several were combined

    @property
    def merit(self) -> float:
        """Higher is better, whatever the objective."""
        return self.merit_of(self.score.value)

    def merit_of(self, score: float) -> float:
        return 1 / score if self.objective == "latency" else score

    @property
    def amount(self) -> str:
        # In format 1, a goodput search that was dropped has no rounds, and only an upper bound.
        if self.objective == "goodput" and not (self.complete or self.rounds) and self.score.high:
            return f"under {self.score.high:,.1f}"
        digits = 0 if self.score.value >= 100 else 1 if self.score.value >= 10 else 2
        return f"{self.score.value:,.{digits}f}"

    def __str__(self) -> str:
        return f"{self.amount} {UNITS[self.objective]}"
