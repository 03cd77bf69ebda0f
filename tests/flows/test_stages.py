"""Damage and crashes in a run's stages, called in this process on the tiny model."""

import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pipeline.checkpoint.source import Source
from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.flows import once
from pipeline.flows import several_targets as pools
from pipeline.flows import single_target as line
from pipeline.merge import Verification
from pipeline.recipe import load_recipe
from pipeline.report import CandidateReport
from pipeline.search import Race
from pipeline.search.results import SearchRound, Trial, TrialResult
from pipeline.steps import finish, inputs, tuned
from pipeline.steps.candidates import BuiltCandidate
from pipeline.steps.run import Run

VLLM = "0.32.0"


@pytest.fixture
def new_run(project, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "apart", lambda _run, _name, step, *args: step(*args))
    return lambda *settings: Run(load_recipe(project / "recipe.yaml", settings), tmp_path, "run")


@pytest.fixture
def without_prefect(monkeypatch):
    def as_task(_name, work):
        work.submit = lambda: SimpleNamespace(result=work)
        return work

    monkeypatch.setattr(line, "as_task", as_task)
    monkeypatch.setattr(pools, "as_task", as_task)


def merge_and_check(run):
    given = inputs.gather(run)
    merge = tuned.merged(run, given)
    return merge, tuned.checked(run, given, merge, VLLM)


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


def test_verification_is_keyed_on_the_merged_bytes(new_run, monkeypatch):
    run, calls = new_run(), []
    merge, model = merge_and_check(run)
    given = inputs.gather(run)
    corpus = tuned.corpus_of(run, given, model, None)

    def verify(*_):
        calls.append(1)
        return Verification(kl=0, effect_kl=1)

    monkeypatch.setattr(tuned, "verify_merge", verify)
    other = type(merge)(merge.key, merge.folder, merge.result, False, {})
    for stored, expected in ((merge, 1), (merge, 1), (other, 2)):
        tuned.verified(run, given, stored, corpus)
        assert len(calls) == expected


def test_registries_are_asked_about_the_largest_file(new_run, project, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(inputs, "check_access", lambda _target, _name, size: asked.append(size))
    large = shutil.copytree(project / "ruined", tmp_path / "large")
    with max(large.glob("*.safetensors")).open("r+b") as shard:
        shard.truncate(11 * 10**9)  # sparse, so it takes no room

    inputs.check_registries(new_run(f"candidates=[fp8, {{name: own, path: '{large}'}}]"))
    assert asked.pop() == 11 * 10**9

    given = inputs.gather(new_run())
    on_hub = new_run("candidates=[{name: own, path: acme/large}]")
    inputs.check_registries(on_hub)
    assert asked.pop() == given.base_files.weights_bytes
    inputs.check_registries(on_hub, replace(given, prebuilt={"own": Source("acme/large", large)}))
    assert asked.pop() == 11 * 10**9

    inputs.check_registries(new_run(), given)
    assert not asked


def test_a_crash_in_this_process_has_its_traceback_in_a_log(new_run):
    run = new_run()
    with pytest.raises(EnvironmentFailure, match=r"ZeroDivisionError.*split-crash\.log"):
        run.step("split", [], Verification, lambda _: 1 / 0)
    assert "Traceback" in (run.logs / "split-crash.log").read_text()


def candidates_after(run, error):
    def make(_):
        raise error

    ready = [CandidateReport(name=name, status="ready") for name in ("bf16", "ruined", "fp8")]
    lost = line._candidate(SimpleNamespace(run=run, make=make), ready.pop(), None)
    return [*(BuiltCandidate(report, model=object()) for report in ready), lost]


@pytest.mark.parametrize("error", [Rejected("It holds NaN."), BadInput("It lacks a tensor.")])
def test_a_run_goes_on_without_a_refused_candidate(new_run, without_prefect, error):
    run = new_run()
    assert len(finish.survivors(run, candidates_after(run, error))) == 2
    assert run.report.candidates[-1].cause == str(error)


@pytest.mark.parametrize(
    "error", [EnvironmentFailure("killed"), OSError("killed"), KeyError("killed")]
)
def test_a_crashed_candidate_fails_the_run(new_run, without_prefect, error):
    run = new_run()
    with pytest.raises(EnvironmentFailure, match=r"fp8 failed: .*killed") as raised:
        finish.survivors(run, candidates_after(run, error))
    advised = new_run(shlex.split(str(raised.value).splitlines()[-1])[-1])
    assert advised.recipe.candidates == ("bf16", run.recipe.candidates[-1])


def race_of(run, monkeypatch, heats, **facts):
    """`heats` gives each heat's name the failure, or None, of each of its candidates."""
    made = [
        SearchRound(
            name=name,
            seconds=0,
            outcomes=[TrialResult(trial=Trial(entry=e), failure=f) for e, f in failures.items()],
        )
        for name, failures in heats.items()
    ]
    result = Race(
        heats=made,
        finalists=made[-1].results if "confirm fp8" in heats else [],
        winner=TrialResult(trial=Trial(entry="int8")),
        **facts,
    )
    monkeypatch.setattr(finish, "race", lambda *_: result)
    entries = {name: SimpleNamespace(may_win=name != "bf16") for name in ("bf16", "fp8", "int8")}
    return finish.raced(run, SimpleNamespace(candidates=entries))


@pytest.mark.parametrize(
    "heats",
    [
        {"heat 1": {"fp8": "it died", "int8": None}},
        {"heat 1": {"fp8": None, "int8": None}, "confirm fp8": {"fp8": "it died"}},
    ],
)
def test_no_candidate_wins_because_a_rivals_server_died(new_run, monkeypatch, heats):
    with pytest.raises(EnvironmentFailure, match="fp8 failed: it died"):
        race_of(new_run(), monkeypatch, heats)


def test_the_baseline_and_a_trial_of_flags_may_fail(new_run, monkeypatch):
    heats = {"heat 1": {"bf16": "it died", "fp8": None, "int8": None}, "heat 2": {"fp8": "it died"}}
    assert race_of(new_run(), monkeypatch, heats).winner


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
    monkeypatch.setattr(pools, "run_deployment", run_deployment)
    with pytest.raises(EnvironmentFailure, match="first"):
        pools.several_targets(run, False)
