"""Which tokens of a held-out row drift reads, and which of those it scores."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.rope import context_length
from pipeline.data.corpus import Row, Tokens
from pipeline.record import Record

# A row is read in one forward pass, whose memory and time grow with its length.
MOST_READ_TOKENS = 16_384


class ScoredRow(Record):
    """A model reads all of `tokens`, and its predictions of those from `first` on are scored."""

    tokens: Tokens
    first: int = 1
    answer_length: int = 0  # how many of the last tokens are the answer


def readable_tokens(model: Path) -> int:
    """The most tokens of one row that this model is given."""
    return min(context_length(Checkpoint(model).config), MOST_READ_TOKENS)


def without_middle(tokens: Tokens, most: int) -> Tokens:
    """At most `most` tokens. The instructions are at the start, and the question is at the end."""
    if len(tokens) <= most:
        return tokens
    head = (most + 3) // 4
    return tokens[:head] + tokens[len(tokens) - (most - head) :]


def scored_row(row: Row, length: int, context: int) -> ScoredRow:
    """Score up to `length` tokens: the answer first, and then the end of the prompt.

    The prompt is read whole if the row fits in `context`. Plain text counts as a prompt. It is also
    what a chat becomes for a model with no chat template, and the answer is then at its end.
    """
    prompt = row.prompt if row.is_chat else row.tokens
    room = max(context - len(prompt), context // 2)
    answer = row.tokens[len(prompt) :][: min(length, room)]
    tokens = without_middle(prompt, context - len(answer)) + answer
    first = max(1, len(tokens) - length)
    return ScoredRow(tokens=tokens, first=first, answer_length=min(len(answer), len(tokens) - 1))


def scored_rows(model: Path, rows: Sequence[Row], length: int) -> list[ScoredRow]:
    context = readable_tokens(model)
    return [scored_row(row, length, context) for row in rows]
