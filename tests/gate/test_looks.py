"""The measuring gate's verdicts, on stand-in servers whose speed and noise are known."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from pipeline.bench import measure
from pipeline.bench.load import Probe, Sample
from pipeline.gate.judge import against_baseline
from pipeline.gate.remeasure import until_decided
from pipeline.recipe import Tuning, Workload

NOISE = 0.032  # of one round: two servers on an H200 differ by about 4.5% on one request


@pytest.fixture
def compare(monkeypatch):
    dice, workload = random.Random(0), Workload(objective="latency")

    def probe(seconds, *_):
        took = seconds * dice.lognormvariate(0, NOISE)
        return Probe([Sample(0, [took / 2, took], 2)], took, took, 0)

    monkeypatch.setattr(measure, "read_counters", lambda _: {})
    monkeypatch.setattr(measure, "closed_loop", probe)
    monkeypatch.setattr(measure.Benchmarker, "_probe", lambda meter, *_: probe(meter.endpoint))

    def run(slowdown, metric="e2e.mean"):
        servers = [SimpleNamespace(endpoint=s, wait_idle=lambda: None) for s in (1 + slowdown, 1)]
        (check,), (new, _) = until_decided(
            servers,
            [
                measure.Benchmarker(one.endpoint, [], workload, Tuning(rounds=8), 1)
                for one in servers
            ],
            lambda results: [against_baseline(metric, *results, 0.05, paired=True)],
        )
        return check.outcome, len(new.rounds)

    return run


@pytest.mark.parametrize(("slowdown", "right"), [(0.014, "pass"), (0.1, "fail")])
def test_a_close_verdict_takes_more_rounds(slowdown, right, compare):
    outcomes, rounds = zip(*(compare(slowdown) for _ in range(100)), strict=True)
    assert outcomes.count(right) >= 95 and set(outcomes) <= {right, "inconclusive"}
    assert set(rounds) == {8, 16, 32}


def test_looking_three_times_keeps_the_bound(compare):
    outcomes = Counter(compare(0.05)[0] for _ in range(400))
    assert outcomes["pass"] < 0.075 * 400 and outcomes["fail"] < 0.075 * 400


def test_no_rounds_are_added_where_they_cannot_help(compare):
    assert compare(0.5) == ("fail", 8)
    assert compare(0, "ttft.p95") == ("inconclusive", 8)
