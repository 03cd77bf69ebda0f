"""The goodput search: in each round, the rate at which that round's arrivals break the SLO.

A round brackets the rate and interpolates. The score is the mean over rounds, and never the
highest rate that happened to hold, so one lucky probe can't set it.
"""

import math
import statistics
from dataclasses import dataclass, field
from functools import cached_property

from pipeline.bench.load import Probe
from pipeline.bench.measurement import Measurement
from pipeline.bench.prober import Observation, Prober
from pipeline.bench.stats import Figures, over_rounds
from pipeline.bench.turns import Turns
from pipeline.recipe import Slo

BRACKET = 1.1  # a round ends once a rate that held and one that missed are this close
MOST_PROBES = 12  # in one round
SETTLING_MARGIN = 1.25  # so that a probe at a slightly higher rate need not be repeated


def slo_ratio(probe: Probe, slo: Slo) -> float:
    """The factor on the SLO's limits that the probe would just meet: 1 or less holds it."""
    shares = sorted(
        1000 * max(one.ttft / (slo.ttft_ms or math.inf), one.tpot / (slo.tpot_ms or math.inf))
        for one in probe.samples
    )
    return shares[math.ceil(round(slo.attainment * len(shares), 6)) - 1]


def _settling_seconds(figures: Figures) -> float:
    """A batch fills for as long as its requests last, and only then shows how slow it is."""
    return 2 * figures.end_to_end.p95.value / 1000 if figures.end_to_end else 0


@dataclass
class GoodputSearch:
    prober: Prober
    streams: int  # of the closed loop that gives a first guess
    seconds: float  # of a probe, which grows to what the server needs to settle
    expected: Measurement | None
    rounds: list[float] = field(default_factory=list)
    held: list[Observation] = field(default_factory=list)  # each round's highest rate that did
    curve: list[Figures] = field(default_factory=list)

    @cached_property
    def _one_stream(self) -> Figures:
        return self.prober.figures(self.prober.send(1))

    def _is_hopeless(self, rate: float) -> bool:
        """Whether no lower rate can help, as requests already have the server to themselves."""
        return not self._one_stream.attainment or rate < self._one_stream.requests_per_s / 8

    def _allow_for_settling(self, figures: Figures) -> None:
        self.seconds = max(self.seconds, SETTLING_MARGIN * _settling_seconds(figures))

    def _guess(self) -> float:
        """The rate that a round starts from. It is 0 where probing would only waste time."""
        if self.rounds:
            found = [rate for rate in self.rounds if rate]
            return statistics.median(found) if any(self.rounds[-2:]) else 0
        if self.expected and self.expected.score.value:
            self._allow_for_settling(self.expected.figures)
            return self.expected.score.value
        if not self._one_stream.attainment:
            return 0
        full = self.prober.figures(self.prober.send(0, streams=self.streams))
        self.seconds = max(self.seconds, _settling_seconds(full))
        return 0.8 * full.requests_per_s

    def _try_rate(self, rate: float, seed: int) -> Observation:
        """A short probe can show that a rate misses, and only a settled one that it holds."""
        while True:
            seen = self.prober.send(self.seconds, seed, rate=rate)
            figures = self.prober.figures(seen)
            if slo_ratio(seen.probe, self.prober.slo) > 1:
                break
            has_settled = figures.requests / rate >= 0.8 * _settling_seconds(figures)
            self._allow_for_settling(figures)
            if has_settled:
                break
        self.curve.append(figures)
        return seen

    def _crossing(self, rate: float, seed: int) -> Turns[float]:
        """Steps from `rate` until the SLO is bracketed. It is 0 if no rate held."""
        low, high, held, ratios = 0.0, math.inf, None, dict[float, float]()
        for tried in range(MOST_PROBES):
            seen = self._try_rate(rate, seed)
            yield
            ratios[rate] = slo_ratio(seen.probe, self.prober.slo)
            low, high, held = (rate, high, seen) if ratios[rate] <= 1 else (low, rate, held)
            if high <= low * BRACKET * 1.001 or (not low and tried and self._is_hopeless(rate)):
                break
            if low and math.isfinite(high):
                rate = math.sqrt(low * high)
            else:
                stride = BRACKET ** min(2**tried, 4)
                rate = low * stride if low else high / stride
        if held:
            self.held.append(held)
        if not low or math.isinf(high):
            return low
        below, above = (math.log(max(ratios[end], 1e-9)) for end in (low, high))
        return float(low * (high / low) ** (below / (below - above)))

    def add_round(self, seed: int) -> Turns[None]:
        guess = self._guess()
        self.rounds.append((yield from self._crossing(guess, seed)) if guess else 0.0)

    def result(self) -> Measurement:
        if self.held:
            figures = self.prober.figures(*self.held)
        else:
            figures = self.curve[-1] if self.curve else self._one_stream
        return Measurement(
            objective="goodput",
            score=over_rounds(self.rounds),
            meets_slo=all(self.rounds),
            rounds=self.rounds,
            figures=figures,
            curve=sorted(self.curve, key=lambda load: load.rate or 0) or [figures],
        )
