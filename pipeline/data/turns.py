"""Turns and tools as the common chat formats write them, converted to the OpenAI format.

Functions here raise ValueError, and the reader adds the file and the line.
"""

import ast
import json
import warnings
from typing import Any

from pipeline.data.rows import Message, decoded

CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(CALL_ROLES, "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "message")
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
TURN_KEYS = {*ROLE_KEYS, *CONTENT_KEYS, *REASONING_KEYS}
TURN_KEYS |= {"tool_calls", "function_call", "tool_call_id", "name", "refusal"}
MEDIA = {
    *("image", "images", "image_url", "image_path", "input_image", "video", "videos", "video_url"),
    *("audio", "audios", "audio_url", "audio_path", "input_audio", "input_file"),
    *("inline_data", "inlinedata", "file_data", "filedata"),
}
NO_MEDIA = "tuneship measures text only, and the answer may depend on an image, a sound or a file"


def lowercase_keys(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def as_text(value: Any) -> str:
    """Text stays as it is, with its spaces. A structured value is written as JSON."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def structured(value: Any) -> Any:
    """The list or object in a table's cell, whether it is JSON or was printed by pandas."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if not isinstance(parsed := decoded(value), str):
        return parsed
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def is_turn(value: Any) -> bool:
    """Whether this is a turn, and not, say, an extracted record that has a `role` field."""
    turn = lowercase_keys(value) if isinstance(value, dict) else {}
    return _role(turn) in ROLES and bool(turn.keys() & {*CONTENT_KEYS, "tool_calls"})


def _first(row: dict[str, Any], *keys: str) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None)


def _role(turn: dict[str, Any]) -> str:
    return str(_first(turn, *ROLE_KEYS)).strip().lower()


def _listed(value: Any) -> list[Any]:
    value = structured(value)
    return value if isinstance(value, list) else [value] if is_filled(value) else []


def _function(value: Any, kind: str) -> dict[str, Any]:
    function = (value.get("function") or value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a {kind} must be a function with a name, and this is {value!r:.60}.")
    return function


def _call(value: Any) -> dict[str, Any]:
    function = _function(value := structured(value), "tool call")
    arguments = _first(function, "arguments", "input", "args", "parameters") or {}
    return {
        "id": as_text(value.get("id")),
        "type": "function",
        "function": {"name": function["name"], "arguments": as_text(arguments)},
    }


def tools_from(value: Any) -> list[dict[str, Any]]:
    tools = []
    for one in map(structured, _listed(value)):
        if isinstance(one, dict) and (
            declared := _first(one, "functionDeclarations", "function_declarations")
        ):
            tools += tools_from(declared)
            continue
        given = _function(one, "tool")
        function = {
            "name": given["name"],
            "description": given.get("description"),
            "parameters": structured(_first(given, "parameters", "input_schema")),
            "strict": given.get("strict"),
        }
        if not isinstance(function["parameters"], dict | None):
            raise ValueError(f"the parameters of the tool {given['name']} must be a JSON object.")
        kept = {key: part for key, part in function.items() if part is not None}
        tools.append({"type": "function", "function": kept})
    return tools


def _block_kind(block: Any) -> str | None:
    """What a part of a turn's content is. None for anything else, such as an extracted record."""
    if not isinstance(block, dict):
        return None
    keys = {key.lower() for key, value in block.items() if value is not None}
    kind = str(block.get("type"))
    if (
        kind in MEDIA
        or keys & MEDIA
        or (kind in ("file", "document") and keys & {"file", "source"})
    ):
        raise ValueError(f"a turn has a part that is not text: {NO_MEDIA}. Remove such rows.")
    if kind in ("text", "input_text", "output_text", "refusal") or keys == {"text"}:
        return "text"
    if kind in ("thinking", "reasoning") or keys == {"text", "thought"}:
        return "reasoning"
    if kind == "tool_use" or keys & {"functioncall", "function_call"}:
        return "call"
    if kind == "tool_result" or keys & {"functionresponse", "function_response"}:
        return "result"
    return None


def _blocks(content: Any) -> dict[str, list[Any]]:
    """A turn's content, sorted into text, reasoning, tool calls and tool results."""
    found: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "result": []}
    kinds = [_block_kind(block) for block in content] if isinstance(content, list) else []
    if not any(kinds):
        return found | {"text": [] if content is None else [as_text(content)]}
    for kind, block in zip(kinds, content, strict=True):
        if isinstance(block, str):
            found["text"].append(block)
        elif kind is None:
            raise ValueError(f"a turn has a part of an unknown type: {block!r:.60}.")
        elif kind == "call":
            found[kind].append(_first(block, "functionCall", "function_call") or block)
        elif kind == "result":
            found[kind].append(_first(block, "functionResponse", "function_response") or block)
        else:
            text = _first(block, "text", "thinking", "reasoning", "refusal", "content", "value")
            found[kind].append(as_text(text))
    return found


def _content(texts: list[str]) -> Any:
    """Several parts stay apart, because the chat template decides how they are joined."""
    return [{"type": "text", "text": text} for text in texts] if texts[1:] else "".join(texts)


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Servers differ in which of the two names they read."""
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def _messages(given: Any, left_out: set[str]) -> list[Message]:
    if not isinstance(given, dict):
        raise ValueError(f"a turn must have a role and content, and this one is {given!r:.60}.")
    turn = {key: value for key, value in lowercase_keys(given).items() if value is not None}
    if (role := _role(turn)) not in ROLES:
        raise ValueError(f"unknown role {role!r}. Use system, user, assistant or tool.")
    others = {key for key in turn.keys() - TURN_KEYS if is_filled(turn[key])}
    if others & MEDIA:
        raise ValueError(f"a turn has {min(others & MEDIA)}: {NO_MEDIA}. Remove such rows.")
    if others and not lowercase_keys(given).keys() & {*CONTENT_KEYS, "tool_calls", "function_call"}:
        raise ValueError(f"a turn has no content, only {', '.join(sorted(others))}. Rename it.")
    left_out |= {f"a turn's {key}" for key in others}

    content = _first(turn, *CONTENT_KEYS, "refusal")
    calls = _listed(turn.get("tool_calls")) + _listed(turn.get("function_call"))
    if role in CALL_ROLES and not isinstance(structured(content), str):
        calls, content = calls + _listed(content), None
    if "parts" in turn and isinstance(content, list):
        content = [{"text": part} if isinstance(part, str) else part for part in content]
    blocks = _blocks(content)
    results = [
        {
            "role": "tool",
            "content": _content(_blocks(_first(result, "content", "response"))["text"]),
            "tool_call_id": as_text(_first(result, "tool_use_id", "id")),
        }
        for result in blocks["result"]
    ]
    message: Message = {"role": ROLES[role], "content": _content(blocks["text"])}
    if calls := calls + blocks["call"]:
        message |= {"content": message["content"] or None, "tool_calls": [*map(_call, calls)]}
    if reasoning := as_text(_first(turn, *REASONING_KEYS)) or "\n".join(blocks["reasoning"]):
        message = with_reasoning(message, reasoning)
    if (calls or reasoning) and message["role"] != "assistant":
        raise ValueError(f"a {role} turn has tool calls or reasoning, as only the assistant's can.")
    if message["role"] == "tool":
        message["tool_call_id"] = as_text(turn.get("tool_call_id"))
    if is_filled(turn.get("name")):
        message["name"] = as_text(turn["name"])
    return results if results and not blocks["text"] else [*results, message]


def messages_from(turns: list[Any], left_out: set[str]) -> list[Message]:
    """The turns as chat messages. The names of keys that no server reads go into `left_out`."""
    messages: list[Message] = []
    for turn in turns:
        for message in _messages(turn, left_out):
            # Formats with a role for calls write one turn as several.
            continues = _role(lowercase_keys(turn)) in CALL_ROLES and "tool_calls" in message
            if continues and messages and messages[-1]["role"] == "assistant":
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                messages.append(message)
    _fill_call_ids(messages)
    return messages


def _fill_call_ids(messages: list[Message]) -> None:
    """Servers require ids, and Mistral's templates require nine letters or digits."""
    count, waiting = 0, list[str]()
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                count += 1
                call["id"] = call["id"] or f"call{count:05d}"
            waiting = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool":
            message["tool_call_id"] = message["tool_call_id"] or next(iter(waiting), "call00000")
            waiting = [one for one in waiting if one != message["tool_call_id"]]
