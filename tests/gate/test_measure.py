"""`gate --measure` from end to end, on stand-in engines whose speed is set."""

from pathlib import Path

import pytest

from pipeline.bench.requests import Request, lengths_of
from pipeline.bench.stats import Estimate
from pipeline.errors import BadInput
from pipeline.gate import gate
from pipeline.recipe import Workload
from pipeline.runtime.hardware import this_machine
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in
from tests.stand_in_engine import VERSION, stand_in

LENGTHS = lengths_of([Request(prompt=[1] * 8, output_tokens=2)])


def releases(folder, workload, **recorded):
    facts = {"workload": workload, "lengths": LENGTHS, "machine": this_machine(), **recorded}
    return [release_in(folder / name, seed, **facts).path for seed, name in enumerate("ab")]


@pytest.mark.parametrize(("token_ms", "outcome", "code"), [(100, "pass", 0), (130, "fail", 1)])
def test_an_engine_upgrade_passes_only_if_it_is_as_fast(
    token_ms, outcome, code, tmp_path, tuneship
):
    new, old = releases(tmp_path, Workload(objective="latency"))
    upgraded = stand_in(tmp_path / "upgraded", {"": {"token_ms": token_ms}})
    current = stand_in(tmp_path / "current", {"": {"token_ms": 100}})
    script = Path(upgraded.command)
    version = '[ "$1" = --version ] && echo 0.33.0+cpu && exit\nexec '
    script.write_text(script.read_text().replace("exec ", version))

    words = ["--baseline", old, "--measure", "--rounds", 4, "--probe-s", 0.01, "--json"]
    words += ["--engine", upgraded.command, "--baseline-engine", current.command]
    result = tuneship("gate", new, *words, code=code).json
    assert (result["outcome"], result["evidence"]) == (outcome, "measured")
    assert len(upgraded.events("start")) == len(current.events("start")) > (outcome == "pass")
    notes = " ".join(result["notes"])
    assert "Release: The figures were measured with" in notes
    assert "ran on vLLM 0.33.0" in notes and f"the baseline on vLLM {VERSION}" in notes


def test_goodput_is_searched_and_latencies_are_compared_under_one_load(tmp_path):
    known = {"objective": "goodput", "score": Estimate(value=60)}
    recorded = measured(STEADY, rate=60, streams=None, end_to_end=None).model_copy(update=known)
    new, old = releases(tmp_path, Workload(slo={"ttft_ms": 100}), measured=recorded)
    slow = stand_in(tmp_path / "slow", {"": {"first_token_ms": 150}})
    fast = stand_in(tmp_path / "fast", {"": {"max_streams": 1}})
    engines = {"engine": [slow.command], "baseline_engine": [fast.command]}
    result = gate(
        new, baseline=old, compare=["ttft.mean"], measure=True, rounds=2, probe_s=0.1, **engines
    )
    assert [check.outcome for check in result.checks] == ["fail"] * 3


def test_a_baseline_engine_that_would_not_run_is_refused(production):
    with pytest.raises(BadInput, match="--measure"):
        gate(production, baseline=production, baseline_engine=["vllm"])
