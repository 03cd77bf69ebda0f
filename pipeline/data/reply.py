"""An assistant's turn: the one that a row expects, or the one that a server gave."""

from typing import Any

from pipeline.record import Record


class ToolCall(Record):
    name: str
    arguments: Any  # decoded from JSON; the text itself where it is not valid JSON


class Reply(Record):
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
