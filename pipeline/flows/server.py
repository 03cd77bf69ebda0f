"""The Prefect server of a run: the user's, or an embedded one that ends with this process."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from filelock import FileLock
from prefect import get_client, settings
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from pipeline.engines.client import Endpoint
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.redaction import redact, remember
from pipeline.runtime import progress
from pipeline.runtime.cache import cache_folder
from pipeline.runtime.ports import reserved_port
from pipeline.runtime.supervised_process import SupervisedProcess

START_SECONDS = 300
# As Prefect sets them for its own ephemeral server, which would outlive a killed run.
EPHEMERAL = {
    "PREFECT_UI_ENABLED": "0",
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
}


def require_own_server(purpose: str) -> None:
    if not (url := settings.get_current_settings().api.url):
        raise BadInput(f"{purpose} needs a Prefect server. Set PREFECT_API_URL.")
    remember("PREFECT_API_URL", url)  # it may come from a Prefect profile
    try:
        with get_client(sync_client=True) as client:
            error = client.api_healthcheck()
    except httpx.InvalidURL:
        raise BadInput(
            "PREFECT_API_URL or a proxy variable is not a valid URL. Percent-encode any /, ? or # "
            "in its password, or give Prefect's login in PREFECT_API_AUTH_STRING."
        ) from None
    if error:
        raise EnvironmentFailure(
            redact(f"The Prefect server in PREFECT_API_URL does not answer: {error}")
        )


def _wait(server: SupervisedProcess, url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.guard.poll() is None and time.monotonic() < deadline:
        try:
            Endpoint(url, "").request("/health", timeout=5)
            return
        except EnvironmentFailure:
            time.sleep(0.1)
    lines = server.output().strip().splitlines() or ["it printed nothing"]
    cause = ([line for line in lines if "Error" in line] or lines)[-1].strip()
    raise EnvironmentFailure(f"Prefect's server did not start: {cause} (log: {server.log})")


@contextmanager
def prefect_server(log: Path) -> Iterator[None]:
    if settings.get_current_settings().api.url:
        require_own_server("A run")
        yield
        return
    home, login = cache_folder() / "prefect", f"tuneship:{secrets.token_hex()}"
    home.mkdir(parents=True, exist_ok=True)
    env = (
        os.environ
        | EPHEMERAL
        | {"PREFECT_HOME": str(home), "PREFECT_SERVER_API_AUTH_STRING": login}
    )
    app = [
        "--factory",
        "prefect.server.api.server:create_app",
        "--lifespan",
        "on",
        "--log-level",
        "warning",
    ]
    with ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        address = ["--host", "127.0.0.1", "--port", str(port)]
        command = [sys.executable, "-P", "-m", "uvicorn", *app, *address]
        url = f"http://127.0.0.1:{port}/api"
        with progress.stage("start Prefect"), FileLock(home / "migration.lock"):
            _wait(stack.enter_context(SupervisedProcess(command, env, log)), url)
        direct = ",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        )
        os.environ["no_proxy"] = direct  # a proxy can't reach this loopback
        with settings.temporary_settings(
            {settings.PREFECT_API_URL: url, settings.PREFECT_API_AUTH_STRING: login}
        ):
            try:
                yield
            finally:  # or they are sent at exit, to a server that is gone
                APILogWorker.drain_all(timeout=5)
                EventsWorker.drain_all(timeout=5)
