"""Checks that the chat endpoint returns tool calls, reasoning and JSON as clients expect them.

A fault fails a check only if the user's rows use the feature. Otherwise the check is "missing",
with the cause. Details go into the manifest, so they quote neither a row nor the server.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jsonschema  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from pipeline.data.corpus import Row
from pipeline.engines.chat_format import ChatFormat
from pipeline.engines.client import Endpoint, RequestRefused
from pipeline.errors import EnvironmentFailure
from pipeline.evaluate.accuracy_results import ChatCheck
from pipeline.record import Record

TOOL_CALL, REASONING, JSON_SCHEMA = "tool-call", "reasoning", "json-schema"
ROWS_TRIED = 3
FEWEST_TOKENS, OWN_TOKENS, MOST_TOKENS = 16, 256, 2048
CALL_MARKUP = re.compile(
    r"<[|/]?(seed:)?tool_call|<function=|\[TOOL_CALLS]|tool▁call|<\|python_(tag|start)\|>"
    r'|<start_function_call>|functools\[|^\s*\[?\{"name": "[^"]+", "(arguments|parameters)":'
)
THINK_MARKUP = re.compile(r"</?(seed:)?think>|\[/?THINK]|<\|channel\|?>|^Here is my thought proc")
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}

Request = dict[str, Any]
# "lost" is an answer that the client never gets, which is a fault whatever features the rows use.
Observation = tuple[Literal["passed", "fault", "lost", "missing"], str]


class ChatChecks(Record):
    checks: list[ChatCheck]


@dataclass(frozen=True)
class Answer:
    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    ended: bool  # it did not reach the token limit


def _judge_tool_call(request: Request, answer: Answer) -> Observation:
    if not answer.ended:
        return "missing", "The answer reached the token limit."
    if CALL_MARKUP.search(answer.content):
        return "fault", "A tool call was left as text in `content`."
    if not answer.tool_calls:
        return "missing", "The model chose not to call a tool."
    try:
        for call in answer.tool_calls:
            json.loads(call["function"]["arguments"])
    except (ValueError, KeyError, TypeError):
        return "fault", "The arguments of a tool call are not JSON."
    return "passed", "The call came back in `tool_calls`."


def _judge_reasoning(request: Request, answer: Answer) -> Observation:
    if THINK_MARKUP.search(answer.content):
        return "fault", "Reasoning was left as text in `content`."
    if not answer.reasoning.strip():
        return "missing", "The model answered without reasoning."
    if answer.content.strip() or answer.tool_calls:
        return "passed", "The reasoning came back apart from the answer."
    if answer.ended:
        return "lost", "The whole answer came back as reasoning, and `content` was empty."
    return "missing", "The reasoning reached the token limit."


def _judge_json(request: Request, answer: Answer) -> Observation:
    if not answer.ended:
        return "missing", "The answer reached the token limit."
    if answer.tool_calls:
        return "missing", "The model called a tool instead."
    schema = (request["response_format"].get("json_schema") or {}).get("schema", {})
    try:
        # With an empty registry, a $ref to an address is never fetched.
        jsonschema.validate(json.loads(answer.content), schema, registry=Registry())
    except (ValueError, jsonschema.ValidationError):
        return "fault", "The answer ended, and is not JSON of the requested form."
    except (jsonschema.SchemaError, Unresolvable):
        return "missing", "The schema is invalid or refers to another document."
    return "passed", "The answer is JSON of the requested form."


Judge = Callable[[Request, Answer], Observation]
# JSON comes last, because a broken grammar backend can take the server down.
JUDGES = {TOOL_CALL: _judge_tool_call, REASONING: _judge_reasoning, JSON_SCHEMA: _judge_json}


def _observe(endpoint: Endpoint, request: Request, limit: int, judge: Judge) -> Observation:
    room = endpoint.dialect.tokens_left(endpoint, request)
    if room is not None and room < FEWEST_TOKENS:
        return "missing", "The request doesn't fit the server's context."
    body = {k: v for k, v in request.items() if k not in ("max_completion_tokens", "stream")}
    body |= {"max_tokens": min(limit, room or limit), **endpoint.dialect.greedy_fields()}
    try:
        choice = endpoint.chat_choice(**body)
        message = choice["message"]
        answer = Answer(
            content=message.get("content") or "",
            reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
            tool_calls=message.get("tool_calls") or [],
            ended=choice["finish_reason"] != "length",
        )
    except RequestRefused as error:
        return "fault", f"The server answered HTTP {error.status}."
    except EnvironmentFailure:
        return "fault", "The server did not answer."
    except (ValueError, LookupError, TypeError):
        return "fault", "The server's answer is not a chat completion."
    return judge(request, answer)


def _wants_json(request: Request) -> bool:
    return (request.get("response_format") or {}).get("type") in ("json_schema", "json_object")


def _shortest(rows: Sequence[Row]) -> list[tuple[Request, int]]:
    """The requests of the shortest rows, each with a token limit that leaves its answer room."""
    return [
        (row.request or {}, min(OWN_TOKENS + 2 * (len(row.tokens) - len(row.prompt)), MOST_TOKENS))
        for row in sorted(rows, key=lambda row: (len(row.tokens), row.id))[:ROWS_TRIED]
    ]


def _own_request(name: str, chat: ChatFormat) -> Request:
    requests: dict[str, tuple[str, Request]] = {
        TOOL_CALL: (
            "What is the weather in Oslo? Use the tool.",
            {"tools": [{"type": "function", "function": WEATHER}]},
        ),
        REASONING: ("What is 2 + 3? Think very briefly.", {}),
        JSON_SCHEMA: (
            "Name the capital of Norway, in JSON.",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "city", "schema": CITY},
                }
            },
        ),
    }
    question, fields = requests[name]
    request: Request = {"messages": [{"role": "user", "content": question}], **fields}
    if switch := chat.thinking_switch:
        request["chat_template_kwargs"] = {switch: name == REASONING}
    return request


def warm_up_chat(endpoint: Endpoint, folder: Path, checks: Sequence[ChatCheck]) -> None:
    """Has the server compile the chat template, and load what each passed check needs."""
    chat, passed = ChatFormat(folder), {one.name for one in checks if one.outcome == "passed"}
    for name, judge in JUDGES.items():
        if name == REASONING or name in passed:  # the request for reasoning is a plain question
            _observe(endpoint, _own_request(name, chat), FEWEST_TOKENS, judge)


class ChatCheckEvaluator:
    """An Evaluator that tries each feature with the user's rows, or else with its own request."""

    name = "chat-checks"
    result_type = ChatChecks

    def __init__(self, rows: Sequence[Row], folder: Path) -> None:
        self.format = ChatFormat(folder)
        chats = [row for row in rows if row.request]
        with_tools = [row for row in chats if row.request and row.request.get("tools")]
        calling = [row for row in with_tools if row.answer and row.answer.tool_calls]
        self.any_rows = _shortest(chats)
        self.rows_using = {
            TOOL_CALL: _shortest(calling or with_tools),
            REASONING: _shortest([row for row in chats if row.answer and row.answer.reasoning]),
            JSON_SCHEMA: _shortest([row for row in chats if _wants_json(row.request or {})]),
        }

    def cache_key(self) -> object:
        return [self.rows_using, self.any_rows]

    def evaluate(self, endpoint: Endpoint) -> ChatChecks:
        return ChatChecks(checks=[self._check(endpoint, *pair) for pair in JUDGES.items()])

    def _unsupported(self, name: str) -> str | None:
        if not self.format.templates:
            return "The model has no chat template."
        if name == TOOL_CALL and not self.format.takes_tools:
            return "The chat template takes no tools."
        if name == REASONING and not self.format.can_think:
            return "The chat template has no thinking."
        return None

    def _check(self, endpoint: Endpoint, name: str, judge: Judge) -> ChatCheck:
        used = self.rows_using[name]
        if not used and (why := self._unsupported(name)):
            return ChatCheck(name=name, outcome="missing", detail=why)
        # A reasoning parser reads every answer, so rows without reasoning must survive it too.
        thinks = name == REASONING and self.format.thinks_by_default
        rows = used or (self.any_rows if thinks else [])
        seen: dict[str, str] = {}
        for request, limit in rows or [(_own_request(name, self.format), OWN_TOKENS)]:
            kind, detail = _observe(endpoint, request, limit, judge)
            seen.setdefault(kind, detail)
            # One parsed answer shows that a parser works, but a grammar must hold for all.
            if kind == "passed" and name != JSON_SCHEMA:
                return ChatCheck(name=name, outcome="passed", detail=detail)
        if fault := seen.get("lost") or seen.get("fault"):
            detail = f"{fault} {endpoint.dialect.chat_fixes.get(name, '')}".strip()
            if used or (rows and "lost" in seen):
                return ChatCheck(name=name, outcome="failed", detail=detail)
            return ChatCheck(name=name, outcome="missing", detail=f"{detail} No row needs this.")
        if "passed" in seen:
            return ChatCheck(name=name, outcome="passed", detail=seen["passed"])
        return ChatCheck(name=name, outcome="missing", detail=seen["missing"])
