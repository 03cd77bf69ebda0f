"""Examples as token ids: held-out rows for drift and benchmarks, packed windows to calibrate on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from pipeline.data.chat_template import TemplateFailure, render_chat
from pipeline.data.reply import Reply
from pipeline.data.rows import Example
from pipeline.errors import BadInput
from pipeline.record import Record
from pipeline.runtime.files import digest_of

Tokens = list[int]

BENCH_PROMPTS = 256


class Row(Record):
    tokens: Tokens
    prompt_length: int  # where the last answer starts; for plain text, the middle
    is_chat: bool = False
    # The body for the chat endpoint, without the model: the messages before the answer, and any
    # tools, response_format and other fields. None for plain text, or with no chat template.
    request: dict[str, Any] | None = None
    answer: Reply | None = None  # None: the row is only a prompt

    @property
    def id(self) -> str:
        """A short hash of the request and its expected answer, whatever the tokenizer."""
        return digest_of([self.request or self.tokens, self.answer])[:12]

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self.prompt_length]


class Corpus(Record):
    calibration: list[Tokens]  # windows of one length
    held_out: list[Row]  # whole rows; drift reads the first few, benchmarks all
    general: list[Tokens] = []  # held-out general text
    from_user: bool = True

    def drift_rows(self, samples: int, length: int) -> list[Tokens]:
        return [row.tokens[:length] for row in self.held_out[:samples]]


def split(
    examples: Iterable[Example], held_out: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """Split by content, so that neither the rows' order nor a repeated prompt leaks across."""
    groups: dict[bytes, dict[str, Example]] = {}
    for example in examples:
        prompt = " ".join(example.prompt.casefold().split())
        digest = hashlib.sha256(f"{seed}:{prompt}".encode(errors="replace")).digest()
        groups.setdefault(digest, {})[repr(example)] = example
    if len(groups) < 2:
        raise BadInput(
            "The data has one distinct prompt, and two are needed to hold any out. "
            "In a text file, put an empty line between documents."
        )
    ordered = [[row for _, row in sorted(groups[key].items())] for key in sorted(groups)]
    count = min(held_out, max(1, len(ordered) // 3))
    return [*chain.from_iterable(ordered[count:])], [rows[0] for rows in ordered[:count]]


def _encode(tokenizer: Any, text: str, special: bool) -> Tokens:
    """JSON can hold half of an emoji, where a log cut the text short. Tokenizers refuse that."""
    whole = text.encode(errors="replace").decode()
    return list(tokenizer.encode(whole, add_special_tokens=special))


def render(example: Example, tokenizer: Any) -> Row:
    """Tokenize as vLLM's chat endpoint does: the template writes the special tokens itself."""
    messages = list(example.messages)
    if not messages or not tokenizer.chat_template:
        text = example.text or "\n\n".join(message["content"] for message in messages)
        rendered = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        tokens = _encode(tokenizer, text, not rendered)
        return Row(tokens=tokens, prompt_length=(len(tokens) + 1) // 2)

    def encode(turns: Sequence[Any], prompt: bool) -> Tokens:
        try:
            text = render_chat(tokenizer, turns, add_generation_prompt=prompt)
        except TemplateFailure as error:
            raise BadInput(
                f"The chat template refuses the row that starts {example.prompt[:40]!r}: {error}"
            ) from None
        return _encode(tokenizer, text, False)

    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at]
    if not answers:
        prompt = encode(messages, True)
        return Row(tokens=prompt, prompt_length=len(prompt), is_chat=True)
    tokens = encode(messages[: answers[-1] + 1], False)
    asked = min(len(encode(messages[: answers[-1]], True)), len(tokens))
    return Row(tokens=tokens, prompt_length=asked, is_chat=True)


def rendered(examples: Iterable[Example], tokenizer: Any) -> Iterator[Row]:
    rows = (render(example, tokenizer) for example in examples)
    return (row for row in rows if len(row.tokens) > 1)


def windows(rows: Iterable[Tokens], count: int, length: int) -> list[Tokens]:
    """Rows end to end, cut into equal windows, which batch with no padding."""
    stream = [*islice(chain.from_iterable(row[: 4 * length] for row in rows), count * length)]
    return [stream[at : at + length] for at in range(0, len(stream) - length + 1, length)]
