"""Speculative decoding: what guesses the next tokens, and how many of its guesses are kept."""

from collections.abc import Sequence
from dataclasses import dataclass

MOST_TOKENS = 8
# The share of steps that keep the first guess. Each later one is kept that share as often again.
# It is what a draft that trained for 150 s on GSM8K answers reached.
TYPICAL_ACCEPTANCE = 0.77


@dataclass(frozen=True)
class Drafter:
    """A draft model, or a head inside the model. The defaults are those of a draft to train."""

    method: str = "eagle3"
    acceptance: Sequence[float] = ()  # by position, the share of all steps that keep that guess
    most_tokens: int = MOST_TOKENS
    is_artifact: bool = True  # False: it lies in the model's own folder
    weights_bytes: int = 0
    layers: int = 1  # each with a KV cache like a layer of the model


@dataclass(frozen=True)
class Drafting:
    """What a flag asks of a drafter."""

    method: str
    tokens: int  # drafted in each step
    uses_artifact: bool


def tokens_per_step(acceptance: Sequence[float], drafted: int) -> float:
    """The model's own token and the guesses that it keeps.

    Past the known positions, acceptance goes on falling as it did at the last of them.
    """
    shares = [1.0, *(acceptance or [TYPICAL_ACCEPTANCE])]
    decay = min(1.0, shares[-1] / shares[-2]) if shares[-2] else 0.0
    while len(shares) <= drafted:
        shares.append(shares[-1] * decay)
    return sum(shares[: drafted + 1])
