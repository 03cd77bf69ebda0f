"""What reaches a server whose command clears the environment, as a container's does."""

import json
import sys
from itertools import pairwise

import pytest

from pipeline.engines.container import with_variables
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import engine_named
from pipeline.engines.server import Server
from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import EnvironmentFailure
from tests.nvml import Gpu, stand_in_for_nvml

KEY = "open-sesame"
# Keeps only the variables named by -e, and then answers as vLLM does with what is left.
CONTAINER = """
import http.server, json, os, sys
words = sys.argv[1:]
env = {name: os.environ[name] for flag, name in zip(words, words[1:]) if flag == "-e"}
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        key = env.get("VLLM_API_KEY")
        self.send_response(401 if key and self.headers["Authorization"] != f"Bearer {key}" else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "bot"}], "env": env, "argv": words}).encode())
http.server.HTTPServer(("127.0.0.1", int(words[-1].split("=")[1])), Handler).serve_forever()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)

    def server(program, host="127.0.0.1"):
        (script := tmp_path / program).write_text(f"#!{sys.executable}{CONTAINER}")
        script.chmod(0o755)
        engine = Vllm(command=(str(script), "run", "image"), version="0.26.0", origin="named")
        launch = LaunchSpec("vllm", "bot", {"model": tmp_path}, env={"VLLM_USE_DEEP_GEMM": "0"})
        return Server(engine, launch, tmp_path / "log", host)

    return server


def inside(server):
    server.wait_ready(60)
    return json.loads(server.endpoint.request("/v1/models"))


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_the_key_the_variables_and_the_gpu_reach_the_container(program, start, monkeypatch):
    stand_in_for_nvml(monkeypatch).extend(Gpu("L4", f"GPU-{n}", (8, 9), 22) for n in "ab")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("HF_TOKEN", "stays outside")
    with start(program) as server:
        seen = inside(server)
    wanted = {"VLLM_API_KEY": KEY, "VLLM_USE_DEEP_GEMM": "0", "CUDA_VISIBLE_DEVICES": "GPU-b"}
    assert wanted.items() <= seen["env"].items()
    assert "HF_TOKEN" not in seen["env"]
    assert KEY not in " ".join(seen["argv"])


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("llama.cpp", "run image"),
        ("llama.cpp", "run -v {model}:{model}:ro image"),
        ("mine", "run -p {host}:{port}:8000 image {model}"),
    ],
)
def test_other_engines_get_the_gpu_and_one_mount(name, command, tmp_path, monkeypatch):
    stand_in_for_nvml(monkeypatch).extend(Gpu("L4", f"GPU-{n}", (8, 9), 22) for n in "ab")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    (docker := tmp_path / "docker").touch(0o755)
    engine = engine_named(name)(
        command=(str(docker), *command.split()), version="1", origin="named"
    )
    started = engine.server_command(LaunchSpec(name, "bot", {"model": tmp_path}), "::1", 80, True)
    options = list(pairwise(started.argv[: started.argv.index("image")]))
    assert options.count(("-v", f"{tmp_path}:{tmp_path}:ro")) == 1
    assert ("-e", "CUDA_VISIBLE_DEVICES") in options
    assert started.env["CUDA_VISIBLE_DEVICES"] == "GPU-b"


def test_a_server_that_lost_its_key_is_stopped(start):
    with start("wrapper") as server:
        with pytest.raises(EnvironmentFailure, match="did not refuse a request without the key"):
            server.wait_ready(60)
        assert not server.is_running


def test_a_server_for_measuring_gets_no_key(start):
    with start("docker", host=None) as server:
        assert "VLLM_API_KEY" not in inside(server)["env"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sudo -E docker --context a run img run", "sudo -E docker --context a run -e X img run"),
        ("/bin/podman container run img", "/bin/podman container run -e X img"),
        ("uv run vllm", "uv run vllm"),
    ],
)
def test_where_the_variables_go(command, expected):
    assert with_variables(command.split(), ["X"]) == expected.split()
