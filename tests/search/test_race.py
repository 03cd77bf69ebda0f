"""Whole races, with real rounds, probes and store, against the stand-in engine.

Speeds differ severalfold, so that the verdicts hold on a busy machine.
"""

import json
from dataclasses import replace

import pytest

from pipeline.bench.requests import Request
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.launch import Flag
from pipeline.engines.vllm.engine import Vllm
from pipeline.evaluate.served_drift import Answer, Reference, Scored
from pipeline.plan import Setup, plan_for
from pipeline.recipe import load_recipe
from pipeline.runtime import device_lock
from pipeline.runtime.hardware import GIB, Machine, local_cpu
from pipeline.runtime.store import Store
from pipeline.search import Candidate, SearchContext, Trial, race
from pipeline.search.race import run_round
from pipeline.search.rounds import RoundPlan
from tests.stand_in_engine import VERSION, stand_in

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
REFERENCE = Reference(
    scored=[Scored(tokens=[5, 6, 7], logprobs=[-0.1, -2], best=[6, 9])],
    answers=[Answer(prompt=[5], tokens=[6, 2], stopped=True)],
    answer_tokens=8,
)
SLOW, FAST = {"token_ms": 60}, {"token_ms": 8}


@pytest.fixture
def engine(idle_device, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.search.rounds.free_bytes", lambda _: 64 * GIB)
    return stand_in(tmp_path, {"^bf16": SLOW, "^awq": FAST}, REFERENCE)


@pytest.fixture
def new_context(engine, tmp_path):
    def make(names=("bf16", "awq"), fresh=False, workload=None, ignore=(), **tuning):
        tuning = {"probe_s": 0.1, "rounds": 2, "starts": 1} | tuning
        keys = {"tuning": tuning, "workload": {"concurrency": 2} | (workload or {})}
        candidates = {}
        for order, name in enumerate(names):
            (folder := tmp_path / name).mkdir(exist_ok=True)
            (folder / "config.json").write_text(json.dumps(CONFIG))
            plan = plan_for(Checkpoint(folder).config, Setup(local_cpu(), "0.32.0"), ["bf16"])
            candidates[name] = Candidate(name, folder, name, plan.candidates[0], kl=0.01 * order)
        return SearchContext(
            recipe=load_recipe({"name": "bot", "base": "acme/base", "ignore": ignore, **keys}),
            engine=Vllm(command=(engine.command,), version=VERSION, origin="named"),
            machine=Machine(device=local_cpu()),
            candidates=candidates,
            requests=[Request(prompt=[5] * 8, output_tokens=4)],
            reference=REFERENCE,
            store=Store(tmp_path / "store"),
            logs=tmp_path / "logs",
            fresh=fresh,
        )

    return make


def first_round(context):
    trials = [Trial(candidate=name) for name in context.candidates]
    return run_round(context, RoundPlan("search 1", "search", trials))


def test_a_search_adds_flags_that_gain_and_confirms_them(engine, new_context, monkeypatch):
    def propose(_engine, _deployment, seen):
        if seen:
            yield [Flag(name="max-num-seqs", value=8, reason="It helps.")]
            yield [Flag(name="stream-interval", value=8, reason="It harms.")]

    monkeypatch.setattr(Vllm, "propose", propose)
    rules = {"^bf16": {"token_ms": 200}, "^awq": SLOW, "^awq.*max-num-seqs": FAST}
    engine.set_rules(rules | {"stream-interval": {"token_ms": 200}})
    result = race(replace(new_context(), requests=[Request(prompt=[5] * 8, output_tokens=2)]))
    names = [one.name for one in result.rounds]
    assert names[:3] == ["search 1", "search 2", "confirmation 1"]
    assert result.winner.trial.label == "awq max-num-seqs=8"
    assert {"bf16", "awq"} < {one.trial.label for one in result.finalists}
    assert result.winner.merit > 3 * result.baseline.merit
    assert [flag.reason for flag in result.flags if flag.name == "max-num-seqs"] == ["It helps."]
    assert result.winner.served.top1 == 1 and result.winner.measured.figures.server
    # Each launch is started several times, and its quality is checked once.
    launches = {one.trial.label for one in result.results}
    assert len(engine.events("scoring")) == len(launches) < len(engine.events("start"))


def test_a_race_is_cached_until_a_fresh_one_replaces_it(engine, new_context):
    first = race(new_context())
    assert first.winner.trial.label == "awq"
    engine.set_rules({"^bf16": FAST, "^awq": SLOW})
    starts = len(engine.events("start"))
    again = race(new_context())
    assert again.winner == first.winner and all(one.cached for one in again.rounds)
    assert len(engine.events("start")) == starts

    fresh = race(new_context(fresh=True))
    assert fresh.winner.trial.label == "bf16" and not any(one.cached for one in fresh.rounds)
    assert len(engine.events("scoring")) == 4
    assert race(new_context()).winner == fresh.winner


def test_a_new_workload_is_measured_without_checking_quality_again(engine, new_context):
    first_round(new_context(["awq"]))
    assert not first_round(new_context(["awq"], workload={"concurrency": 3})).cached
    assert len(engine.events("start")) == 2 and len(engine.events("scoring")) == 1


def test_a_fast_server_that_talks_garbage_loses(engine, new_context):
    engine.set_rules({"^awq": {"garbled": True}, "^bf16": {"token_ms": 20}})
    result = race(new_context())
    assert result.winner.trial.label == "bf16"
    assert "top-1 agreement" in result.rounds[0].results[1].problem


def test_a_round_on_a_busy_device_is_not_cached(new_context, monkeypatch):
    with monkeypatch.context() as busy:
        busy.setattr(device_lock, "other_users", lambda _: "Another process is busy")
        busy.setattr(device_lock, "SETTLING_SECONDS", 0)
        assert "Another process" in first_round(new_context(["awq"])).findings[0].message
    assert [first_round(new_context(["awq"])).cached for _ in range(2)] == [False, True]


def test_busy_figures_are_cached_only_for_a_recipe_that_accepts_them(new_context, monkeypatch):
    monkeypatch.setattr(device_lock, "other_users", lambda _: "Another process is busy")
    monkeypatch.setattr(device_lock, "SETTLING_SECONDS", 0)
    accepting = new_context(["awq"], ignore=["device-busy"])
    assert [first_round(accepting).cached for _ in range(2)] == [False, True]
    assert not first_round(new_context(["awq"])).cached


@pytest.mark.parametrize("when", ["at start", "under load"])
def test_a_server_that_dies_spares_its_rival_and_is_not_cached(engine, new_context, when):
    engine.set_rules({"^awq": {"dies": when}})
    rival, dead = first_round(new_context()).results
    assert rival.qualifies and "OutOfMemoryError" in dead.failure and not dead.measured
    engine.set_rules({})
    assert all(one.qualifies for one in first_round(new_context()).results)


def test_a_slower_rival_resumes_when_the_leader_misses_the_slo(engine, new_context):
    """Three requests warm a server up, and each probe is one wave of two."""
    workload = {"objective": "throughput", "slo": {"tpot_ms": 200}}
    steady = first_round(new_context(workload=workload, probe_s=0.001, rounds=3))
    assert [len(one.measured.rounds) for one in steady.results] == [1, 3]

    engine.set_rules({"^bf16": SLOW, "^awq": FAST | {"slow_after": [5, 300]}})
    context = new_context(workload=workload, probe_s=0.001, rounds=3)
    rival, leader = first_round(replace(context, fresh=True)).results
    assert leader.problem == "misses the SLO" and rival.qualifies and rival.measured.complete


@pytest.mark.slow
def test_goodput_goes_to_the_server_that_holds_the_slo(engine, new_context):
    engine.set_rules({"^bf16": {"first_token_ms": 400}, "^awq": {"token_ms": 10, "max_streams": 1}})
    result = race(new_context(workload={"slo": {"ttft_ms": 200, "attainment": 0.8}}))
    assert result.winner.trial.label == "awq" and not result.baseline.meets_slo
    # One stream at a time serves 25 requests a second, and short probes can queue a few more.
    assert result.winner.measured.objective == "goodput" and 1 < result.winner.merit < 250
