"""Examples as token ids: held-out rows for drift and benchmarks, packed windows to calibrate on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from pipeline.data.chat_request import render_request
from pipeline.data.chat_template import TemplateFailure
from pipeline.data.reply import Reply
from pipeline.data.rows import Example, row_id, text_of
from pipeline.errors import BadInput
from pipeline.record import Record

Tokens = list[int]

BENCH_PROMPTS = 256
PROMPT_END_CHARACTERS = 8


class Row(Record):
    tokens: Tokens
    prompt_length: int  # where the answer starts; for plain text, the middle
    is_chat: bool = False
    # The body for the chat endpoint, without the model: the messages before the answer, and any
    # tools, response_format and other fields. None for plain text, or with no chat template.
    request: dict[str, Any] | None = None
    answer: Reply | None = None  # None: the row is only a prompt
    text_id: str = ""  # the id of a row that has no request
    clipped: bool = False  # a document that was cut to the model's context; a chat never is

    @property
    def id(self) -> str:
        """A short hash of the request and its expected answer, whatever the tokenizer."""
        return self.text_id or row_id(self.request or self.tokens, self.answer)

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self.prompt_length]


class Corpus(Record):
    calibration: list[Tokens]  # windows of one length
    held_out: list[Row]  # whole rows; drift reads the first few, benchmarks all
    general: list[Tokens] = []  # held-out general text
    from_user: bool = True
    overlap: int = 0  # held-out rows from a file of their own whose prompt is in the data too


def _encodable(example: Example) -> Example:
    """JSON can hold half of an emoji, where a log cut the text short. Tokenizers refuse that."""
    parts = [example.messages, example.text, example.fields]
    written = json.dumps(parts, ensure_ascii=False, default=str).encode(errors="replace")
    messages, text, fields = json.loads(written)
    return Example(tuple(messages), text, fields)


def _encode(tokenizer: Any, text: str, special: bool = False) -> Tokens:
    return list(tokenizer.encode(text, add_special_tokens=special))


def _chat_text(example: Example, tokenizer: Any, turns: int, answered: bool) -> str:
    request = {**example.fields, "messages": example.messages[:turns]}
    try:
        return render_request(tokenizer, request, answered=answered)
    except TemplateFailure as error:
        raise BadInput(
            f"The chat template refuses the row that starts {example.prompt[:40]!r}: {error}"
        ) from None


def shared_length(*rows: Sequence[Any]) -> int:
    """The length of the start that all the rows have in common."""
    columns = enumerate(zip(*rows, strict=False))
    return next((at for at, column in columns if len(set(column)) > 1), min(map(len, rows)))


def _answer_tokens(tokenizer: Any, prompt: str, whole: str) -> Tokens:
    """What follows the prompt, even if the template rewrites earlier turns once it is answered."""
    if whole.startswith(prompt):
        return _encode(tokenizer, whole[len(prompt) :])
    end = prompt[-PROMPT_END_CHARACTERS:]
    if (at := whole.rfind(end, shared_length(prompt, whole))) >= 0:
        return _encode(tokenizer, whole[at + len(end) :])
    asked, tokens = _encode(tokenizer, prompt), _encode(tokenizer, whole)
    return tokens[shared_length(asked, tokens) :]


def whole_tokens(example: Example, tokenizer: Any) -> Tokens:
    """The whole document or conversation, whichever of its turns is the one to be answered."""
    example = _encodable(example)
    if example.messages and tokenizer.chat_template:
        answered = example.messages[-1]["role"] == "assistant"
        return _encode(tokenizer, _chat_text(example, tokenizer, len(example.messages), answered))
    parts = (
        part
        for turn in example.messages
        for part in (
            turn.get("reasoning"),
            text_of(turn),
            *(json.dumps(call["function"]) for call in turn.get("tool_calls", ())),
        )
    )
    tools = json.dumps(example.fields["tools"]) if "tools" in example.fields else ""
    text = example.text or "\n\n".join(filter(None, [tools, *parts]))
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return _encode(tokenizer, text, not has_start)


def render(example: Example, tokenizer: Any) -> Row:
    """The row's prompt as the chat endpoint tokenizes it, followed by its answer."""
    example = _encodable(example)
    if not example.messages or not tokenizer.chat_template:
        tokens = whole_tokens(example, tokenizer)
        text_id = row_id(example.text or example.request, example.answer)
        return Row(tokens=tokens, prompt_length=(len(tokens) + 1) // 2, text_id=text_id)
    request, answer = example.request, example.answer
    turns = len(request["messages"])
    prompt = _chat_text(example, tokenizer, turns, False)
    tokens = _encode(tokenizer, prompt)
    prompt_length = len(tokens)
    if answer:
        tokens += _answer_tokens(tokenizer, prompt, _chat_text(example, tokenizer, turns + 1, True))
    return Row(
        tokens=tokens, prompt_length=prompt_length, is_chat=True, request=request, answer=answer
    )


def clip(row: Row, context: int) -> Row:
    """A document within a model's context. A chat stays whole, as its request can't be cut."""
    if row.is_chat or len(row.tokens) <= context:
        return row
    kept = {"tokens": row.tokens[:context], "prompt_length": min(row.prompt_length, context // 2)}
    return row.model_copy(update=kept | {"clipped": True})


def rendered(examples: Iterable[Example], tokenizer: Any) -> Iterator[Row]:
    rows = (render(example, tokenizer) for example in examples)
    return (row for row in rows if len(row.tokens) > 1)


def windows(rows: Iterable[Tokens], count: int, length: int) -> list[Tokens]:
    """Rows end to end, cut into equal windows, which batch with no padding."""
    stream = [*islice(chain.from_iterable(row[: 4 * length] for row in rows), count * length)]
    return [stream[at : at + length] for at in range(0, len(stream) - length + 1, length)]
