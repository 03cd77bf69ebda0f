"""Sending a probe's requests, one after another from a seeded place in the workload."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import aiohttp

from pipeline.bench.equal_work import cache_fault, length_fault, marked
from pipeline.bench.requests import Request
from pipeline.bench.sampling import asked_sampling, model_sampling
from pipeline.bench.stream import Sample, StreamReader
from pipeline.engines.client import Endpoint
from pipeline.engines.dialect import NEUTRAL_SAMPLING

SILENCE_SECONDS = 120.0
MOST_RETRIES = 4
LONGEST_RETRY_SECONDS = 60.0


def _retry_seconds(header: str, attempt: int) -> float:
    """What Retry-After asks for. Without a number there, the wait doubles from a second."""
    seconds = float(header) if header.replace(".", "", 1).isdecimal() else 2.0**attempt
    return min(seconds, LONGEST_RETRY_SECONDS)


class Sender:
    """An open session with one server, and the clock of a probe."""

    def __init__(self, endpoint: Endpoint, requests: Sequence[Request], seed: int) -> None:
        self.endpoint, self.requests = endpoint, requests
        self.retries = 0
        self._defaults = model_sampling(endpoint.folder) if endpoint.folder else {}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=not endpoint.keeps_alive),
            timeout=aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
            headers=endpoint.headers,
        )
        self._first, self._sent, self._salt = random.Random(seed).randrange(len(requests)), 0, ""
        self._start = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._start

    def _next_request(self) -> Request:
        """A new salt for each pass keeps the prefix cache from answering a prompt it has seen."""
        if self._sent % len(self.requests) == 0:
            self._salt = uuid.uuid4().hex
        self._sent += 1
        return self.requests[(self._first + self._sent - 1) % len(self.requests)]

    def _body(self, request: Request, salt: str | None) -> dict[str, Any]:
        """It has no seed of ours, as an engine samples each seeded request apart, and slower."""
        dialect = self.endpoint.dialect
        if salt and dialect.marks_prompts:
            request = marked(request, salt)
        content = request.chat or {"prompt": dialect.prompt_field(request.prompt)}
        return {
            **(dialect.fixed_length_fields() if request.is_fixed else {}),
            **{name: value for name, value in content.items() if name not in NEUTRAL_SAMPLING},
            **dialect.sampling_fields(asked_sampling(request), self._defaults),
            "model": request.model or self.endpoint.model,
            "max_tokens": request.limit,
            **dialect.stream_fields(),
            **(dialect.cache_isolation_fields(salt) if salt else {}),
        }

    async def _read(self, request: Request, salt: str | None, reader: StreamReader) -> None:
        url = f"{self.endpoint.url}/v1/{'chat/' if request.chat else ''}completions"
        body = json.dumps(self._body(request, salt)).encode()
        for attempt in range(MOST_RETRIES + 1):
            async with self.session.post(url, data=body) as response:
                if response.status == HTTPStatus.OK:
                    async for data in response.content.iter_any():
                        reader.feed(data, self.now())
                    reader.close(self.now())
                    return
                said = await response.text(errors="replace")
            if response.status != HTTPStatus.TOO_MANY_REQUESTS or attempt == MOST_RETRIES:
                raise ValueError(f"HTTP {response.status}: {said[:200]}")
            self.retries += 1
            await asyncio.sleep(_retry_seconds(response.headers.get("Retry-After", ""), attempt))

    async def send(self, sample: Sample, share: float | None = None) -> Sample:
        """Sends the next request. With `share`, its answer ends at that much of its length."""
        request = self._next_request()
        if share:
            request = request.shortened(max(1, round(share * request.output_tokens)))
        await self.answer(request, self._salt, sample)
        if self.endpoint.folder and not sample.error:
            sample.error = length_fault(request, sample) or cache_fault(
                request, self.requests, sample
            )
        return sample

    async def answer(self, request: Request, salt: str | None, sample: Sample) -> Sample:
        """Sends one request. With no `salt`, nothing keeps it from the prefix cache."""
        reader = StreamReader(sample, bool(request.chat), request.limit)
        try:
            await self._read(request, salt, reader)
        except TimeoutError:
            sample.error = f"the server sent nothing for {SILENCE_SECONDS:.0f} s"
        except (aiohttp.ClientError, ValueError) as error:
            sample.error = str(error) or type(error).__name__
        else:
            sample.cut_off = not request.is_fixed and reader.finish_reason == "length"
            is_forced = request.is_fixed and self.endpoint.dialect.fixed_length_fields()
            if is_forced and sample.tokens < request.output_tokens:
                sample.error = (
                    f"the answer has {sample.tokens} of {request.output_tokens} tokens, "
                    "although a fixed length was asked for"
                )
        return sample


def ask(endpoint: Endpoint, request: Request, salt: str | None = None) -> Sample:
    """Sends one request just as a probe would, and keeps its output."""

    async def run() -> Sample:
        sender = Sender(endpoint, [request], 0)
        async with sender.session:
            return await sender.answer(request, salt, Sample(0.0, pieces=[]))

    return asyncio.run(run())
