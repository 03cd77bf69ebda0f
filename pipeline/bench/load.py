"""The load generator: steady streams or Poisson arrivals, with each token's arrival timed."""

import asyncio
import math
import random
import resource
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from pipeline.bench.requests import Request, request_kind
from pipeline.bench.sender import Sender
from pipeline.bench.stream import Sample
from pipeline.engines.client import Endpoint
from pipeline.errors import EnvironmentFailure
from pipeline.runtime import progress

__all__ = ["Probe", "Sample", "arrival_times", "closed_loop", "open_loop"]

SPARE_FILES = 64  # for all that the process has open beside its connections


@dataclass(frozen=True)
class Probe:
    samples: list[Sample]
    seconds: float
    loaded_seconds: float  # the time that throughput is counted over
    client_load: float = 0.0  # the share of the time that the generator used or awaited a core
    loaded_tokens: float | None = None  # those that arrived in that time. None: all of them
    retries: int = 0  # after HTTP 429


def _busy_seconds() -> float:
    """How long this thread has run, or has been ready to run with no core free."""
    waited = 0
    with suppress(OSError):  # only Linux counts it
        waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.thread_time() + waited / 1e9


def _allow_connections(count: int) -> int:
    """Raises the limit on open files towards that many connections. Returns how many it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 16 * SPARE_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed - SPARE_FILES


def _probe(
    endpoint: Endpoint,
    requests: Sequence[Request],
    seed: int,
    drive: Callable[[Sender], Awaitable[Probe]],
) -> Probe:
    async def run() -> Probe:
        sender = Sender(endpoint, requests, seed)
        async with sender.session:
            before = _busy_seconds()
            probe = await drive(sender)
            load = (_busy_seconds() - before) / sender.now()
        if sender.retries:
            progress.log.warning("Requests sent again after HTTP 429: %d.", sender.retries)
        return replace(probe, client_load=load, retries=sender.retries)

    return asyncio.run(run())


async def _whole_waves(sender: Sender, streams: int, seconds: float) -> Probe:
    """Requests of one length move in waves, prefill and then decode.

    The probe ends on a whole number of them, as its figures would otherwise depend on where in a
    wave its time ran out. Throughput is over the time that the mean stream waited for tokens.
    """
    samples = list[Sample]()

    async def stream() -> float:
        idle = 0.0
        while True:
            samples.append(sample := Sample(sender.now()))
            if (await sender.send(sample)).error:
                break
            idle += sample.closed - sample.chunks[-1]
            if sender.now() >= seconds and len(samples) % streams == 0:
                break
        return sender.now() - idle

    loaded = statistics.fmean(await asyncio.gather(*(stream() for _ in range(streams))))
    return Probe(samples, sender.now(), loaded)


class _SteadyWindow:
    """Answers of unequal lengths, measured in a window of time in which every stream is busy.

    Each stream's first answer is cut at a different share of its length, which spreads the streams
    as a long run would. The window opens once all of those have begun, so it leaves out the burst
    of prefills. It closes after its time, on a whole multiple of the streams. The load then stays
    on until the window's requests have ended, so that none of them has an emptying server.
    """

    def __init__(self, sender: Sender, streams: int, seconds: float) -> None:
        self.sender, self.streams, self.seconds = sender, streams, seconds
        self.opened = self.closed = math.inf
        self.sent = [Sample(0.0) for _ in range(streams)]  # all, up to the window's close
        self.measured: list[Sample] = []  # those that were sent within it
        self.in_flight, self.done = streams, asyncio.Event()

    def _next_sample(self) -> Sample:
        sample = Sample(now := self.sender.now())
        if now < self.opened and all(first.chunks for first in self.sent[: self.streams]):
            self.opened = now
        is_whole = self.measured and len(self.measured) % self.streams == 0
        if is_whole and self.opened + self.seconds <= now < self.closed:
            self.closed = now
        if now < self.closed:
            self.in_flight += 1
            self.sent.append(sample)
            if now >= self.opened:
                self.measured.append(sample)
        return sample

    async def _stream(self, number: int) -> None:
        sample = await self.sender.send(self.sent[number], (number + 1) / self.streams)
        while not sample.error:
            self.in_flight -= sample.due < self.closed
            sample = self._next_sample()
            if not self.in_flight:
                break
            await self.sender.send(sample)
        if sample.error and sample.due >= self.closed:
            self.sent.append(sample)
        self.done.set()

    def _tokens_within(self, sample: Sample) -> float:
        """A chunk may hold several tokens, so the server's count is spread over the chunks."""
        within = sum(self.opened < at <= self.closed for at in sample.chunks)
        return sample.tokens * within / len(sample.chunks)

    def _idle_within(self, sample: Sample) -> float:
        return max(0, min(sample.closed, self.closed) - max(sample.chunks[-1], self.opened))

    async def run(self) -> Probe:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stream(number)) for number in range(self.streams)]
            await self.done.wait()
            for task in tasks:
                task.cancel()
        if any(one.error for one in self.sent):
            ended = [one for one in self.sent if one.error or one.closed]
            return Probe(ended, self.sender.now(), self.sender.now())
        seconds = self.closed - self.opened
        loaded = seconds - sum(map(self._idle_within, self.sent)) / self.streams
        tokens = sum(map(self._tokens_within, self.sent))
        return Probe(self.measured, seconds, loaded, loaded_tokens=tokens)


def closed_loop(
    endpoint: Endpoint, requests: Sequence[Request], streams: int, seconds: float, seed: int = 0
) -> Probe:
    """Each stream sends its next request when the last has ended, and sends at least one."""
    if (allowed := _allow_connections(streams)) < streams:
        raise EnvironmentFailure(
            f"The hard limit on open files allows {allowed} streams, and the workload has "
            f"{streams}. Raise the limit (`ulimit -Hn`), or lower the concurrency."
        )

    def drive(sender: Sender) -> Awaitable[Probe]:
        is_fixed = request_kind(requests) == "lengths" and endpoint.dialect.fixed_length_fields()
        if is_fixed or streams == 1:
            return _whole_waves(sender, streams, seconds)
        return _SteadyWindow(sender, streams, seconds).run()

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
    _allow_connections(len(arrivals))

    async def drive(sender: Sender) -> Probe:
        samples = []
        async with asyncio.TaskGroup() as group:
            for due in arrivals:
                await asyncio.sleep(due - sender.now())
                samples.append(sample := Sample(min(due, sender.now())))
                group.create_task(sender.send(sample))
        last = max((one.chunks[-1] for one in samples if one.chunks), default=sender.now())
        return Probe(samples, last, last)

    return _probe(endpoint, requests, seed, drive)
