"""Every common row shape, as a conversation or as plain text."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

CONVERSATIONS = ("messages", "conversations", "conversation")
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "chosen"),
    ("question", "answer"),
    ("query", "response"),
    ("input", "output"),
)
TEXTS = ("text", "content")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


@dataclass(frozen=True)
class Example:
    messages: tuple[Message, ...] = ()
    text: str = ""

    @property
    def prompt(self) -> str:
        """What two rows must not share across a split."""
        asked = (message["content"] for message in self.messages if message["role"] == "user")
        return next(asked, self.text)

    @property
    def characters(self) -> int:
        parts = (part for message in self.messages for part in message.values())
        return len(self.text) + sum(len(str(part)) for part in parts)


def _keyed(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def is_header(names: Iterable[Any]) -> bool:
    keys = {str(name).strip().lower() for name in names}
    return bool(keys & {*CONVERSATIONS, *TEXTS}) or any(keys >= set(pair) for pair in PAIRS)


def _content(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(part.get("text") or "" for part in value).strip()
    if isinstance(value, list | dict):
        raise ValueError(f"expected text, and found {json.dumps(value, default=str)[:60]}.")
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError(f"a turn must have a role and content, and this one is {turn!r:.60}.")
    turn = _keyed(turn)
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    if role not in ROLES:
        raise ValueError(f"unknown role {role!r}. Use system, user, assistant or tool.")
    extras = {key: turn[key] for key in ("tool_calls", "tool_call_id") if turn.get(key)}
    content = _content(turn.get("content", turn.get("value")))
    return {"role": ROLES[role], "content": content, **extras}


def _turns(value: Any, role: str) -> list[Message]:
    if isinstance(value, list):
        return [_message(turn) for turn in value]
    return [{"role": role, "content": text}] if (text := _content(value)) else []


def _conversation(value: Any) -> list[Message]:
    if isinstance(value, str):  # JSON inside a table's cell
        value = json.loads(value)
    if not isinstance(value, list):
        raise ValueError("a conversation must be a list of turns.")
    return _turns(value, "")


def example_from(row: Any) -> Example | None:
    """None for an empty row. Raises ValueError, for the caller to add the place."""
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        row = {"text": row}
    row = _keyed(row)
    if not any(str(value).strip() for value in row.values() if value):
        return None
    system = _turns(row.get("system") or row.get("system_prompt"), "system")
    if key := next((key for key in CONVERSATIONS if row.get(key)), None):
        turns = _conversation(row[key])
        return Example(tuple(turns if turns and turns[0]["role"] == "system" else system + turns))
    for ask, answer in PAIRS:
        if ask in row and answer in row:
            asked = row[ask]
            if ask == "instruction":
                detail = _content(row.get("input") or row.get("context"))
                asked = f"{_content(asked)}\n\n{detail}"
            if not (question := _turns(asked, "user")):
                raise ValueError(f"{ask} is empty.")
            earlier = [
                message
                for pair in (row["history"] if isinstance(row.get("history"), list) else [])
                for text, role in zip(pair, ("user", "assistant"), strict=True)
                for message in _turns(text, role)
            ]
            return Example((*system, *earlier, *question, *_turns(row[answer], "assistant")))
    if key := next((key for key in TEXTS if key in row), None):
        return Example(text=text) if (text := _content(row[key])) else None
    if is_header(row):
        return None
    raise ValueError(
        f"its keys are {', '.join(row)}. Expected messages, conversations, instruction and output, "
        "prompt and completion, question and answer, or text."
    )
