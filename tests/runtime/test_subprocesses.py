import os
import time

import psutil
import pytest

from pipeline.errors import EnvironmentFailure
from pipeline.runtime.subprocesses import Children


@pytest.fixture
def children():
    yield (made := Children())
    made.stop()


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Waits for the import of `telling`, and gives the process that made it."""
    mark = tmp_path / "pid"
    (tmp_path / "telling.py").write_text(f"import os\nos.symlink(str(os.getpid()), {str(mark)!r})")
    monkeypatch.syspath_prepend(tmp_path)

    def wait():
        deadline = time.monotonic() + 60
        while not mark.is_symlink() and time.monotonic() < deadline:
            time.sleep(0.05)
        return int(mark.readlink().name)

    return wait


def test_a_process_started_ahead_imports_first_and_takes_one_step(children, imported, tmp_path):
    children.start_ahead(log := tmp_path / "step.log", ["telling"])
    early = imported()
    assert children.call(tmp_path / "other.log", os.getpid) != early
    assert children.call(log, os.getpid) == early
    assert children.call(log, os.getpid) != early


@pytest.mark.parametrize("end", [Children.dismiss_waiting, Children.stop])
def test_one_that_gets_no_step_leaves_nothing(children, imported, tmp_path, end):
    children.start_ahead(log := tmp_path / "step.log", ["telling"])
    early = imported()
    end(children)
    assert not psutil.pid_exists(early)
    assert not log.exists()


def test_a_failed_import_is_the_steps_failure(children, tmp_path):
    children.start_ahead(log := tmp_path / "step.log", ["no_such_module"])
    with pytest.raises(EnvironmentFailure, match="No module named 'no_such_module'"):
        children.call(log, os.getpid)
