"""One running vLLM server."""

import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from pipeline.engines import container
from pipeline.engines.client import Endpoint
from pipeline.engines.vllm.find import Engine
from pipeline.engines.vllm.flags import arguments
from pipeline.engines.vllm.logs import Startup, failure_cause, read_startup
from pipeline.errors import EnvironmentFailure
from pipeline.runtime.hardware import gpu_ids, gpu_variables
from pipeline.runtime.supervised_process import SupervisedProcess, free_port

LOOPBACK = "127.0.0.1"
DYING_SECONDS = 10
GLANCE_SECONDS, MOST_GLANCES = 0.05, 40
UNLESS_SET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class Launch:
    model: Path
    name: str
    flags: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)


def _claimable(host: str, port: int) -> int:
    """vLLM shares a port with another vLLM without a word, and they then split the requests."""
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise EnvironmentFailure(
            f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port."
        ) from None
    return port


def _environment(engine: Engine, launch: Launch, private: bool) -> tuple[dict[str, str], set[str]]:
    """The server's variables, and the names of those that a container must be handed."""
    inherited = UNLESS_SET | engine.environment()
    ours = {**launch.env, "VLLM_LOGGING_COLOR": "0"}
    ours |= engine.toolchain.fallback_env(inherited | ours)
    ours |= gpu_variables(inherited | ours)
    if private:
        ours["VLLM_LOGGING_LEVEL"] = "INFO"
    env = inherited | ours
    if private:
        env.pop("VLLM_API_KEY", None)
    if container.takes_variables(engine.command) and "CUDA_VISIBLE_DEVICES" in env:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids(env))  # a container numbers GPUs anew
    return env, {*UNLESS_SET, *ours, "VLLM_API_KEY", "CUDA_VISIBLE_DEVICES"} & set(env)


class Server:
    """Starts at once. With no `host` it is one for measuring: private, on loopback."""

    def __init__(
        self, engine: Engine, launch: Launch, log: Path, host: str | None = None, port: int = 0
    ) -> None:
        env, handed_on = _environment(engine, launch, private=host is None)
        host = host or LOOPBACK
        port = _claimable(host, port) if port else free_port()
        ours = {"served-model-name": launch.name, "host": host, "port": port}
        model = launch.model.absolute()
        flags = {**launch.flags, **engine.toolchain.fallback_flags(launch.flags), **ours}
        program = container.with_variables(engine.argv(model), handed_on)
        command = [*program, "serve", str(model), *arguments(flags)]
        reachable = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        address = f"[{reachable}]" if ":" in reachable else reachable
        self.endpoint = Endpoint(f"http://{address}:{port}", launch.name, env.get("VLLM_API_KEY"))
        self.started = time.monotonic()
        self.process = SupervisedProcess(command, env, log)

    @property
    def is_running(self) -> bool:
        return self.process.guard.poll() is None

    def death(self, when: str) -> EnvironmentFailure:
        code, cause = self.process.guard.returncode, failure_cause(self.process.output())
        if code == 137:
            cause = "it was killed, which mostly means that memory ran out"
        return EnvironmentFailure(f"vLLM {when}: {cause} (log: {self.process.log})")

    def explain(self, failure: EnvironmentFailure) -> EnvironmentFailure:
        """A failed request says little. If the server is dying, its log says why."""
        with suppress(subprocess.TimeoutExpired):
            self.process.guard.wait(DYING_SECONDS)
        if self.is_running:
            return EnvironmentFailure(f"{failure} (log: {self.process.log})")
        return self.death("died under load")

    def wait_ready(self, timeout: float) -> Startup:
        while not self.endpoint.is_healthy():
            if not self.is_running:
                raise self.death("did not start")
            if time.monotonic() - self.started > timeout:
                raise EnvironmentFailure(
                    f"vLLM was not ready after {timeout:.0f} s. Raise engine.start_timeout_s if "
                    f"it is only slow (log: {self.process.log})"
                )
            time.sleep(0.25)
        if self.endpoint.api_key and not self.endpoint.requires_key():
            self.stop()
            raise EnvironmentFailure(
                "VLLM_API_KEY is set, but vLLM did not refuse a request without the key, so it "
                "was stopped. Make the engine's command pass the variable on, as "
                "`docker run -e VLLM_API_KEY` and `sudo --preserve-env` do."
            )
        return read_startup(self.process.output())

    def wait_idle(self) -> None:
        """vLLM's workers spin for a second after their last step, which slows a neighbour."""
        with suppress(psutil.Error):
            processes = psutil.Process(self.process.guard.pid).children(recursive=True)

            def used() -> float:
                return sum(sum(one.cpu_times()[:2]) for one in processes)

            for _ in range(MOST_GLANCES):
                before = used()
                time.sleep(GLANCE_SECONDS)
                if used() - before < GLANCE_SECONDS / 4:
                    return

    def stop(self) -> None:
        self.process.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
