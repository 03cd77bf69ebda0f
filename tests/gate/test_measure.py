"""`gate --measure` from end to end, on stand-in engines whose speed is set."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.bench.requests import Request, lengths_of
from pipeline.bench.stats import Estimate
from pipeline.data.corpus import Row
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.gate import gate
from pipeline.gate.requests import SharedRequests
from pipeline.manifest import write_release
from pipeline.recipe import Workload
from pipeline.runtime.files import digest_files, files_in
from pipeline.runtime.hardware import this_machine
from tests import tiny
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in
from tests.stand_in_engine import VERSION, stand_in

pytestmark = pytest.mark.usefixtures("idle_device")
LENGTHS = lengths_of([Request(prompt=[1] * 8, output_tokens=2)])


def releases(folder, workload, **recorded):
    facts = {"workload": workload, "lengths": LENGTHS, "machine": this_machine(), **recorded}
    return [release_in(folder / name, seed, **facts).path for seed, name in enumerate("ab")]


@pytest.mark.parametrize(("token_ms", "outcome", "code"), [(100, "pass", 0), (130, "fail", 1)])
def test_an_engine_upgrade_passes_only_if_it_is_as_fast(
    token_ms, outcome, code, tmp_path, tuneship_here
):
    new, old = releases(tmp_path, Workload(objective="latency"))
    upgraded = stand_in(tmp_path / "upgraded", {"": {"token_ms": token_ms}})
    current = stand_in(tmp_path / "current", {"": {"token_ms": 100}})
    script = Path(upgraded.command)
    version = '[ "$1" = --version ] && echo 0.33.0+cpu && exit\nexec '
    script.write_text(script.read_text().replace("exec ", version))

    words = ["--baseline", old, "--measure", "--rounds", 4, "--probe-s", 0.01, "--json"]
    words += ["--engine", upgraded.command, "--baseline-engine", current.command]
    result = tuneship_here("gate", new, *words, code=code).json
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


def test_other_lengths_and_loads_do_not_stop_a_measuring_gate(tmp_path):
    new, _ = releases(tmp_path, Workload(objective="latency"), request_kind="chat")
    old = release_in(tmp_path / "old", 2, machine=this_machine()).path
    slow, fast = (stand_in(tmp_path / str(ms), {"": {"token_ms": ms}}) for ms in (100, 10))
    engines = {"engine": [slow.command], "baseline_engine": [fast.command]}
    result = gate(new, baseline=old, measure=True, rounds=4, probe_s=0.01, **engines)
    assert [(one.outcome, "e2e.mean" in one.name) for one in result.checks] == [("fail", True)]


def with_tokenizer(folder, seed):
    """A release with no accuracy, as in format 1."""
    workload = Workload(objective="throughput", concurrency=2, input_tokens=8)
    plain = release_in(
        folder.with_suffix(".plain"), seed, machine=this_machine(), workload=workload
    )
    (weights := folder.with_suffix(".weights")).mkdir()
    (weights / "model.safetensors").write_text(str(seed))
    (weights / "config.json").write_text("{}")
    tiny.save_tokenizer(weights)
    files = {"files": digest_files(weights, files_in(weights))}
    changes = {"weights": {"bf16": plain.manifest.weights["bf16"].model_copy(update=files)}}
    return write_release(plain.manifest.model_copy(update=changes), {"bf16": weights}, folder).path


@pytest.mark.parametrize(
    ("answer", "failed"),
    [("The sky is red.", "accuracy"), ("The sky is blue." + " Truly." * 12, "e2e.mean")],
    ids=["wrong", "rambling"],
)
def test_both_are_timed_and_scored_on_the_users_rows(answer, failed, tmp_path, tuneship_here):
    rows = [{"ask": f"What colour is sky {n}?", "want": "The sky is blue."} for n in range(30)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours = stand_in(tmp_path / "ours", {"": {"answers": {"sky": answer}, "token_ms": 10}})
    right = {"sky": "The sky is blue."}
    theirs = stand_in(tmp_path / "theirs", {"": {"answers": right, "token_ms": 10}})
    words = [with_tokenizer(tmp_path / "new", 1), "--baseline", with_tokenizer(tmp_path / "old", 2)]
    words += ["--measure", "--rounds", 3, "--probe-s", 0.05, "--json", "--data", data]
    words += ["--scorer", "contains", "--samples", 20]
    words += ["--column", "prompt=ask", "--column", "answer=want"]
    words += ["--engine", ours.command, "--baseline-engine", theirs.command]
    result = tuneship_here("gate", *words, code=1).json
    assert any(failed in one["name"] and one["outcome"] == "fail" for one in result["checks"])
    (accuracy,) = result["accuracy"]
    assert (accuracy["score"], accuracy["shared_rows"]) == (failed != "accuracy", 20)
    assert accuracy["comparison"]["reference_score"] == 1
    assert "sky" not in json.dumps(result)


def test_a_baseline_without_a_tool_parser_is_named():
    def refuse(path, _body):
        raise EnvironmentFailure(f"{path} answered 400: tool choice needs a parser")

    servers = [
        SimpleNamespace(endpoint=SimpleNamespace(model="bot", request=request))
        for request in (lambda *_: "{}", refuse)
    ]
    row = Row(tokens=[1], prompt_length=1, request={"messages": [], "tools": [{}]})
    with pytest.raises(BadInput, match="The baseline refuses requests with tools"):
        SharedRequests([], with_tools=row).refuse_servers_without_tools(servers)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"data": "rows.jsonl"}, "needs --measure"),
        ({"scorer": "exact", "measure": True}, "need --measure and --data"),
        ({"data": "", "measure": True}, "is empty"),
        ({"data": "rows.jsonl", "measure": True, "scorer": "exakt"}, "Did you mean exact"),
        ({"data": "rows.jsonl", "measure": True, "columns": {"promt": "ask"}}, "promt"),
    ],
)
def test_data_options_are_checked_before_a_server_starts(options, said, production):
    with pytest.raises(BadInput, match=said):
        gate(production, baseline=production, **options)
