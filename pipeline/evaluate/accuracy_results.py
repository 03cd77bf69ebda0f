"""Results of scoring a server on the user's task. They hold none of the user's text."""

from typing import Literal

from pipeline.record import Record


class AccuracyComparison(Record):
    """A candidate compared, row by row, with the unquantized fine-tune."""

    reference_score: float
    drop: float
    """The reference's score minus the candidate's."""
    interval: tuple[float, float]
    """Of the drop. Each end is a one-sided 95% bound, so together they are a 90% interval."""
    lost: int
    """Rows on which the candidate scores lower than the reference."""
    gained: int
    max_drop: float
    outcome: Literal["passed", "rejected", "undecided"]
    rows_needed: int | None = None
    """When undecided, about how many rows would decide it."""


class Accuracy(Record):
    """A server's mean score on held-out rows, from 0 to 1."""

    scorer: str
    score: float
    interval: tuple[float, float]
    samples: int
    rows_digest: str
    """Identifies the rows. Scores with different digests are not comparable."""
    row_scores: dict[str, float] = {}
    """By a short hash of the row, so that a later release can be compared row by row."""
    cut_off: int = 0
    """Answers that reached the token limit."""
    max_tokens: int | None = None
    comparison: AccuracyComparison | None = None


class ChatCheck(Record):
    """One feature of the chat endpoint, such as tool calls, tried on a real server."""

    name: str
    outcome: Literal["passed", "failed", "missing"]
    detail: str = ""
