"""A server's answers to held-out chat requests. They hold the user's text, so they stay local."""

import asyncio
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from pipeline.data.corpus import Row
from pipeline.data.reply import Reply, ToolCall
from pipeline.engines.client import Endpoint
from pipeline.errors import EnvironmentFailure
from pipeline.record import Record
from pipeline.runtime import progress

ANSWER_SECONDS = 1800
REFUSED = (400, 413, 422)
# A logged request may hold these. Here, each row gets one whole answer under the task's limit.
REPLACED_FIELDS = {"max_tokens", "max_completion_tokens", "n", "stream", "stream_options"}
REASONING_START = re.compile(r"\s*(<(seed:)?think(ing)?>|\[THINK\])")
REASONING_END = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]")


class ServedAnswer(Reply):
    tokens: int = 0
    cut_off: bool = False  # by the token limit
    refusal: str | None = None  # the server's message, if it would not take the request


class Answers(Record):
    rows: list[ServedAnswer]  # in the order of the task's rows
    seconds: float
    max_tokens: int | None = None


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the answer. Some templates write the opening tag in the prompt."""
    *reasoning, answer = REASONING_END.split(text)
    if reasoning:
        return REASONING_START.sub("", "".join(reasoning), 1).strip(), answer.strip()
    if opened := REASONING_START.match(text):
        return text[opened.end() :].strip(), ""
    return "", text.strip()


def _tool_call(function: Mapping[str, Any]) -> ToolCall:
    arguments = function.get("arguments") or {}
    try:
        decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        decoded = arguments
    return ToolCall(name=function.get("name") or "", arguments=decoded)


def _answer_in(response: Mapping[str, Any]) -> ServedAnswer:
    choice = response["choices"][0]
    message = choice["message"]
    reasoning, content = split_reasoning(message.get("content") or "")
    return ServedAnswer(
        content=content,
        reasoning=message.get("reasoning") or message.get("reasoning_content") or reasoning,
        tool_calls=[_tool_call(call["function"]) for call in message.get("tool_calls") or ()],
        tokens=(response.get("usage") or {}).get("completion_tokens") or 0,
        cut_off=choice.get("finish_reason") == "length",
    )


async def _post(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> ServedAnswer:
    try:
        async with session.post(url, json=body, allow_redirects=False) as response:
            status, text = response.status, (await response.read()).decode(errors="replace")
    except (aiohttp.ClientError, OSError) as error:
        raise EnvironmentFailure(f"{url} did not answer: {str(error) or 'timed out'}") from None
    if status in REFUSED:
        return ServedAnswer(refusal=text[:300] or f"HTTP {status}")
    if status != 200:
        raise EnvironmentFailure(f"{url} answered {status}: {text[:300]}")
    try:
        return _answer_in(json.loads(text))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EnvironmentFailure(f"{url} did not answer as a chat endpoint: {text[:300]}") from None


@dataclass(frozen=True)
class AnswersEvaluator:
    """Sends each row's request to the chat endpoint, greedy unless `sampling` says otherwise."""

    rows: Sequence[Row]
    max_tokens: int
    context: int
    concurrency: int
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # The limit for a second try at answers that were cut off, if the model turns out to reason.
    reasoning_max_tokens: int = 0

    @property
    def name(self) -> str:
        return "answers"

    @property
    def result_type(self) -> type[Answers]:
        return Answers

    def cache_key(self) -> object:
        limits = [self.max_tokens, self.reasoning_max_tokens, self.context]
        return {"rows": [row.id for row in self.rows], "limits": limits, **self.sampling}

    def evaluate(self, endpoint: Endpoint) -> Answers:
        started, limit = time.monotonic(), self.max_tokens
        answers = asyncio.run(self._ask_all(endpoint, self.rows, limit))
        if any(answer.reasoning for answer in answers):
            if self.reasoning_max_tokens > limit:
                limit = self.reasoning_max_tokens
                cut_off = [at for at, answer in enumerate(answers) if answer.cut_off]
                rows = [self.rows[at] for at in cut_off]
                again = asyncio.run(self._ask_all(endpoint, rows, limit))
                for at, answer in zip(cut_off, again, strict=True):
                    answers[at] = answer
            answers = [_unfinished_as_reasoning(answer) for answer in answers]
        if refusals := [answer.refusal for answer in answers if answer.refusal]:
            progress.log.warning(
                "The server refused %d of %d requests, first with: %s",
                len(refusals),
                len(answers),
                refusals[0],
            )
        return Answers(rows=answers, seconds=time.monotonic() - started, max_tokens=limit)

    async def _ask(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, row: Row, limit: int
    ) -> ServedAnswer:
        url = f"{endpoint.url}/v1/chat/completions"
        merged = {**(row.request or {}), **endpoint.dialect.greedy_fields(), **self.sampling}
        body = {key: value for key, value in merged.items() if key not in REPLACED_FIELDS}
        body["model"] = endpoint.model
        room = self.context - row.prompt_length
        answer = await _post(session, url, body | {"max_tokens": min(limit, room)})
        # With no tokenizer, only the server knows how much of the context the prompt leaves.
        return await _post(session, url, body) if answer.refusal else answer

    async def _ask_all(
        self, endpoint: Endpoint, rows: Sequence[Row], limit: int
    ) -> list[ServedAnswer]:
        waiting, answers = iter(enumerate(rows)), dict[int, ServedAnswer]()

        async def work(session: aiohttp.ClientSession) -> None:
            for at, row in waiting:
                answers[at] = await self._ask(session, endpoint, row, limit)
                if len(answers) % max(1, len(rows) // 100) == 0:
                    progress.advance("answers", len(answers), len(rows))

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=endpoint.headers,
            timeout=aiohttp.ClientTimeout(total=ANSWER_SECONDS),
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(self.concurrency, len(rows))):
                        group.create_task(work(session))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [answers[at] for at in range(len(rows))]


def _unfinished_as_reasoning(answer: ServedAnswer) -> ServedAnswer:
    """Reasoning that the prompt opened and the limit cut off has neither tag."""
    if answer.cut_off and not answer.reasoning:
        return answer.model_copy(update={"reasoning": answer.content, "content": ""})
    return answer
