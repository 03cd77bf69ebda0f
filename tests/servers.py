"""Real servers on loopback, which end with the tests."""

import os
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.tether import Tethered

BIN = Path(sys.executable).parent
QUIET = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return found


@contextmanager
def running(command, health, log, **env):
    path = {"PATH": os.pathsep.join([str(BIN), os.environ["PATH"]])}
    with Tethered([*map(str, command)], os.environ | QUIET | path | env, log) as process:

        def healthy():
            assert process.guard.poll() is None, process.output()
            with suppress(OSError):
                return urllib.request.urlopen(health, timeout=5)

        if health:
            until(healthy)
        yield process
