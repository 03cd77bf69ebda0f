"""The load generator: streaming completions, each token's arrival timed."""

import asyncio
import json
import random
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count

import aiohttp

from pipeline.bench.requests import Request
from pipeline.engines.client import Endpoint

SILENCE_SECONDS = 120.0


@dataclass
class Sample:
    """Times are seconds from the probe's start."""

    due: float
    chunks: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None

    @property
    def ttft(self) -> float:
        return self.chunks[0] - self.due

    @property
    def tpot(self) -> float:
        return (self.chunks[-1] - self.chunks[0]) / max(self.tokens - 1, 1)

    @property
    def end_to_end(self) -> float:
        return self.chunks[-1] - self.due


@dataclass(frozen=True)
class Probe:
    samples: list[Sample]
    seconds: float
    loaded_seconds: float  # in a closed loop, how long the mean stream lasted
    client_load: float  # the share of one core that the generator used


def _bodies(
    endpoint: Endpoint, requests: Sequence[Request], first: int
) -> Iterator[tuple[bytes, int]]:
    """A new salt for each pass keeps the prefix cache from answering a prompt it has seen."""
    salt = ""
    for number in count():
        if number % len(requests) == 0:
            salt = uuid.uuid4().hex
        request = requests[(first + number) % len(requests)]
        body = {
            "model": endpoint.model,
            "prompt": request.prompt,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **endpoint.dialect.fixed_length_fields(),
            **endpoint.dialect.cache_isolation_fields(salt),
        }
        yield json.dumps(body).encode(), request.output_tokens


class _Sender:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, bodies: Iterator[tuple[bytes, int]]
    ) -> None:
        self.session, self.url, self.bodies = session, url, bodies
        self.samples: list[Sample] = []
        self.start = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self.start

    async def _read(self, body: bytes, sample: Sample) -> None:
        async with self.session.post(self.url, data=body) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:200]}")
            finished = False
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if event.get("error"):
                    raise ValueError(f"the stream ended in an error: {event['error']!s:.200}")
                if choices := event.get("choices"):
                    sample.chunks.append(self.now())
                    finished = choices[0].get("finish_reason") in ("length", "stop")
                if usage := event.get("usage"):
                    sample.tokens = usage["completion_tokens"]
        if not finished:
            raise ValueError(f"the stream was cut after {len(sample.chunks)} chunks")

    async def send(self, due: float) -> Sample:
        body, wanted = next(self.bodies)
        self.samples.append(sample := Sample(due))
        try:
            await self._read(body, sample)
            sample.tokens = sample.tokens or len(sample.chunks)
            if sample.tokens < wanted:
                sample.error = (
                    f"the answer has {sample.tokens} of {wanted} tokens, despite ignore_eos"
                )
        except TimeoutError:
            sample.error = f"the server sent nothing for {SILENCE_SECONDS:.0f} s"
        except (aiohttp.ClientError, ValueError) as error:
            sample.error = str(error) or type(error).__name__
        return sample


def _probe(
    endpoint: Endpoint,
    requests: Sequence[Request],
    seed: int,
    drive: Callable[[_Sender], Awaitable[float]],
) -> Probe:
    async def run() -> Probe:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
            headers=endpoint.headers,
        ) as session:
            bodies = _bodies(endpoint, requests, random.Random(seed).randrange(len(requests)))
            sender, used = (
                _Sender(session, f"{endpoint.url}/v1/completions", bodies),
                time.thread_time(),
            )
            loaded = await drive(sender)
            seconds = sender.now()
            return Probe(sender.samples, seconds, loaded, (time.thread_time() - used) / seconds)

    return asyncio.run(run())


def closed_loop(
    endpoint: Endpoint, requests: Sequence[Request], streams: int, seconds: float, seed: int = 0
) -> Probe:
    """Each stream sends its next request when the last has ended, and sends at least one.

    Requests of one length move in waves, prefill and then decode. A probe ends on a whole number of
    them, as its figures would otherwise depend on where in a wave its time ran out.
    """

    async def stream(sender: _Sender) -> float:
        while not (await sender.send(sender.now())).error:
            if sender.now() >= seconds and len(sender.samples) % streams == 0:
                break
        return sender.now()

    async def drive(sender: _Sender) -> float:
        return statistics.fmean(await asyncio.gather(*(stream(sender) for _ in range(streams))))

    return _probe(endpoint, requests, seed, drive)


def arrival_times(rate: float, seconds: float, seed: int) -> list[float]:
    """Poisson arrivals, given their number.

    One seed gives one pattern of gaps: a higher rate plays it faster, and a longer probe plays
    more of it. So servers meet the same bursts, whatever their speed.
    """
    chance, number = random.Random(seed), max(1, round(rate * seconds))
    *times, end = accumulate(chance.expovariate(1) for _ in range(number + 1))
    return [one / end * number / rate for one in times]


def open_loop(
    endpoint: Endpoint, requests: Sequence[Request], rate: float, seconds: float, seed: int = 0
) -> Probe:
    """Poisson arrivals. Latency counts from when a request was due."""
    arrivals = arrival_times(rate, seconds, seed)

    async def drive(sender: _Sender) -> float:
        async with asyncio.TaskGroup() as group:
            for due in arrivals:
                await asyncio.sleep(due - sender.now())
                group.create_task(sender.send(min(due, sender.now())))
        return sender.now()

    return _probe(endpoint, requests, seed, drive)
