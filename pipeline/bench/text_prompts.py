"""Requests for a server whose tokenizer is unknown, or that takes only chats."""

from typing import Any

from pipeline.bench.requests import Request
from pipeline.data.corpus import Row
from pipeline.data.rows import Example

BYTES_PER_TOKEN = 4
# Each of these is so common that a tokenizer is likely to have one token for it.
_TEXT = (
    "time year people way day man thing world life hand part child eye place work week case point "
    "number group problem fact water room mother area money story month book job word side kind "
    "head house friend power hour game line end law car city name team idea body back face level"
)
WORDS = _TEXT.split()


def user_message(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def as_text(request: Request) -> Request:
    """A chat with a word for each token, so that a shared prefix stays shared."""
    words = " ".join(WORDS[token % len(WORDS)] for token in request.prompt)
    return request.model_copy(update={"chat": user_message(f"Go on at length: {words}")})


def _text_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_text_bytes, value.values()))
    if isinstance(value, list):
        return sum(map(_text_bytes, value))
    return len(str(value or "").encode(errors="replace"))


def estimated_row(example: Example) -> Row:
    """A row with a real request, whose tokens are placeholders of about the right number.

    The first half of a document becomes a user's message.
    """
    if example.messages:
        request, answer = example.request, example.answer
    else:
        request, answer = user_message(example.text[: len(example.text) // 2 + 1]), None
    prompt = _text_bytes(request) // BYTES_PER_TOKEN + 1
    own = _text_bytes(answer.model_dump()) // BYTES_PER_TOKEN + 2 if answer else 0
    return Row(tokens=[0] * (prompt + own), prompt_length=prompt, is_chat=True, request=request)
