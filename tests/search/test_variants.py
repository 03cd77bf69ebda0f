"""Races with variants, against the stand-in engine, and their comparison with merged models."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from pipeline.bench.measurement import Measurement
from pipeline.bench.requests import Request
from pipeline.bench.sender import Sender
from pipeline.bench.stats import Estimate
from pipeline.capacity.variants import comparison_sentences, replicas
from pipeline.evaluate.served_drift import Scored
from pipeline.evaluate.variants import Predictions, task_of_variant
from pipeline.recipe import Quality
from pipeline.report import CandidateReport, RunReport
from pipeline.report.table import result_table
from pipeline.search import race
from pipeline.search.context import ServedVariant
from pipeline.search.merged_comparison import compare_with_merged
from pipeline.search.results import MergedComparison
from pipeline.steps.variants import mixed_requests, with_variants
from tests.evaluate.test_task import row, task_of
from tests.gate.measurements import STEADY, measured
from tests.search.test_race import FAST, REFERENCE, SLOW, engine, first_round, new_context  # noqa: F401
from tests.stand_in_engine import stand_in

BARE = [Scored(tokens=[8, 9, 10], logprobs=[-3, -4], best=[1, 1])]
ADAPTED = [Scored(tokens=[8, 9, 10], logprobs=[-0.1, -0.2], best=[9, 10])]
RIGHT = {"acme": {"question": "acme"}, "initech": {"question": "initech"}}


@pytest.fixture
def context_for(engine, new_context, tmp_path):  # noqa: F811
    """awq is far faster than bf16. Each variant's right answer is its own name."""

    def make(rules=None, adapted=ADAPTED, names=("bf16", "awq")):
        predictions, variants = Predictions(adapted=adapted, bare=BARE), []
        for name in RIGHT:
            (folder := tmp_path / name).mkdir(exist_ok=True)
            (folder / "adapter_config.json").write_text('{"r": 24}')
            rows = [row(f"question {number:02}", name) for number in range(20)]
            requests = [Request(prompt=[at] * 8, output_tokens=4) for at in range(3)]
            task = task_of_variant(name, task_of(*rows, scorer="exact"))
            variants.append(ServedVariant(name, folder, {}, predictions, requests, task))
        prepared = {"variants": {name: {"predictions": predictions.model_dump()} for name in RIGHT}}
        for name, result in (("reference", REFERENCE.model_dump()), ("variants", prepared)):
            (entry := tmp_path / "known" / name / "entry").mkdir(parents=True, exist_ok=True)
            (entry / "result.json").write_text(json.dumps(result))
        usual = {"": {"variant_answers": RIGHT}, "^bf16": SLOW, "^awq": FAST}
        stand_in(tmp_path, usual | (rules or {}), tmp_path / "known")
        return with_variants(new_context(names, flags=False), variants)

    return make


@pytest.fixture
def probes(monkeypatch):
    """The body of each request that a probe sends."""
    bodies, plain = [], Sender._body
    monkeypatch.setattr(Sender, "_body", lambda *given: bodies.append(one := plain(*given)) or one)
    return bodies


def test_the_winner_serves_every_variant_and_the_probes_are_spread(context_for, probes):
    result = race(context_for())
    assert result.winner.trial.label == "awq"
    flags = {flag.name: flag.value for flag in result.flags}
    assert flags["lora-modules"] == [f"{name}={{artifact:adapter.{name}}}" for name in RIGHT]
    assert (flags["enable-lora"], flags["max-loras"], flags["max-lora-rank"]) == (True, 2, 32)
    for own in result.winner.variants.values():
        assert own.served.applied == pytest.approx(1) and own.compared_with == "bf16"
        assert own.accuracy.score == own.accuracy.comparison.reference_score == 1
    assert "as peft does: acme, initech." in result.why and "initech 100.0%" in result.why
    asked = Counter(body["model"] for body in probes)
    assert asked.keys() == RIGHT.keys() and min(asked.values()) > 0.3 * len(probes)


def test_a_loss_in_one_variant_rejects_the_candidate(context_for):
    wrong = RIGHT | {"initech": {"question": "initech", "question 0": "acme"}}
    context = context_for({"^awq ": {"variant_answers": wrong}})
    result = race(context)
    assert result.winner.trial.label == "bf16"
    assert "awq (50.0%) was rejected for accuracy." in result.why
    lost = result.rounds[0].results[1]
    assert lost.problem.startswith("initech: rejected for accuracy: accuracy drops by 50.0")
    assert len(lost.changed_answers) == 10 and lost.variants["acme"].accuracy.score == 1
    candidates = [CandidateReport(name=name, status="ready") for name in context.candidates]
    settings = {"workload": context.recipe.workload, "quality": Quality()}
    report = RunReport(name="bot", report="", candidates=candidates, race=result, **settings)
    shown = result_table(report)[1]
    assert shown["accuracy"] == "50.0% to 100.0%" and shown["change"].startswith("-50.0")


def test_an_engine_that_drops_the_adapters_is_caught_by_its_predictions(context_for):
    bf16, awq = first_round(context_for({"^awq ": {"ignores_adapters": True}})).results
    assert bf16.qualifies and not awq.measured
    assert awq.problem.startswith("acme: the engine doesn't apply its adapter, as it shows only 0%")


def test_an_adapter_too_small_to_show_is_reported_and_not_called_proven(context_for):
    barely = [BARE[0].model_copy(update={"logprobs": [-3.01, -3.99]})]
    result = race(context_for(adapted=barely, names=["bf16"]))
    assert [one.rule for one in result.findings].count("variant-unproven") == 2
    assert result.winner and "peft" not in result.why


def test_the_merged_twin_has_no_lora_and_gets_answers_of_the_same_lengths(
    context_for,
    engine,  # noqa: F811
    probes,
):
    context = context_for({"": {"token_ms": 8}, "^bf16": {}, "enable-lora": SLOW}, names=["bf16"])
    (winner,) = first_round(context).results
    probes.clear()
    found, is_cached = compare_with_merged(context, winner)
    assert found.speedup > 1.5 and found.variants == 2 and not is_cached
    assert sorted("lora" in launch for launch in engine.events("start")[1:]) == [False, True]
    assert {body["model"] for body in probes} == {"bot", *RIGHT}
    assert all(body["ignore_eos"] and body["max_tokens"] == 4 for body in probes)
    assert compare_with_merged(context, winner) == (found, True)

    engine.set_rules({"": {"dies": "at start"}})
    failed, _ = compare_with_merged(replace(context, fresh=True), winner)
    assert "did not start" in failed.failure and failed.speedup is None


def test_variants_that_share_rows_take_different_ones():
    shared = [Request(prompt=[at], output_tokens=4) for at in range(256)]
    mixed = mixed_requests([ServedVariant(name, None, {}, None, shared) for name in "abcd"])
    assert [one.model for one in mixed[:5]] == [*"abcda"]
    assert sorted(one.prompt[0] for one in mixed) == [*range(256)]


@pytest.mark.parametrize(
    ("load", "expected"), [(0.1, (1, 12)), (12, (12, 12)), (18, (18, 12)), (18.1, (19, 24))]
)
def test_merged_deployments_take_fewer_replicas_only_once_all_are_busy(load, expected):
    assert replicas(12, 1.5, load) == expected


def test_the_comparison_in_gpus_and_cost():
    def at(value, objective="throughput") -> Measurement:
        score = Estimate(value=value)
        return measured(STEADY).model_copy(update={"objective": objective, "score": score})

    def said(unmerged, merged, price=None):
        found = MergedComparison(variants=12, unmerged=unmerged, merged=merged)
        return " ".join(comparison_sentences(found, unmerged, 2, "A10", price))

    text = said(at(1000), at(1250), price=0.9)
    assert "2 x A10 serves all 12 variants" in text and "each takes 24 x A10" in text
    assert "1.80 against 21.60 an hour, or 0.500 against 6.00 for a million" in text
    assert "1.25 times as fast" in text and "only above a total of 12,000 tokens/s" in text
    assert "no faster" in said(at(1000), at(990)) and "24 x A10" in said(at(1000), at(10))
    latency = said(at(200, "latency"), at(100, "latency"))
    assert "2.00 times as fast" in latency and "total of" not in latency
