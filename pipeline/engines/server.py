"""Running servers. `start_servers` is the one way to start them."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from pipeline.engines.client import Endpoint
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.protocol import Engine, Startup
from pipeline.errors import EnvironmentFailure
from pipeline.runtime import progress
from pipeline.runtime.cache import cache_folder
from pipeline.runtime.ports import LOOPBACK, reserved_port
from pipeline.runtime.supervised_process import SupervisedProcess

START_SECONDS = 1800
DYING_SECONDS = 10
IDLE_POLL_SECONDS, MOST_IDLE_POLLS = 0.05, 40


def server_log(purpose: str) -> Path:
    """A new log file in the user's cache, for a server that belongs to no run."""
    (folder := cache_folder() / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        prefix=f"{purpose}-", suffix=".log", dir=folder, delete=False
    ) as log:
        return Path(log.name)


def _require_free(host: str, port: int) -> None:
    """Two engines can share a port without a word, and they then split the requests."""
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise EnvironmentFailure(
            f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port."
        ) from None


class Server:
    """One engine process. With no `host` it is one for measuring: private, on loopback."""

    def __init__(
        self, engine: Engine, launch: LaunchSpec, log: Path, host: str | None = None, port: int = 0
    ) -> None:
        private, host = host is None, host or LOOPBACK
        self._reservation = ExitStack()
        if port:
            _require_free(host, port)
        else:
            port = self._reservation.enter_context(reserved_port())
        command = engine.server_command(launch, host, port, private)
        reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        address = f"[{reachable}]" if ":" in reachable else reachable
        self.engine, self.launch = engine, launch
        self.endpoint = Endpoint(
            f"http://{address}:{port}",
            launch.served_name,
            command.env.get(engine.api_key_variable),
            engine.dialect,
            launch.model,
            loopback_only=host == LOOPBACK,
        )
        self.startup, self.version = Startup(), engine.version  # filled in once it is ready
        self.start_failure: EnvironmentFailure | None = None
        self.started = time.monotonic()
        self.process = SupervisedProcess(command.argv, command.env, log)

    @property
    def is_running(self) -> bool:
        return self.process.guard.poll() is None

    def death(self, when: str) -> EnvironmentFailure:
        cause = self.engine.failure_cause(self.process.output())
        if self.process.guard.returncode == 137:
            cause = "it was killed, which mostly means that memory ran out"
        return EnvironmentFailure(f"{self.engine.title} {when}: {cause} (log: {self.process.log})")

    def explain(self, failure: EnvironmentFailure) -> EnvironmentFailure:
        """A failed request says little. If the server is dying, its log says why."""
        with suppress(subprocess.TimeoutExpired):
            self.process.guard.wait(DYING_SECONDS)
        if self.is_running:
            return EnvironmentFailure(f"{failure} (log: {self.process.log})")
        return self.death("died under load")

    def _connect(self) -> Endpoint | None:
        try:
            return self.engine.connect(self.endpoint, self.launch)
        except EnvironmentFailure as error:
            raise EnvironmentFailure(f"{error} (log: {self.process.log})") from None

    def wait_ready(self, timeout: float) -> Startup:
        title, key = self.engine.title, self.engine.api_key_variable
        while not (endpoint := self._connect()):
            if not self.is_running:
                raise self.death("did not start")
            if time.monotonic() - self.started > timeout:
                raise EnvironmentFailure(
                    f"{title} was not ready after {timeout:.0f} s. Raise engine.start_timeout_s "
                    f"if it is only slow (log: {self.process.log})"
                )
            time.sleep(0.25)
        self.endpoint, self.version = endpoint, self.engine.served_version(endpoint)
        if self.endpoint.api_key and not self.endpoint.requires_key():
            self.stop()
            raise EnvironmentFailure(
                f"{key} is set, but {title} did not refuse a request without the key, so it "
                "was stopped. Make the engine's command pass the variable on, as "
                f"`docker run -e {key}` and `sudo --preserve-env` do."
            )
        self.startup = self.engine.read_startup(self.process.output())
        return self.startup

    def wait_idle(self) -> None:
        """An engine's workers may spin for a second after their last step, slowing a neighbour."""
        with suppress(psutil.Error):
            processes = psutil.Process(self.process.guard.pid).children(recursive=True)

            def cpu_seconds() -> float:
                return sum(sum(one.cpu_times()[:2]) for one in processes)

            for _ in range(MOST_IDLE_POLLS):
                before = cpu_seconds()
                time.sleep(IDLE_POLL_SECONDS)
                if cpu_seconds() - before < IDLE_POLL_SECONDS / 4:
                    return

    def stop(self) -> None:
        self.process.stop()
        self._reservation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


@contextmanager
def start_servers(
    launches: Sequence[tuple[Engine, LaunchSpec, Path]],
    timeout: float = START_SECONDS,
    *,
    host: str | None = None,
    port: int = 0,
    keep_going: bool = False,
) -> Iterator[list[Server]]:
    """Starts the servers together, each with its log, and yields them once all are ready.

    With `keep_going`, one that can't start has its `start_failure` set, and nothing is raised.
    """
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(*launch, host, port)) for launch in launches]
        for server in servers:
            stack.callback(server.process.release)  # so that they all shut down at once
        for server in servers:
            try:
                server.wait_ready(timeout)
            except EnvironmentFailure as error:
                if not keep_going:
                    raise
                server.start_failure = error
                server.stop()
        for server in servers:
            if host and server.endpoint.model != server.launch.served_name:
                progress.log.warning("Clients must ask for the model %s.", server.endpoint.model)
        yield servers
