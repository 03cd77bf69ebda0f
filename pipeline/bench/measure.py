"""Measuring one server for an objective, a probe at a time, so that servers can take turns."""

import statistics
from collections.abc import Sequence

from pipeline.bench.goodput import GoodputSearch
from pipeline.bench.load import Probe
from pipeline.bench.measurement import UNITS, Measurement
from pipeline.bench.prober import Observation, Prober, warm_up
from pipeline.bench.requests import Request, request_kind, with_sampling
from pipeline.bench.stats import Figures, over_rounds, request_ms, tokens_per_s
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import Turns
from pipeline.engines.client import Endpoint
from pipeline.recipe import Tuning, Workload

__all__ = ["UNITS", "Benchmarker", "Measurement", "streams_for", "warm_up"]

ROUNDS_PER_SEED = 1000  # so that neighbouring seeds share no round's arrivals
ONE_STREAM_REQUESTS = 10


def streams_for(workload: Workload, cpu: bool) -> int:
    return workload.concurrency or (1 if workload.goal == "latency" else 4 if cpu else 64)


class Benchmarker:
    """Measures one start of a server. Two with one `seed` send the same requests and arrivals.

    `throttle` is given only if the server's GPU is this machine's. A goodput search starts from
    `expected`, an earlier result.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        requests: Sequence[Request],
        workload: Workload,
        tuning: Tuning,
        streams: int,
        seed: int = 0,
        throttle: Throttle | None = None,
        expected: Measurement | None = None,
    ) -> None:
        self.workload, self.probe_s, self.streams = workload, tuning.probe_s, streams
        self.first_request_ms: float | None = None
        self._first_seed = seed * ROUNDS_PER_SEED
        requests = with_sampling(requests, workload.sampling)
        self._prober = Prober(endpoint, requests, workload.slo, throttle)
        self._search = GoodputSearch(self._prober, streams, tuning.probe_s, expected)
        self._rounds: list[Observation] = []

    @property
    def probes(self) -> list[Probe]:
        """One for each round at a fixed load. A goodput search has none."""
        return [one.probe for one in self._rounds]

    @property
    def retries(self) -> int:
        """How often a measured request was sent again after HTTP 429."""
        return sum(self._prober.retries)

    def warm_up(self) -> None:
        self.first_request_ms = warm_up(self._prober.endpoint, self._prober.requests, self.streams)

    def measure(self, rounds: int) -> Turns[Measurement]:
        """Adds rounds until there are that many, and gives the result over all of them."""
        seeds = range(self._first_seed, self._first_seed + rounds)
        if self.workload.goal == "goodput":
            for seed in seeds[len(self._search.rounds) :]:
                yield from self._search.add_round(seed)
            result = self._search.result()
        else:
            streams, rate = self.streams, self.workload.rate
            for seed in seeds[len(self._rounds) :]:
                self._rounds.append(
                    self._prober.send(self.probe_s, seed, streams=streams, rate=rate)
                )
                yield
            result = self._fixed_load_result()
        return result.model_copy(update={"first_request_ms": self.first_request_ms})

    def _fixed_load_result(self) -> Measurement:
        goal, figures = self.workload.goal, self._prober.figures(*self._rounds)
        requests, expected = self._prober.requests, None
        if request_kind(requests) == "chat":
            expected = statistics.fmean(request.output_tokens for request in requests)
        scores = [
            tokens_per_s(probe) if goal == "throughput" else request_ms(probe, expected)
            for probe in self.probes
        ]
        return Measurement(
            objective=goal,
            score=over_rounds(scores),
            meets_slo=figures.attainment >= self.workload.slo.attainment,
            rounds=scores,
            figures=figures,
            curve=[figures],
        )

    def other_loads(self, counts: Sequence[int], measured: Measurement) -> list[Figures]:
        """One short probe with each number of streams. `measured` is the workload's own load."""
        alone = self.probe_s / 2
        if request_kind(self._prober.requests) == "chat" and measured.figures.end_to_end:
            # Answers differ, so one stream needs several of them for a steady figure.
            wanted = ONE_STREAM_REQUESTS * measured.figures.end_to_end.mean / 1000
            alone = min(max(alone, wanted), 2 * self.probe_s)
        return [
            self._prober.figures(
                self._prober.send(alone if n == 1 else self.probe_s / 2, streams=n)
            )
            for n in counts
        ]
