"""The goodput search, on a queue whose service time is known."""

import random

import pytest

from pipeline.bench.crossing import crossing, strain
from pipeline.bench.load import Probe, Sample
from pipeline.bench.turns import finish
from pipeline.recipe import Slo

SLO = Slo(ttft_ms=500)


def queue(rate, service, seed):
    dice, free, samples = random.Random(seed), 0, []
    for due in sorted(dice.random() * 200 / rate for _ in range(200)):
        free = max(free, due) + service
        samples.append(Sample(due, [free], 1))
    return Probe(samples, free, free, 0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("start", [2, 15, 100])
def test_any_start_finds_the_rate_that_a_fine_sweep_finds(start, seed):
    def strain_at(rate):
        return strain(queue(rate, 0.05, seed), SLO)

    swept = max(rate / 20 for rate in range(200, 500) if strain_at(rate / 20) <= 1)
    assert finish(crossing(strain_at, start, start)) == pytest.approx(swept, rel=0.04)


def test_an_slo_that_no_rate_holds_gives_nothing():
    assert finish(crossing(lambda rate: strain(queue(rate, 0.6, 0), SLO), 10, 10)) == 0


def test_strain_allows_the_misses_that_the_attainment_allows():
    samples = [Sample(0, [0.25], 1)] * 19 + [Sample(0, [5], 1)]
    assert strain(Probe(samples, 1, 1, 0), SLO) == 0.5
    assert strain(Probe(samples[1:], 1, 1, 0), SLO) == 10
