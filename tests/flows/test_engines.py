"""Whole runs with several engines. The stand-in plays vLLM, and also a server of the user's own."""

import json

import pytest

from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.flows.secrets import for_workers
from pipeline.flows.single_target import single_target
from pipeline.gate import gate
from pipeline.manifest.serve import serve
from pipeline.recipe import load_recipe
from pipeline.registry.facts import profile_facts
from pipeline.report.page import reasons
from pipeline.report.secrets import public_override, public_recipe
from pipeline.report.table import legend, result_table
from pipeline.steps.dry_run.walk import forecast
from pipeline.steps.find_engine import pinned_engines
from pipeline.steps.plan import plan_candidates
from pipeline.steps.publish import record_success
from pipeline.steps.read_inputs import read_inputs
from pipeline.steps.run import Run
from tests.stand_in_engine import stand_in

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("without_prefect", "idle_device"),
]
SPEEDS = {"": {"token_ms": 40}, "--own": {"token_ms": 4, "scores_prompts": False}}
CHATS = ["workload={concurrency: 2}", "tuning.probe_s=0.1", "speculation=off", "candidates=[bf16]"]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture
def engine(out):
    return stand_in(out, SPEEDS, out / "store")


@pytest.fixture
def own(engine):
    command = f"{engine.command} serve {{model}} --host={{host}} --port={{port}} --own"
    return {"name": "mine", "command": command, "flags": {"max_batch_size": 8}}


@pytest.fixture
def recipe(project):
    def make(*engines, settings=()):
        listed = f"engines={json.dumps(engines)}"
        return load_recipe(project / "recipe.yaml", [*CHATS, listed, *settings])

    return make


def finished(recipe, out, name):
    run = Run(recipe, out, name)
    record_success(run, release := single_target(run, False))
    return run.close(), release


def test_a_faster_server_wins_and_is_served_and_gated_with_its_own_command(
    recipe, engine, own, out, monkeypatch, tmp_path, caplog
):
    both = recipe({"name": "vllm", "command": engine.command}, own)
    report, release = finished(both, out, "both")
    assert report.winner == "bf16@mine" and "The best in vLLM was bf16" in report.why
    assert "as fast as bf16 in vLLM with default flags" in reasons(report)[1]
    (profile,) = release.manifest.profiles
    assert (profile.engine, profile.weights, profile.engine_command[0]) == ("mine", "bf16", "vllm")
    assert profile.flag_values == {"max_batch_size": 8} and "--own" in report.launch
    assert report.race.winner.compared_with == "bf16" and profile.accuracy.comparison
    assert not any("max_batch" in one for one in engine.events("start") if "--own" not in one)

    outcomes = {one.name: one.outcome for one in profile.engine_checks}
    assert outcomes["answer-length"] == "passed" and outcomes["served-drift"] == "missing"
    assert json.loads(release.path.read_text())["profiles"][0]["served_drift"] is None
    rows = {row["candidate"]: row for row in result_table(report)}
    assert int(rows["bf16@mine"]["missing checks"]) > int(rows["bf16"]["missing checks"] or 0)
    assert any("bf16@mine" in line and "served-drift" in line for line in legend(report))
    assert "check-missing" in [found.rule for found in report.findings]
    assert {one.action for one in forecast(both, out).steps if one.name == "race"} == {"cached"}

    assert report.next_command.endswith(" --trust")
    facts = profile_facts(release.manifest, profile)
    assert facts["engine"]["engine"].startswith("mine (your own server), version ")
    assert facts["engine checks"] == outcomes and "engine.metrics" not in facts["chat checks"]
    with pytest.raises(BadInput, match="--trust"), serve(release, tmp_path / "log", port=0):
        pass
    monkeypatch.setenv("PATH", str(engine.folder), prepend=":")
    with serve(release, tmp_path / "log", port=0, trust=True):
        assert "--own --max_batch_size 8" in engine.events("start")[-1]
    engine.set_rules({"--own": {"stops_early": True}})  # it was measured on chats, which may
    with serve(release, tmp_path / "log", port=0, trust=True):
        assert "warm-up" not in caplog.text
    engine.set_rules(SPEEDS)
    assert gate(release.path, limits={"kl": 0.1}).outcome == "inconclusive"

    _, on_vllm = finished(recipe({"name": "vllm", "command": engine.command}), out, "vllm")
    quick = {"measure": True, "trust": True, "probe_s": 0.1, "rounds": 2}
    verdict = gate(on_vllm.path, baseline=release.path, engine=[engine.command], **quick)
    assert verdict.outcome == "fail" and "the baseline on mine" in " ".join(verdict.notes)


def test_bench_and_eval_take_an_engines_name_for_a_model(
    project, merged, engine, own, tuneship_here
):
    named = ["--engine-name", "Mine", "--engine", f"{own['command']} --benched"]
    tuneship_here("bench", merged, *named, "--probe-s", 0.1, "--output-tokens", 4)
    tuneship_here("eval", merged, *named, "--data", project / "chats.jsonl", "--samples", 2)
    assert sum("--benched" in one for one in engine.events("start")) == 2
    for words, cause in (
        ([merged, "--engine-name", "sglnag"], "only vllm, sglang, llama.cpp"),
        (["http://127.0.0.1:9", "--engine-name", "vllm"], "is for a model's folder"),
    ):
        refused = tuneship_here("bench", *words, code=2)
        assert cause in " ".join(refused.stderr.split())


def test_an_engine_that_fails_a_fairness_check_cannot_win(recipe, engine, own, out):
    fixed = ["workload.output_tokens=4"]
    engine.set_rules(SPEEDS | {"--own": {"token_ms": 4, "stops_early": True}})
    both = recipe({"name": "vllm", "command": engine.command}, own, settings=fixed)
    report, _ = finished(both, out, "unfair")
    assert report.winner == "bf16"
    assert "Nothing qualified in mine. bf16@mine: answer-length failed" in report.why


def test_a_server_alone_needs_no_vllm_and_loses_only_what_it_cannot_load(
    recipe, engine, own, out, monkeypatch
):
    for name in ("find", "would_install"):
        monkeypatch.setattr(Vllm, name, lambda *_, **__: pytest.fail("vLLM was looked for"))
    engine.set_rules(SPEEDS | {"compressed-tensors": {"dies": "at start"}})
    entry = own | {"candidates": ["bf16", "int8"], "version": "1.10"}
    alone = recipe(entry, settings=["format=compressed-tensors"])
    report, release = finished(alone, out, "alone")
    assert [row["outcome"] for row in result_table(report)] == ["winner", "failed"]
    assert report.winner == "bf16" and "ran in mine" in report.why
    assert release.manifest.profiles[0].engine_version == "1.10"


def test_a_server_that_serves_nothing_ends_the_run_with_each_cause(recipe, engine, own, out):
    engine.set_rules({"": {"dies": "at start"}})
    entry = own | {"candidates": ["bf16", "int8"], "version": "broken"}
    with pytest.raises(EnvironmentFailure, match=r"(?s)served no candidate.\nbf16: .*\nint8: "):
        finished(recipe(entry, settings=["format=compressed-tensors"]), out, "broken")


@pytest.mark.parametrize(
    ("model", "listed", "made"),
    [
        ("{model}/model.gguf", None, ["gguf-bf16"]),
        ("{model}", ["gguf-q8_0"], ["gguf-bf16", "gguf-q8_0"]),
        ("{model}", ["int8"], ["bf16", "int8"]),
    ],
)
def test_the_baseline_of_a_server_that_reads_gguf_is_gguf(model, listed, made, recipe, tmp_path):
    entry = {"name": "mine", "command": f"serve {model} {{host}} {{port}}", "candidates": listed}
    run = Run(recipe(entry), tmp_path, "gguf")
    planned = plan_candidates(run, read_inputs(run), pinned_engines(run))
    assert [one.name for one in planned if one.status == "ready"] == made


def test_an_engine_that_cannot_race_ends_the_run_before_the_merge(recipe, engine, own, tmp_path):
    vllm = {"name": "vllm", "command": engine.command}
    absent = own | {"command": "absent {model} {host} {port}"}
    with pytest.raises(EnvironmentFailure, match="mine runs absent"):
        single_target(Run(recipe(vllm, absent), tmp_path, "absent"), False)
    idle = recipe(own, vllm | {"candidates": ["fp8-static"]})
    with pytest.raises(Rejected, match=r"(?s)No candidate can run in vLLM.*Remove it from engines"):
        single_target(Run(idle, tmp_path, "idle"), False)
    assert not (tmp_path / "store" / "merge").exists()


def test_an_entrys_secrets_reach_neither_prefect_nor_a_report(recipe):
    command = "server {model} {host} {port} --api-key hunter2hunter2"
    entry = {"name": "mine", "command": command, "env": {"LICENCE": "opensesame"}}
    setting = f"engines={json.dumps([entry])}"
    for shown in (str(public_recipe({"engines": [entry]})), public_override(setting)):
        assert "hunter2" not in shown and "opensesame" not in shown
    with pytest.raises(BadInput, match=r"engines\[mine\].command holds"):
        for_workers(recipe(entry).model_dump(mode="json"))
