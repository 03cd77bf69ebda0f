"""One whole run on a tiny fine-tune, which most of these tests start from."""

import os
import shutil
from types import SimpleNamespace

import pytest
import yaml

from pipeline.flows import single_target, tasks
from pipeline.runtime.hardware import local_cpu
from pipeline.runtime.ports import free_port
from pipeline.steps.run import Run
from tests import tiny
from tests.servers import BIN, running

FOUR_BITS = ["awq", "gptq"] if local_cpu().avx512 else ["int8"]
RECIPE = {
    "name": "colours",
    "base": "base",
    "adapters": ["adapter"],
    "data": "chats.jsonl",
    "candidates": [*FOUR_BITS, "fp8-static", {"name": "ruined", "path": "ruined"}],
    "format": "native",
    "calibration": {"samples": 4, "length": 64},
    "quality": {"samples": 8, "length": 64, "generations": 4, "generation_tokens": 32},
    "evaluation": {"samples": 16},
    "workload": {"objective": "throughput", "output_tokens": 8},
    "target": {"gpu": "cpu"},
    "tuning": {"flags": False, "probe_s": 0.3, "rounds": 2, "starts": 1},
    "ignore": ["device-busy"],  # so that rounds are cached on a machine that has other work
}


@pytest.fixture(scope="package")
def project(fine_tune, merged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows") / "my project"
    shutil.copytree(fine_tune, folder)
    tiny.corrupt(shutil.copytree(merged, folder / "ruined"), "down_proj.weight")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return folder


@pytest.fixture(scope="package")
def shipped(project, tuneship):
    """The report of a run on the embedded Prefect server."""
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    return tuneship("run", "recipe.yaml", "--json", cwd=project, env=env).json


@pytest.fixture(scope="package")
def prefect(tmp_path_factory):
    """The environment for a real Prefect server, which also spares each run its own."""
    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    env = {"PREFECT_HOME": str(home), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    command = [BIN / "prefect", "server", "start", "--no-ui", "--port", port]
    with running(command, f"{env['PREFECT_API_URL']}/health", home / "log", **env):
        yield os.environ | env


@pytest.fixture
def without_prefect(monkeypatch):
    def as_task(_name, work, retried=False):
        def submit(**_):
            done = work()
            return SimpleNamespace(result=lambda: done)

        work.submit = submit
        return work

    monkeypatch.setattr(single_target, "as_task", as_task)
    monkeypatch.setattr(tasks, "as_task", as_task)
    monkeypatch.setattr(Run, "run_in_subprocess", lambda _run, _name, step, *args: step(*args))
