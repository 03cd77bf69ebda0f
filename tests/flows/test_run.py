"""The whole flow, through real Prefect and real vLLM."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from pipeline.engines.client import Endpoint
from pipeline.manifest import load_manifest
from tests import tiny
from tests.adapters import rewrite
from tests.flows.conftest import FOUR_BITS
from tests.servers import until

ELSEWHERE = ["--set", "target.gpu=A10", "--set", f"candidates=[{FOUR_BITS[-1]}]"]


def worked(report):
    return {step["name"].split()[0] for step in report["steps"] if not step["cached"]}


def test_every_candidate_has_its_result(shipped):
    causes = {one["name"]: (one["status"], one["cause"]) for one in shipped["candidates"]}
    assert causes["fp8-static"][0] == "skipped" and "On a CPU" in causes["fp8-static"][1]
    assert causes["ruined"][0] == "rejected" and "KL" in causes["ruined"][1]
    raced = {one["trial"]["entry"]: one for one in shipped["race"]["heats"][0]["outcomes"]}
    assert set(raced) == {"bf16", *FOUR_BITS}
    for one in raced.values():
        assert one["served"]["top1"] > 0.85 and one["served"]["stopped"] == 4
        assert one["measured"]["figures"]["ttft"]["p50"]["value"] > 0
    assert not [one for one in shipped["findings"] if one["rule"] == "unplanned-kernel"]


def test_the_winner_is_published_with_its_evidence(shipped, project):
    manifest, path = load_manifest(shipped["manifest"]), Path(shipped["manifest"])
    assert path == project / "artifacts/registry/colours/v1/manifest.json"
    assert manifest.profiles[0].weights == shipped["winner"] in FOUR_BITS
    assert manifest.profiles[0].baseline and manifest.lineage.merge_kl < 0.002
    (profile,) = manifest.profiles
    assert profile.engine == "vllm" and profile.engine_tested and profile.host_cpu
    assert profile.quality.max_kl == 0.1 and manifest.created_at == profile.measured_at
    # The tiny model learns the tuned wording, but not which thing to name in it.
    assert profile.accuracy.samples == 16 and profile.accuracy.score > 0.7
    assert abs(profile.accuracy.score - profile.accuracy.comparison.reference_score) < 0.05
    assert profile.accuracy.comparison.outcome == "undecided"  # too few rows to tell
    assert {"accuracy-undecided", "maybe-trained-on"} <= {f["rule"] for f in shipped["findings"]}
    assert str(project.parent) not in path.read_text() and "Name the" not in path.read_text()
    page = Path(shipped["report"]).read_text()
    assert f"{shipped['winner']} won" in page and "<svg" in page and "<script" not in page


def test_the_same_run_again_does_no_work(shipped, project, prefect, tuneship):
    again = tuneship("run", "recipe.yaml", "--json", cwd=project, env=prefect).json
    assert worked(again) == {"read", "find", "publish"}
    assert again["manifest"] == shipped["manifest"] and not again["published"][0]["new"]


def test_a_new_slo_on_another_gpu_requantizes_nothing(shipped, project, prefect, tuneship):
    words = ["run", "recipe.yaml", "--json", *ELSEWHERE, "--set", "workload.slo.ttft_ms=100"]
    report = tuneship(*words, cwd=project, env=prefect).json
    assert not worked(report) & {"merge", "quantize", "drift"}
    assert report["status"] == "prepared" and not report["published"]
    assert report["next_command"].startswith("tuneship run recipe.yaml")


def test_a_retrained_adapter_redoes_everything_and_may_fail(
    shipped, project, prefect, tuneship, tmp_path
):
    copy = shutil.copytree(project, tmp_path / "project")
    rewrite(copy / "adapter", lambda tensors: {k: 1.01 * t for k, t in tensors.items()})
    strict = ["--set", "quality.max_kl=1e-12", "--set", f"candidates=[{FOUR_BITS[-1]}]"]
    report = tuneship("run", "recipe.yaml", "--json", *strict, cwd=copy, env=prefect, code=1).json
    assert worked(report) >= {"merge", "check", "verify", "quantize", "drift"}
    assert report["winner"] is None and f"{FOUR_BITS[-1]}: mean KL" in report["why"]
    assert not (copy / "artifacts/registry/colours/v2").exists()


def test_a_pulled_release_serves_the_fine_tune(shipped, project, tuneship, tmp_path):
    tuneship("pull", "colours", "--out", tmp_path / "pulled", cwd=project)
    command = [sys.executable, "-m", "pipeline", "serve", tmp_path / "pulled", "--port", "0"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, text=True) as serving:
        try:
            url = json.loads("".join(iter(serving.stdout.readline, "}\n")) + "}")["url"]
            question, answer = tiny.conversations(tiny.TUNED_ANSWER)[7]
            said = Endpoint(url.removesuffix("/v1"), "colours").chat(question["content"], 40)
            assert said.split()[:5] == answer["content"].split()[:5]

            load = ["--input-tokens", 32, "--output-tokens", 4, "--probe-s", 0.3, "--rounds", 2]
            figures = tuneship("bench", url, *load, "--json").json["measured"]["figures"]
            assert figures["requests"] >= 8 and figures["server"]["prefix_hit_share"] == 0

            port = url.split(":")[2].removesuffix("/v1")
            taken = tuneship("serve", shipped["manifest"], "--port", port, code=4)
            assert "Choose another --port" in taken.stderr
            started = psutil.Process(serving.pid).children(recursive=True)
        finally:
            serving.kill()
    assert len(started) >= 2
    until(lambda: not [p for p in started if p.is_running() and p.status() != "zombie"], 60)


def test_the_gate_measures_both_again(shipped, project, tuneship):
    words = ["colours", "--baseline", "colours", "--measure", "--rounds", 4, "--probe-s", 0.3]
    limits = ["--limit", "throughput=1e9", "--json"]
    result = tuneship("gate", *words, *limits, cwd=project, code=1).json
    assert result["evidence"] == "measured"
    (limit,) = (one for one in result["checks"] if "throughput >=" in one["name"])
    assert limit["outcome"] == "fail"
