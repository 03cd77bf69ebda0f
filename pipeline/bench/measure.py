"""Measuring one server for an objective, a probe at a time, so that servers can take turns."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pipeline.bench.crossing import crossing, strain
from pipeline.bench.load import Probe, closed_loop, open_loop
from pipeline.bench.requests import Request
from pipeline.bench.stats import Estimate, Figures, over_rounds, summarize, tokens_per_s
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import Turns
from pipeline.engines.client import Endpoint
from pipeline.engines.metrics import between, read_counters
from pipeline.errors import EnvironmentFailure
from pipeline.recipe import Tuning, Workload
from pipeline.record import Record
from pipeline.runtime.polling import polling

WARM_UP_TOKENS = 16
GOODPUT_PRECISION = 1.06
GOODPUT_STRIDE = 1.25
GOODPUT_PROBES = 12
CONFIRM_STEPS = (1.03, 1.03, 1.06, 1.06, 1.12, 1.25, 1.25, 1.25)  # most misses are narrow
LEAST_GAIN = 1.02
KEPT_SHARE = 0.75  # of the best rival's score in a round
UNITS = {"throughput": "tokens/s", "latency": "ms a request", "goodput": "requests/s"}


class Measurement(Record):
    objective: str
    score: Estimate  # in the objective's unit
    meets_slo: bool
    complete: bool = True  # False: dropped early, and the score is rough, or only an upper bound
    rounds: list[float] = []  # the score in each round
    figures: Figures  # at the load that the score stands for
    curve: list[Figures] = []  # every load that was tried
    first_request_ms: float | None = None
    starts: list[float] = []  # the score of each fresh start, where several were combined

    @property
    def merit(self) -> float:
        """Higher is better, whatever the objective."""
        return self.merit_of(self.score.value)

    def merit_of(self, score: float) -> float:
        return 1 / score if self.objective == "latency" else score

    @property
    def amount(self) -> str:
        if self.objective == "goodput" and not self.complete:
            return f"under {self.score.high:,.1f}"
        digits = 0 if self.score.value >= 100 else 1 if self.score.value >= 10 else 2
        return f"{self.score.value:,.{digits}f}"

    def __str__(self) -> str:
        return f"{self.amount} {UNITS[self.objective]}"


def streams_for(workload: Workload, cpu: bool) -> int:
    return workload.concurrency or (1 if workload.goal == "latency" else 4 if cpu else 64)


def warm_up(endpoint: Endpoint, requests: Sequence[Request], streams: int) -> float:
    """Run one request, then a full batch. Returns the cold request's TTFT in milliseconds."""
    short = [
        Request(prompt=request.prompt, output_tokens=min(WARM_UP_TOKENS, request.output_tokens))
        for request in requests
    ]
    first = _whole(closed_loop(endpoint, short, 1, 0))
    _whole(closed_loop(endpoint, short, streams, 0))
    return 1000 * first.samples[0].ttft


def _whole(probe: Probe) -> Probe:
    if errors := [sample.error for sample in probe.samples if sample.error]:
        raise EnvironmentFailure(
            f"{len(errors)} of {len(probe.samples)} requests failed: {errors[0]}"
        )
    return probe


def _settling_seconds(figures: Figures) -> float:
    """A batch fills for as long as its requests last, and only then shows how slow it is."""
    return 2 * figures.end_to_end.p95.value / 1000 if figures.end_to_end else 0


@dataclass
class BestScore:
    """What the servers in one race know of each other."""

    best: float = 0.0  # the highest merit so far, among those within the SLO


@dataclass
class Benchmarker:
    endpoint: Endpoint
    requests: Sequence[Request]
    workload: Workload
    tuning: Tuning
    streams: int
    seed: int = 0
    droppable: bool = True  # once a rival has clearly beaten it
    throttle: Throttle | None = None  # None: the server's GPU may not be this machine's
    expected: Measurement | None = None  # an earlier result, where a goodput search starts
    first_request_ms: float | None = None
    curve: list[Figures] = field(default_factory=list)
    kv_use: list[float] = field(default_factory=list)
    # The rounds so far, which a later call for more rounds adds to.
    probes: list[Probe] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    before_rounds: dict[str, float] = field(default_factory=dict)

    def _counters(self) -> dict[str, float]:
        self.kv_use.clear()
        return read_counters(self.endpoint)

    def _send(self, load: Callable[..., Probe], *settings: float) -> Probe:
        probe = partial(load, self.endpoint, self.requests, *settings)
        return self.throttle.retry_if_throttled(probe) if self.throttle else probe()

    def _probe(self, rate: float | None, seconds: float, turn: int) -> Probe:
        with polling(lambda: read_counters(self.endpoint).get("kv_use"), self.kv_use, 1.0):
            if rate:
                return self._send(open_loop, rate, seconds, self.seed + turn)
            return self._send(closed_loop, self.streams, seconds, self.seed + turn)

    def _figures(
        self, probes: list[Probe], rate: float | None, before: dict[str, float]
    ) -> Figures:
        server = between(before, read_counters(self.endpoint), max(self.kv_use, default=None))
        streams = None if rate else self.streams
        return summarize(probes, self.workload.slo, streams=streams, rate=rate, server=server)

    def _holds(self, figures: Figures) -> bool:
        return figures.attainment >= self.workload.slo.attainment

    def _open_seconds(self, rate: float) -> float:
        """Long enough for one miss to be within the attainment."""
        least = min(100, math.ceil(1 / max(1 - self.workload.slo.attainment, 0.01)))
        return max(self.tuning.probe_s, least / rate)

    def fixed_load(self, rivals: BestScore | None, look: int = 1) -> Turns[Measurement]:
        """Measures until there are `look` times the tuning's rounds."""
        goal, rate = self.workload.goal, self.workload.rate
        seconds = self._open_seconds(rate) if rate else self.tuning.probe_s
        probes, scores, rounds = self.probes, self.scores, look * self.tuning.rounds
        if not probes:
            self.before_rounds = self._counters()
        for turn in range(len(scores), rounds):
            probes.append(probe := _whole(self._probe(rate, seconds, turn)))
            scores.append(
                tokens_per_s(probe)
                if goal == "throughput"
                else 1000 * statistics.fmean(sample.end_to_end for sample in probe.samples)
            )
            figures = self._figures(probes, rate, self.before_rounds)
            result = Measurement(
                objective=goal,
                score=over_rounds(scores),
                meets_slo=self._holds(figures),
                complete=turn + 1 == rounds,
                rounds=scores,
                figures=figures,
                curve=[figures],
            )
            if rivals and result.meets_slo:
                rivals.best = max(rivals.best, result.merit)
            yield
            if rivals and self.droppable and result.merit < KEPT_SHARE * rivals.best:
                break
        return result

    def _try_rate(self, rate: float, least_seconds: float) -> Figures:
        """A short probe can show that a rate fails, and only a settled one that it holds."""
        seconds = max(least_seconds, self._open_seconds(rate))
        while True:
            before = self._counters()
            figures = self._figures([_whole(self._probe(rate, seconds, 0))], rate, before)
            if not self._holds(figures) or seconds >= 0.8 * _settling_seconds(figures):
                self.curve.append(figures)
                return figures
            seconds = _settling_seconds(figures)

    def goodput(self, rivals: BestScore | None) -> Turns[Measurement]:
        """Bracket the highest rate that holds the SLO, then bisect. The interval is the bracket."""
        alone = summarize([_whole(self._send(closed_loop, 1, 1))], self.workload.slo, streams=1)
        self.curve.append(alone)
        yield
        if not alone.attainment:
            score = Estimate(value=0, low=0, high=0)
            return Measurement(
                objective="goodput", score=score, meets_slo=False, figures=alone, curve=self.curve
            )
        full = summarize([_whole(self._probe(None, 0, 0))], self.workload.slo, streams=self.streams)
        settled = _settling_seconds(full)
        rate, low, high, held = 0.8 * full.requests_per_s, 0.0, math.inf, None
        for _ in range(GOODPUT_PROBES):
            yield
            bar = rivals.best / LEAST_GAIN if rivals and self.droppable else 0
            if high <= max(bar, low * GOODPUT_PRECISION, alone.requests_per_s / 8):
                break
            figures = self._try_rate(rate, settled)
            if self._holds(figures):
                low, held = rate, figures
                settled = max(settled, 1.25 * _settling_seconds(figures))  # the next rate is higher
            else:
                high = rate
            if rivals:
                rivals.best = max(rivals.best, low)
            rate = low * GOODPUT_STRIDE if math.isinf(high) else math.sqrt(low * high) or high / 1.6
        return Measurement(
            objective="goodput",
            score=Estimate(value=low, low=low, high=None if math.isinf(high) else high),
            meets_slo=held is not None,
            complete=high > bar or high <= low * GOODPUT_PRECISION,
            figures=held or self.curve[-1],
            curve=self.curve,
        )

    def confirm_goodput(self, found: Measurement) -> Turns[Measurement]:
        """A search picks lucky probes, so hold its rate for all the rounds, or step down."""
        rate, high, slo = found.score.value, found.score.high, self.workload.slo
        settled = _settling_seconds(found.figures)
        for step in CONFIRM_STEPS:
            before, probes = self._counters(), []
            for turn in range(self.tuning.rounds):
                probes.append(
                    _whole(self._probe(rate, max(settled, self._open_seconds(rate)), turn))
                )
                yield
                figures = self._figures(probes, rate, before)
                missed = (1 - figures.attainment) * (turn + 1) / self.tuning.rounds
                if missed > 1 - slo.attainment and not self._holds(figures):  # past mending
                    break
            if self._holds(figures):
                break
            rate, high = rate / step, rate
        held = self._holds(figures)
        return Measurement(
            objective="goodput",
            score=Estimate(value=rate * held, low=rate * held, high=high),
            meets_slo=held,
            rounds=[rate * summarize([probe], slo).attainment for probe in probes],
            figures=figures,
            curve=found.curve,
        )

    def goodput_by_round(self, known: Measurement, look: int = 1) -> Turns[Measurement]:
        """A goodput for each round, so that two servers pair up. Figures are at `known`'s rate."""
        start, slo = known.score.value, self.workload.slo
        arrivals = start * max(_settling_seconds(known.figures), self._open_seconds(start))
        at_start, found = self.probes, self.scores

        def strain_at(turn: int, rate: float) -> float:
            probe = _whole(self._probe(rate, arrivals / rate, turn))
            at_start.extend([probe] * (rate == start))
            return strain(probe, slo)

        for turn in range(len(found), look * self.tuning.rounds):
            guess = statistics.median(found or [start])
            found.append((yield from crossing(partial(strain_at, turn), start, guess)))
            if not any(found[-2:]) and turn:  # probes at such low rates are very slow
                break
        return Measurement(
            objective="goodput",
            score=over_rounds(found),
            meets_slo=all(found),
            rounds=found,
            figures=summarize(at_start, slo, rate=start).with_metric("goodput", found),
        )

    def lighter_loads(self) -> list[Figures]:
        """One stream, and a quarter of the streams: the start of the latency curve."""
        counts = sorted({1, max(1, self.streams // 4)} - {self.streams})
        probes = {n: self._send(closed_loop, n, self.tuning.probe_s / 2) for n in counts}
        return [summarize([_whole(one)], self.workload.slo, streams=n) for n, one in probes.items()]

    def warm_up(self) -> None:
        self.first_request_ms = warm_up(self.endpoint, self.requests, self.streams)

    def measure(self, rounds: int) -> Turns[Measurement]:
        """Adds rounds until there are that many, and gives the result over all of them."""
        self.tuning = self.tuning.model_copy(update={"rounds": rounds})
        if self.workload.goal != "goodput":
            result = yield from self.fixed_load(None)
        else:
            self.expected = self.expected or (yield from self.goodput(None))
            if self.expected.meets_slo:
                result = yield from self.goodput_by_round(self.expected)
            else:
                result = self.expected
        return result.model_copy(update={"first_request_ms": self.first_request_ms})
