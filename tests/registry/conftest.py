import shutil
import threading
import uuid

import pytest

from pipeline.runtime.ports import free_port
from tests.registry.hub_stand_in import TOKEN, Hub
from tests.servers import BIN, running


@pytest.fixture(scope="package")
def mlflow_server(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [BIN / "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{home}/db", "--artifacts-destination", home]
    url, jobs = f"http://127.0.0.1:{port}", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(command, f"{url}/health", home / "log", **jobs):
        yield url


def docker_registry(home, more=""):
    if not shutil.which("docker-registry"):
        pytest.skip("Debian's docker-registry is not installed")
    host = f"127.0.0.1:{free_port()}"
    storage = f"storage: {{filesystem: {{rootdirectory: {home}}}}}"
    (home / "config.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{host}'}}\n{more}")
    command = ["docker-registry", "serve", home / "config.yml"]
    with running(command, f"http://{host}/", home / "log"):
        yield host


@pytest.fixture(scope="package")
def oci_server(tmp_path_factory):
    yield from docker_registry(tmp_path_factory.mktemp("oci"))


@pytest.fixture
def locked_oci_server(tmp_path_factory):
    """For the user ali, with the password "open sesame"."""
    home = tmp_path_factory.mktemp("oci")
    (home / "users").write_text("ali:$2b$04$ILTPtHJK7WAltEW3nfNMhOEJBlfPZkpI24AEItADu.2aPVTNeLVwC")
    yield from docker_registry(home, f"auth: {{htpasswd: {{realm: test, path: {home}/users}}}}")


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


@pytest.fixture(params=["local", "oci", "mlflow", "hf"])
def target(request, tmp_path, monkeypatch):
    """An empty registry of each kind: where to publish, and the model's address there."""
    monkeypatch.setenv("TUNESHIP_CACHE", str(tmp_path / "cache"))
    name = uuid.uuid4().hex
    if request.param == "local":
        return str(tmp_path / "my registry"), str(tmp_path / "my registry" / "colours")
    if request.param == "oci":
        name = f"{request.getfixturevalue('oci_server')}/acme/{name}"
    elif request.param == "mlflow":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue("mlflow_server"))
    else:
        request.getfixturevalue("hub")
        name = f"acme/{name}"
    return (f"{request.param}://{name}",) * 2
