"""Damage and crashes in a run's steps, called in this process on the tiny model."""

import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pipeline.checkpoint.source import Source
from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.flows import once, several_targets, single_target, tasks
from pipeline.merge import Verification
from pipeline.recipe import load_recipe
from pipeline.report import CandidateReport
from pipeline.runtime.code_digest import dependencies
from pipeline.runtime.store import Store
from pipeline.search import Candidate, Race, SearchContext
from pipeline.search.results import SearchRound, Trial, TrialResult
from pipeline.steps import preflight, race, verify_merge
from pipeline.steps.candidate import BuiltCandidate, CandidateInputs, survivors
from pipeline.steps.check import check_merged
from pipeline.steps.find_engine import pinned_engines
from pipeline.steps.merge import merge_adapters
from pipeline.steps.plan import plan_candidates
from pipeline.steps.quantize import quantize_candidate
from pipeline.steps.read_inputs import read_inputs
from pipeline.steps.run import Run
from pipeline.steps.split_data import split_data
from tests import tiny

VLLM = "0.32.0"


@pytest.fixture
def new_run(project, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "run_in_subprocess", lambda _run, _name, step, *args: step(*args))
    return lambda *settings: Run(load_recipe(project / "recipe.yaml", settings), tmp_path, "run")


@pytest.fixture
def without_prefect(monkeypatch):
    def as_task(_name, work, retried=False):
        work.submit = lambda: SimpleNamespace(result=work)
        return work

    monkeypatch.setattr(single_target, "as_task", as_task)
    monkeypatch.setattr(tasks, "as_task", as_task)


def merge_and_check(run):
    inputs = read_inputs(run)
    merge = merge_adapters(run, inputs)
    return merge, check_merged(run, inputs, merge, VLLM)


@pytest.mark.parametrize("settings", [[], ["ignore=[rope-changed]"]])
def test_a_damaged_merge_is_built_again(new_run, caplog, settings):
    merge, model = merge_and_check(new_run())
    shard = max((merge.folder / "model").glob("*.safetensors"))
    intact = shard.read_bytes()
    shard.chmod(0o644)
    shard.write_bytes(intact[: -(2**14)] + bytes(2**14))
    merge, again = merge_and_check(new_run(*settings))
    assert not merge.cached and f"model/{shard.name} was changed" in caplog.text
    assert again.digest == model.digest and (again.folder / shard.name).read_bytes() == intact


def test_the_rules_about_vllm_apply_only_to_what_it_serves(new_run, project, tmp_path):
    capped = shutil.copytree(project / "ruined", tmp_path / "capped")
    tiny.edit(capped / "generation_config.json", max_new_tokens=9)
    mine = {"name": "mine", "command": "serve {model} {host} {port}", "candidates": ["capped"]}

    def rules_of(*settings):
        run = new_run(*settings)
        inputs, (_, tuned) = read_inputs(run), merge_and_check(run)
        for one in plan_candidates(run, inputs, pinned_engines(run)):
            if one.name == "capped":
                quantize_candidate(run, CandidateInputs(inputs, tuned, None, VLLM), one)
        return {one.rule for one in run.report.findings} & {
            "generation-length-cap",
            "vllm-rules-skipped",
        }

    merged = [f"base={capped}", "adapters=[]", "candidates=[bf16]"]
    assert rules_of(*merged, "engines=[llama.cpp]") == {"vllm-rules-skipped"}
    assert rules_of(*merged, "engines=[llama.cpp, vllm]") == {"generation-length-cap"}
    prebuilt = f"candidates=[bf16, {{name: capped, path: {capped}}}]"
    assert rules_of(prebuilt) == {"generation-length-cap"}
    engines = json.dumps([{"name": "vllm", "candidates": ["bf16"]}, mine])
    assert rules_of(prebuilt, f"engines={engines}") == {"vllm-rules-skipped"}


def test_verification_is_keyed_on_the_merged_bytes(new_run, monkeypatch):
    run, calls = new_run(), []
    merge, model = merge_and_check(run)
    inputs = read_inputs(run)
    corpus = split_data(run, inputs, model, None)

    def verify(*_):
        calls.append(1)
        return Verification(kl=0, effect_kl=1)

    monkeypatch.setattr(verify_merge, "verify_merge", verify)
    other = type(merge)(merge.key, merge.folder, merge.result, False, {})
    for stored, expected in ((merge, 1), (merge, 1), (other, 2)):
        verify_merge.verify_merged(run, inputs, stored, corpus)
        assert len(calls) == expected


def test_registries_are_asked_about_the_largest_file(new_run, project, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(preflight, "check_access", lambda _target, _name, size: asked.append(size))
    large = shutil.copytree(project / "ruined", tmp_path / "large")
    with max(large.glob("*.safetensors")).open("r+b") as shard:
        shard.truncate(11 * 10**9)  # sparse, so it takes no room

    preflight.check_registries(new_run(f"candidates=[fp8, {{name: own, path: '{large}'}}]"))
    assert asked.pop() == 11 * 10**9

    inputs = read_inputs(new_run())
    on_hub = new_run("candidates=[{name: own, path: acme/large}]")
    preflight.check_registries(on_hub)
    assert asked.pop() == inputs.base_files.weights_bytes
    preflight.check_registries(
        on_hub, replace(inputs, prebuilt={"own": Source("acme/large", large)})
    )
    assert asked.pop() == 11 * 10**9

    preflight.check_registries(new_run(), inputs)
    assert not asked


def test_a_crash_in_this_process_has_its_traceback_in_a_log(new_run):
    run = new_run()
    with pytest.raises(EnvironmentFailure, match=r"ZeroDivisionError.*split-crash\.log"):
        run.step("split", [], Verification, lambda _: 1 / 0)
    assert "Traceback" in (run.logs / "split-crash.log").read_text()


def candidates_after(run, error):
    def quantize(*_):
        raise error

    ready = [CandidateReport(name=name, status="ready") for name in ("bf16", "ruined", "fp8")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(single_target, "quantize_candidate", quantize)
        lost = single_target._build_candidate(run, None, ready.pop(), None)
    return [*(BuiltCandidate(report, model=object()) for report in ready), lost]


@pytest.mark.parametrize("error", [Rejected("It holds NaN."), BadInput("It lacks a tensor.")])
def test_a_run_goes_on_without_a_refused_candidate(new_run, without_prefect, error):
    run = new_run()
    assert len(survivors(run, candidates_after(run, error))) == 2
    assert run.report.candidates[-1].cause == str(error)


@pytest.mark.parametrize(
    "error", [EnvironmentFailure("killed"), OSError("killed"), KeyError("killed")]
)
def test_a_crashed_candidate_fails_the_run(new_run, without_prefect, error):
    run = new_run()
    with pytest.raises(EnvironmentFailure, match=r"fp8 failed: .*killed") as raised:
        survivors(run, candidates_after(run, error))
    advised = new_run(shlex.split(str(raised.value).splitlines()[-1])[-1])
    assert advised.recipe.candidates == ("bf16", run.recipe.candidates[-1])


def race_of(run, monkeypatch, rounds, **facts):
    """`rounds` gives each round's name the failure, or None, of each of its candidates."""
    done = [
        SearchRound(
            name=name,
            seconds=0,
            results=[TrialResult(trial=Trial(candidate=e), failure=f) for e, f in failures.items()],
        )
        for name, failures in rounds.items()
    ]
    result = Race(
        rounds=done,
        finalists=done[-1].results if "confirmation 1" in rounds else [],
        winner=TrialResult(trial=Trial(candidate="int8")),
        **facts,
    )
    monkeypatch.setattr(race, "race", lambda *_: result)
    candidates = {
        name: Candidate(name, None, name, None, may_win=name != "bf16", engine="vllm")
        for name in ("bf16", "fp8", "int8")
    }
    engine = Vllm(command=("vllm",), version=VLLM, origin="named")
    context = SearchContext(
        run.recipe, engine, run.target.machine, candidates, [], None, run.store, run.logs
    )
    return race.run_race(run, replace(context, engines={"vllm": engine}))


@pytest.mark.parametrize(
    "rounds",
    [
        {"search 1": {"fp8": "it died", "int8": None}},
        {"search 1": {"fp8": None, "int8": None}, "confirmation 1": {"fp8": "it died"}},
    ],
)
def test_no_candidate_wins_because_a_rivals_server_died(new_run, monkeypatch, rounds):
    with pytest.raises(EnvironmentFailure, match="fp8 failed: it died"):
        race_of(new_run(), monkeypatch, rounds)


def test_the_baseline_and_a_trial_of_flags_may_fail(new_run, monkeypatch):
    rounds = {
        "search 1": {"bf16": "it died", "fp8": None, "int8": None},
        "search 2": {"fp8": "it died"},
    }
    assert race_of(new_run(), monkeypatch, rounds).winner


@pytest.mark.parametrize("content", [b"", b'{"name": "col', b"\xff"])
def test_a_damaged_trigger_record_runs_again(new_run, tmp_path, content):
    report = new_run().report
    once.only_once(tmp_path, "key", lambda: report)
    (record := next(tmp_path.glob("triggers/*.json"))).write_bytes(content)
    assert once.only_once(tmp_path, "key", lambda: report) == report
    assert json.loads(record.read_text())["name"] == "colours"


@pytest.mark.parametrize(("exit_code", "completed"), [(4, False), (0, False), (None, True)])
def test_a_pool_that_failed_gives_no_release(
    new_run, without_prefect, monkeypatch, exit_code, completed
):
    """With no exit code, the only report is that of an earlier run of the same name."""
    run = new_run("target=null", "targets=[{gpu: cpu, pool: first}]")
    record = run.folder.with_name("run-1") / "report.json"
    record.parent.mkdir()

    def write_report(code):
        facts = {"exit_code": code, "manifest": "manifest.json"}
        record.write_text(run.report.model_copy(update=facts).model_dump_json())

    def run_deployment(*_, **__):
        if exit_code is not None:
            write_report(exit_code)
        return SimpleNamespace(state=SimpleNamespace(is_completed=lambda: completed))

    write_report(0)
    monkeypatch.setattr(several_targets, "run_deployment", run_deployment)
    with pytest.raises(EnvironmentFailure, match="first"):
        several_targets.several_targets(run, False)


def test_quantizing_is_keyed_on_the_quantizer_and_not_on_other_code(new_run, monkeypatch):
    run = new_run("candidates=[int8]")
    inputs, (_, model) = read_inputs(run), merge_and_check(run)
    source = CandidateInputs(inputs, model, split_data(run, inputs, model, None), VLLM)
    candidate, used = plan_candidates(run, inputs, pinned_engines(run))[1], {}

    def key(_store, _step, _inputs, kind, make):
        used.update(dependencies(kind) | dependencies(make))
        raise Rejected("Only the key is wanted.")

    monkeypatch.setattr(Store, "key", key)
    with pytest.raises(Rejected):
        quantize_candidate(run, source, candidate)
    assert {"pipeline.steps.quantize", "pipeline.quantize.modifiers", "llmcompressor"} < set(used)
    packages = {name.split(".")[1] for name in used if name.startswith("pipeline.")}
    assert not packages & {"cli", "flows", "report", "registry", "search", "gate", "manifest"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["workload.input_tokens=100000"], "100008 tokens"),
        (["workload.input_tokens=60", "engine.flags.max-model-len=64"], "is 64.*engine.flags"),
        (["workload.output_tokens=null", "workload.trace={trace}"], "90010 tokens"),
    ],
)
def test_a_workload_longer_than_the_context_is_refused_before_the_merge(
    new_run, without_prefect, tmp_path, settings, said
):
    (trace := tmp_path / "trace.csv").write_text("input_length,output_length\n8,8\n90000,10\n")
    run = new_run("target.gpu=A10", *(one.format(trace=trace) for one in settings))
    with pytest.raises(BadInput, match=said):
        single_target.single_target(run, False)
    assert not run.store.root.exists()
