"""The text that a draft is trained on, and what training reports."""

from typing import Literal

from pipeline.data.corpus import Tokens
from pipeline.record import Record

METHOD = "eagle3"


class AnsweredPrompt(Record):
    prompt: Tokens
    answer: Tokens


class DraftText(Record):
    """The served model's answers. No prompt of `held_out` is in `training`."""

    training: list[AnsweredPrompt]
    held_out: list[AnsweredPrompt]
    made_prompts: int = 0  # written by the model, from the user's
    seconds: float = 0.0


class Acceptance(Record):
    length: float  # tokens for each step of the served model, its own token included
    by_position: list[float]  # the share of steps in which that many drafted tokens are accepted


class TrainedDraft(Record):
    method: str = METHOD
    source: Literal["trained", "continued"]
    acceptance_length: float
    """On held-out prompts, when as many tokens are drafted as `acceptance_by_position` has."""
    acceptance_by_position: list[float]
    initial_acceptance_length: float
    steps: int
    training_tokens: int
    """Answer tokens that the optimizer saw, repeats included."""
    answers: int
    seconds: float
    """For the answers and the training together."""
    peak_gpu_bytes: int | None = None
