"""The race's goodput search, on a simulated server whose batch slows down as it fills."""

import math
import random

import pytest

from pipeline.bench import measure
from pipeline.bench.load import Probe, Sample
from pipeline.bench.measure import Benchmarker, BestScore
from pipeline.bench.stats import Estimate, summarize
from pipeline.bench.turns import finish
from pipeline.engines.client import Endpoint
from pipeline.recipe import Tuning, Workload

WORKLOAD = Workload(slo={"ttft_ms": 500, "tpot_ms": 30})


def served(arrivals, prefill):
    """A step decodes every running request, and reads up to eight new prompts."""
    samples, running, now = [Sample(due, [], 128) for due in arrivals], [], 0
    waiting = samples[::-1]
    while waiting or running:
        now = now if running else max(now, waiting[-1].due)
        joining = [waiting.pop() for _ in range(8) if waiting and waiting[-1].due <= now]
        now += 0.0033 + 0.000016 * len(running) + prefill * len(joining)
        for sample in (running := running + joining):
            sample.chunks.append(now)
        running = [sample for sample in running if len(sample.chunks) < 128]
    return Probe(samples, now, now, 0)


def poisson(rate, seconds, seed, prefill):
    dice, count = random.Random(seed), round(rate * seconds)
    return served(sorted(dice.random() * count / rate for _ in range(count)), prefill)


@pytest.fixture
def meter(monkeypatch):
    """The endpoint's name is its prefill time."""
    monkeypatch.setattr(measure, "read_counters", lambda _: {})
    monkeypatch.setattr(measure, "closed_loop", lambda at, _, n, *__: served([0] * n, at.model))
    monkeypatch.setattr(Benchmarker, "_probe", probe)
    return lambda prefill: Benchmarker(Endpoint("", prefill), [], WORKLOAD, Tuning(), 64)


def probe(meter, rate, seconds, turn):
    prefill = meter.endpoint.model
    return poisson(rate, seconds, turn, prefill) if rate else served([0] * meter.streams, prefill)


@pytest.mark.parametrize("prefill", [0.015, 0.025])
def test_the_confirmed_rate_is_within_a_tenth_of_one_that_lasts(prefill, meter):
    def lasts(rate):
        return summarize([poisson(rate, 90, 7, prefill)], WORKLOAD.slo).attainment >= 0.95

    found = finish(meter(prefill).goodput(None))
    rate = finish(meter(prefill).confirm_goodput(found)).score.value
    assert lasts(0.9 * rate) and not lasts(1.1 * rate)


@pytest.mark.parametrize(("luck", "kept"), [(1.05, 0.97), (1.6, 0.8)])
def test_a_lucky_rate_steps_down_to_one_that_holds(luck, kept, meter):
    def confirmed(rate):
        claim = found.model_copy(update={"score": Estimate(value=rate)})
        return finish(meter(0.015).confirm_goodput(claim)).score.value

    found = finish(meter(0.015).goodput(None))
    highest = max(confirmed(found.score.value * (1 + at / 100)) for at in range(-4, 5))
    assert kept * highest <= confirmed(luck * highest) < luck * highest


def test_a_server_is_dropped_once_it_fails_below_a_rivals_rate(meter):
    rivals = BestScore()
    best, beaten = (finish(meter(prefill).goodput(rivals)) for prefill in (0.015, 0.03))
    assert best.complete and not beaten.complete and (beaten.score.high or math.inf) < best.merit
