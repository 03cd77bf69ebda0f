import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.shape import SEVEN_B
from pipeline.cli import app
from pipeline.runtime import progress
from tests import tiny

SHARED = Path(__file__).parents[2] / "shared" / "data"
# Fixtures that start a real server or train a model.
SLOW_FIXTURES = {"fine_tune", "prefect", "mlflow_server", "oci_server"}
SLOW_TARGETS = {"mlflow", "oci"}  # the `target` fixture starts their servers as it runs
# Their tests start servers, trainers or other environments themselves.
SLOW_PATHS = ["flows/test_triggers.py", "interop", "registry/test_oci.py", "test_callback.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test-fast`")
    config.addinivalue_line("markers", "vllm: needs real vLLM, so `make test` runs it alone")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        if "shipped" in item.fixturenames:
            item.add_marker(pytest.mark.vllm)
        if (
            item.get_closest_marker("vllm")
            or SLOW_FIXTURES.intersection(item.fixturenames)
            or str(target) in SLOW_TARGETS
            or any(item.path.is_relative_to(Path(__file__).parent / one) for one in SLOW_PATHS)
        ):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def reference_data():
    """Public model configs and tables from vLLM's own code. They are not in the repository."""
    if not SHARED.is_dir():
        pytest.skip("no reference data beside this checkout")
    return SHARED


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """An untrained model. Tests that change it take a copy."""
    return tiny.make(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def fine_tune(tmp_path_factory):
    """A folder with a trained base, an adapter and chats.jsonl."""
    return tiny.make_fine_tune(tmp_path_factory.mktemp("fine tune"))


@pytest.fixture(scope="session")
def merged(fine_tune):
    from pipeline.merge import merge

    merge([fine_tune / "adapter"], fine_tune / "merged")
    return fine_tune / "merged"


class Finished(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(scope="session")
def tuneship():
    """Runs the command as a user would."""

    def run(*words, code=0, **options):
        command = [sys.executable, "-m", "pipeline", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return Finished(command, done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def tuneship_here(monkeypatch):
    """Runs the command in this process, which spares a new one the import of torch."""

    def run(*words, code=0, cwd="."):
        words, level = [*map(str, words)], progress.log.level
        with monkeypatch.context() as restored:
            restored.chdir(cwd)
            # The command takes the log for its display.
            restored.setattr(progress.log, "propagate", progress.log.propagate)
            done = CliRunner().invoke(app, words, catch_exceptions=False)
        progress.log.setLevel(level)
        assert done.exit_code == code, done.output
        assert "Traceback" not in done.stderr
        return Finished(words, done.exit_code, done.stdout, done.stderr)

    return run


@pytest.fixture
def idle_device(tmp_path, monkeypatch):
    """A stand-in engine's speed is set, so it waits neither for the device nor for its lock."""
    monkeypatch.setenv("TUNESHIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pipeline.runtime.device_lock.other_users", lambda _: None)


@pytest.fixture
def seven_b(tmp_path):
    """Writes a folder with only the config of Qwen2.5-7B, changed as asked."""

    def write(**changes):
        (folder := tmp_path / "7b").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SEVEN_B | changes))
        return folder

    return write
