"""Real servers on loopback, which end with the tests."""

import os
import select
import socket
import socketserver
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pipeline.runtime.supervised_process import SupervisedProcess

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


def marked(mark):
    """Every process that a run started has its environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("TEST_MARK") == mark)
    return found


@contextmanager
def running(command, health, log, **env):
    path = {"PATH": os.pathsep.join([str(BIN), os.environ["PATH"]])}
    with SupervisedProcess([*map(str, command)], os.environ | QUIET | path | env, log) as process:

        def healthy():
            assert process.guard.poll() is None, process.output()
            with suppress(OSError):
                return urllib.request.urlopen(health, timeout=5)

        if health:
            until(healthy)
        yield process


@contextmanager
def dropping(host, after):
    """A way to `host` that hangs up on each connection once it has carried so many bytes."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(tuple(host.split(":"))) as far:
                other, carried = {self.request: far, far: self.request}, 0
                while carried < after:
                    ready = select.select(list(other), [], [])[0][0]
                    if not (data := ready.recv(4096)):
                        return
                    other[ready].sendall(data)
                    carried += len(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()
