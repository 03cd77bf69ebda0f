"""A row of the user's data, as a chat request with its answer or as plain text."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.reply import Reply, ToolCall
from pipeline.runtime.files import digest_of

Message = dict[str, Any]


def text_of(message: Message) -> str:
    """A message's content as one text. Its parts are joined as the chat endpoint joins them."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["text"])


def decoded(value: Any) -> Any:
    """The value that a JSON text holds. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _reply(message: Message) -> Reply:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return Reply(
        content=text_of(message),
        reasoning=message.get("reasoning", ""),
        tool_calls=[
            ToolCall(name=one["name"], arguments=decoded(one["arguments"])) for one in functions
        ],
    )


def row_id(request: Any, answer: Reply | None) -> str:
    """A short hash of a request and its answer. Releases store it, so it must never change."""
    calls = [[call.name, call.arguments] for call in answer.tool_calls] if answer else []
    return digest_of([request, answer and [answer.content, answer.reasoning, calls]])[:12]


@dataclass(frozen=True)
class Example:
    """A whole conversation in the OpenAI chat format, or a document."""

    messages: tuple[Message, ...] = ()
    text: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # the request's tools, temperature...

    @property
    def prompt(self) -> str:
        """The first user turn, by which a message names the row."""
        asked = (text_of(message) for message in self.messages if message["role"] == "user")
        return next(asked, self.text)

    @property
    def characters(self) -> int:
        parts = [part for message in (*self.messages, self.fields) for part in message.values()]
        return len(self.text) + sum(len(str(part)) for part in parts)

    @property
    def digest(self) -> bytes:
        """A hash of the content, which puts rows in an order that their file has no part in."""
        content = json.dumps([self.messages, self.text, self.fields], sort_keys=True, default=str)
        return hashlib.sha256(content.encode()).digest()

    @property
    def answer_index(self) -> int:
        """The index of the turn to be answered, or the number of turns if it has no answer.

        That is the last turn, except in two of three conversations that call tools, where it is
        one of the calls. Otherwise the choice of tool would never be judged.
        """
        last = len(self.messages)
        if self.fields.get("continue_final_message"):
            return last
        if last > 1 and self.messages[-1]["role"] == "assistant":
            last -= 1
        # These fields were sent for the last turn, and would force an earlier one.
        if "response_format" in self.fields or self.fields.get("tool_choice", "auto") != "auto":
            return last
        calls = [at for at, turn in enumerate(self.messages) if at and turn.get("tool_calls")]
        if not calls or "tools" not in self.fields:
            return last
        choice, third = divmod(int.from_bytes(self.digest[-8:], "big"), 3)
        return calls[choice % len(calls)] if third else last

    @property
    def request(self) -> dict[str, Any]:
        """The body for the chat endpoint, without the model."""
        return {"messages": list(self.messages[: self.answer_index]), **self.fields}

    @property
    def answer(self) -> Reply | None:
        return next(map(_reply, self.messages[self.answer_index :]), None)
