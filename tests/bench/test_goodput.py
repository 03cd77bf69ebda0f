"""The goodput search, on simulated servers whose true goodput a long probe shows."""

import statistics
from itertools import pairwise

import pytest

from pipeline.bench import prober
from pipeline.bench.goodput import slo_ratio
from pipeline.bench.load import Probe, Sample, arrival_times
from pipeline.bench.measure import Benchmarker
from pipeline.bench.stats import Estimate
from pipeline.bench.turns import finish
from pipeline.recipe import Slo, Tuning, Workload

WORKLOAD = Workload(slo={"ttft_ms": 500, "tpot_ms": 30})


def batching(prefill):
    """A step decodes every running request, and reads up to eight new prompts."""

    def serve(arrivals):
        samples, running, now, step = [Sample(due, [], 128) for due in arrivals], [], 0, 0
        waiting = samples[::-1]
        while waiting or running:
            now, step = now if running else max(now, waiting[-1].due), step + 1
            joining = [waiting.pop() for _ in range(8) if waiting and waiting[-1].due <= now]
            now += 0.0033 + 0.000016 * len(running) + prefill * len(joining)
            for sample in joining:
                sample.chunks.append(now)
                running.append((step + 127, sample))
            while running and running[0][0] == step:
                running.pop(0)[1].chunks.append(now)
        return Probe(samples, now, now, 0)

    return serve


def queue(service):
    """One request at a time."""

    def serve(arrivals):
        free, samples = 0, []
        for due in arrivals:
            free = max(free, due) + service
            samples.append(Sample(due, [free], 1))
        return Probe(samples, free, free, 0)

    return serve


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    """An endpoint is a function from arrival times to a probe."""
    monkeypatch.setattr(prober, "read_counters", lambda _: {})
    monkeypatch.setattr(prober, "closed_loop", lambda serve, _, streams, *__: serve([0] * streams))
    monkeypatch.setattr(prober, "open_loop", lambda serve, _, *load: serve(arrival_times(*load)))


def measure(server, rounds=3, probe_s=3, **options):
    benchmarker = Benchmarker(server, [], WORKLOAD, Tuning(probe_s=probe_s), 64, **options)
    return [finish(benchmarker.measure(count + 1)) for count in range(rounds)][-1]


def lasting_rate(server):
    low, high = 1, 100
    while high > 1.005 * low:
        rate = (low * high) ** 0.5
        holds = slo_ratio(server(arrival_times(rate, 300, 7)), WORKLOAD.slo) <= 1
        low, high = (rate, high) if holds else (low, rate)
    return low


@pytest.mark.parametrize("prefill", [0.015, 0.025])
@pytest.mark.parametrize(("probe_s", "most_bias"), [(3, 0.11), (30, 0.02)])
def test_goodput_is_near_the_rate_that_lasts_and_takes_about_two_probes_a_round(
    prefill, probe_s, most_bias
):
    """A probe starts on an idle server, so short ones flatter it."""
    server = batching(prefill)
    first, truth = measure(server), lasting_rate(server)
    later = [measure(server, probe_s=probe_s, seed=seed, expected=first) for seed in range(1, 11)]
    shares = [one.score.value / truth for one in later]
    probes = statistics.fmean(len(one.curve) / 3 for one in later)
    assert statistics.fmean(shares) == pytest.approx(1, abs=most_bias)
    assert statistics.stdev(shares) < 0.04 and probes < 2.5
    for one in later:
        assert one.meets_slo and len(one.rounds) == len(one.figures.rounds) == 3
        assert one.figures.attainment >= 0.95 and one.figures.rate <= one.score.value
        assert any(load.attainment < 0.95 for load in one.curve)


@pytest.mark.parametrize("factor", [0.2, 1.05, 5])
def test_a_wrong_expectation_does_not_move_the_result(factor):
    server = queue(0.05)
    found = measure(server, probe_s=30)
    wrong = found.model_copy(update={"score": Estimate(value=factor * found.score.value)})
    again = measure(server, probe_s=30, expected=wrong)
    assert again.score.value == pytest.approx(found.score.value, rel=0.04)


def test_a_rate_holds_only_in_a_probe_that_settled():
    found = measure(batching(0.015), probe_s=0.1)
    for load in (one for one in found.curve if one.attainment >= 0.95):
        assert load.requests / load.rate >= 1.6 * load.end_to_end.p95.value / 1000


@pytest.mark.parametrize("expects", [False, True])
def test_an_slo_that_no_rate_holds_has_no_merit_and_costs_few_probes(expects):
    found = measure(queue(0.6), rounds=8, expected=measure(queue(0.05)) if expects else None)
    assert (found.merit, found.meets_slo, found.rounds) == (0, False, [0] * 8)
    assert len(found.curve) <= 2


def test_one_seed_gives_the_same_bursts_at_any_rate_and_length():
    def pattern(*load):
        gaps = [later - at for at, later in pairwise(arrival_times(*load)[:20])]
        return [gap / sum(gaps) for gap in gaps]

    assert pattern(10, 3, 1) == pytest.approx(pattern(17, 8, 1))
    assert pattern(10, 3, 1) != pytest.approx(pattern(10, 3, 2))


def test_a_dropped_search_shows_its_score_and_one_from_format_1_its_bound():
    dropped = measure(queue(0.05), rounds=1).model_copy(update={"complete": False})
    assert dropped.amount == f"{dropped.score.value:.1f}"
    stored = dropped.model_copy(update={"rounds": [], "score": Estimate(value=0, low=0, high=12)})
    assert stored.amount == "under 12.0"


def test_the_slo_ratio_allows_the_misses_that_the_attainment_allows():
    samples, slo = [Sample(0, [0.25], 1)] * 19 + [Sample(0, [5], 1)], Slo(ttft_ms=500)
    assert slo_ratio(Probe(samples, 1, 1, 0), slo) == 0.5
    assert slo_ratio(Probe(samples[1:], 1, 1, 0), slo) == 10
