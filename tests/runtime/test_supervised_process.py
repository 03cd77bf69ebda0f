"""Stopping a command that takes its time to end."""

import os
import signal
import sys
import time

import pytest

from pipeline.runtime.supervised_process import SHORT_GRACE_SECONDS, SupervisedProcess

SLOW_TO_END = f"""
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep({SHORT_GRACE_SECONDS + 2}), sys.exit(0)))
print("ready", flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize(("hurry", "code"), [(False, 0), (True, 128 + signal.SIGKILL)])
def test_only_a_hurried_stop_cuts_its_shutdown_short(hurry, code, tmp_path):
    command = [sys.executable, "-c", SLOW_TO_END]
    with SupervisedProcess(command, os.environ, tmp_path / "log") as process:
        while process.guard.poll() is None and "ready" not in process.output():
            time.sleep(0.05)
        process.stop(hurry)
    assert process.guard.returncode == code
