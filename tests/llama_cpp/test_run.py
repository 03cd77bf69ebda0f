"""One whole run in real llama.cpp, and its release pulled, served, scored and rendered."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from pipeline.checkpoint.gguf_file import read_gguf
from pipeline.demo.show import GENERAL_TEXT
from pipeline.manifest import open_release
from pipeline.manifest.serve import serve
from tests import tiny

pytestmark = pytest.mark.slow

RECIPE = {
    "name": "colours",
    "base": "merged",
    "data": "chats.jsonl",
    "engines": ["llama.cpp"],
    "candidates": ["gguf-q4_k_m"],
    "calibration": {"samples": 4, "length": 64, "general_data": "general.txt"},
    "quality": {"samples": 8, "length": 64, "generations": 4, "generation_tokens": 32},
    "evaluation": {"samples": 8},
    "workload": {"objective": "throughput", "concurrency": 2, "output_tokens": 16},  # past the end
    "target": {"gpu": "cpu"},
    "tuning": {"flags": False, "probe_s": 0.3, "rounds": 2, "starts": 1},
    "publish": ["registry"],
}


@pytest.fixture(scope="module")
def project(fine_tune, merged, tmp_path_factory):
    folder = shutil.copytree(fine_tune, tmp_path_factory.mktemp("llama.cpp") / "my project")
    shutil.copyfile(GENERAL_TEXT, folder / "general.txt")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return folder


@pytest.fixture(scope="module")
def report(project, tuneship):
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    return tuneship("run", "recipe.yaml", "--json", cwd=project, env=env).json


@pytest.fixture(scope="module")
def pulled(project, report, tuneship, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere") / "release"
    tuneship("pull", project / "registry/colours", "--out", folder)
    return folder


def test_the_run_measures_drift_on_the_stored_values(report):
    assert report["winner"] == "gguf-q4_k_m"
    drift = {one["name"]: one["drift"]["held_out"]["kl_mean"] for one in report["candidates"]}
    assert drift["gguf-bf16"] < 1e-6 < drift["gguf-q4_k_m"]
    assert "gguf-type-fallback" in {found["rule"] for found in report["findings"]}


def test_what_the_candidates_share_is_said_once(report):
    assert [one["name"] for one in report["steps"]].count("quantize gguf-bf16") == 1
    rules = [found["rule"] for found in report["findings"]]
    assert rules.count("gguf-not-read") == rules.count("vllm-rules-skipped") == 1


def test_the_file_used_an_importance_matrix_and_names_no_local_path(pulled, project):
    metadata = read_gguf(next(pulled.glob("*/model.gguf"))).metadata
    assert metadata["quantize.imatrix.chunks_count"] > 1
    assert project.parent.name not in json.dumps(metadata)
    assert not any(str(value).startswith("/") for value in metadata.values())


def test_the_pulled_release_is_served_behind_a_key(pulled, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "open-sesame")
    question, _ = tiny.conversations()[0]
    with serve(open_release(pulled), tmp_path / "log", port=0) as server:
        assert server.endpoint.requires_key()
        assert server.endpoint.chat(question["content"], 32).startswith("Name the colour by the")
    assert "open-sesame" not in (tmp_path / "log").read_text()


def test_eval_chooses_llama_cpp_for_a_lone_gguf_file(pulled, project, tuneship_here, tmp_path):
    file = shutil.copyfile(next(pulled.glob("*/model.gguf")), tmp_path / "colours-Q4_K_M.gguf")
    data = project / "chats.jsonl"
    assert tuneship_here("eval", file, "--data", data, "--samples", 8, "--json").json["score"] > 0.6


def test_the_release_renders_for_a_shell_and_for_ollama(pulled, tuneship_here):
    script = tuneship_here("render", pulled, "--to", "shell").stdout
    words = shlex.split(script.splitlines()[-1])
    assert Path(words[words.index("--model") + 1]).is_file()
    modelfile = tuneship_here("render", pulled, "--to", "ollama").stdout
    assert 'PARAMETER stop "<|im_end|>"' in modelfile
    assert "{{ else }}<|im_start|>user\n{{ end }}" in modelfile
