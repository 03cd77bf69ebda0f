"""The callback where people train. tests/flows/test_triggers.py runs it in a real Trainer."""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from pipeline import callback
from tests.servers import marked, until

# The callback is copied beside the script, as users do. Importing the Trainer takes seconds, so
# these scripts make its one call themselves.
PRELUDE = """
import os, sys, time, pathlib, types
from types import SimpleNamespace as Of
sys.modules["transformers"] = Of(TrainerCallback=object)
from callback import ShipCallback

class Model:
    device = "cpu"
    def parameters(self):
        return [Of(device=Of(type=self.device))]
    def save_pretrained(self, folder):
        folder.mkdir(parents=True)
        (folder / "adapter_model.safetensors").write_text("new")

def train(model=None, **options):
    options = options or {"recipe": "r.yaml"}
    ship = ShipCallback(command=[sys.executable, "tuneship.py"], **options)
    main = Of(is_world_process_zero=os.environ.get("RANK", "0") == "0")
    ship.on_train_end(Of(output_dir="out"), main, None, model=model or Model())

import fcntl
gpu = open("gpu", "w")  # a lock stands for the GPU's memory: both go when the process does
os.set_inheritable(gpu.fileno(), True)
fcntl.flock(gpu, fcntl.LOCK_SH)
"""
TUNESHIP = """
import fcntl, json, os, sys, time
try:
    fcntl.flock(open("gpu", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    free = True
except OSError:
    free = False
seen = {"free": free, "files": os.listdir(), "words": sys.argv[1:], "rank": os.environ.get("RANK")}
print("measuring", flush=True)
time.sleep(float(os.environ.get("SECONDS_TO_RUN", 0.3)))
with open("called.tmp", "w") as file:
    json.dump(seen, file)
os.rename("called.tmp", "called")
sys.exit(4)
"""
CONTAINER = ["unshare", "--map-root-user", "-pf", "--mount-proc", "--kill-child"]
SCRIPT = [sys.executable, "train.py"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "callback.py").write_text(Path(callback.__file__).read_text())
    (tmp_path / "tuneship.py").write_text(TUNESHIP)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def container():
    with suppress(OSError):
        if subprocess.run([*CONTAINER, "true"], check=False).returncode == 0:
            return CONTAINER
    pytest.skip("unshare can't make a PID namespace here")


def run(script, command=SCRIPT, prelude=PRELUDE, **env):
    Path("train.py").write_text(prelude + script)
    options = {"capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(command, env=os.environ | env, check=False, **options)


def called():
    return json.loads(Path("called").read_text())


def logged():
    return Path("out/tuneship.log").read_text()


@pytest.mark.parametrize("first", [[], ["sh", "-c", '"$@"; exit $?', "sh"]], ids=["trainer", "sh"])
def test_a_container_lasts_until_tuneship_has_finished(container, first):
    done = run("train(); sys.exit(7)", [*container, *first, *SCRIPT])
    assert done.returncode == 7 and called()["free"]
    assert called()["words"][-1] == f'adapters=["{Path.cwd()}/out/tuneship-adapter"]'
    assert "measuring" in done.stderr and "measuring\ntuneship ended with exit code 4" in logged()


def test_under_torchrun_in_a_container_the_other_ranks_go_first(container):
    script = "train(); time.sleep(2 * int(os.environ['RANK']))"
    done = run(script, [*container, *TORCHRUN, "train.py"])
    assert done.returncode == 0, done.stderr
    assert called()["free"] and called()["rank"] is None


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST"])
def test_a_scheduler_that_kills_what_is_left_kills_nothing(variable, tmp_path):
    done = run("train()", TEST_MARK=str(tmp_path), **{variable: "41"})
    for process in marked(str(tmp_path)):
        process.kill()
    assert done.returncode == 0 and called()["free"]


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("", 0),
        ("sys.exit()", 0),
        ("raise SystemExit(3)", 3),
        ("def main():\n  with open('x', 'w'): exit(5)\nmain()", 5),
        ("sys.exit('no good')", 1),
        ("1 / 0", 1),
        ("try: sys.exit(9)\nexcept SystemExit: pass", 0),
    ],
)
@pytest.mark.parametrize("command", [SCRIPT, [sys.executable, "-m", "train"]], ids=["file", "-m"])
def test_the_exit_code_is_the_scripts_own(ending, code, command):
    done = run(f"train(recipe='r', start='foreground')\n{ending}", command, SECONDS_TO_RUN="0")
    assert done.returncode == code and called()["free"]


def test_the_rest_of_the_script_runs_first():
    done = run("""
import atexit, multiprocessing, threading
atexit.register(lambda: open("handler", "a").write("once"))
train(recipe="r", start="foreground")
worker = multiprocessing.get_context("fork").Process(target=int)
worker.start(); worker.join()
threading.Timer(0.3, pathlib.Path("thread").touch).start()
unclosed = open("metrics", "w"); unclosed.write("loss"); print("bye")
""")
    assert {"handler", "thread"} <= set(called()["files"]) and done.stdout == "bye\n"
    assert Path("metrics").read_text() == "loss" and Path("handler").read_text() == "once"
    assert logged().count("measuring") == 1


def test_an_interrupted_script_starts_nothing():
    done = run("train(recipe='r', start='foreground'); raise KeyboardInterrupt")
    assert done.returncode == -signal.SIGINT and not Path("called").exists()


def test_stopping_the_job_stops_tuneship(tmp_path):
    Path("train.py").write_text(PRELUDE + "train(recipe='r', start='foreground')")
    env = os.environ | {"SECONDS_TO_RUN": "60", "TEST_MARK": str(tmp_path)}
    with subprocess.Popen(SCRIPT, env=env) as job:
        until(lambda: Path("out/tuneship.log").exists() and "measuring" in logged(), 30)
        job.terminate()
        assert job.wait(30) == 128 + signal.SIGTERM and not marked(str(tmp_path))


def test_the_option_overrides_the_detection():
    run("train(recipe='r', start='background')", SLURM_JOB_ID="41", SECONDS_TO_RUN="2")
    assert not Path("called").exists()
    until(Path("called").exists, 30)
    assert called()["free"]
    Path("called").unlink()
    assert run("train(recipe='r', start='now'); open('called')").returncode == 0
    with pytest.raises(ValueError, match="Choose from auto"):
        callback.ShipCallback("r.yaml", start="later")


def test_a_notebook_hands_over_once_the_model_is_off_the_gpu():
    manager, client = start_new_kernel(cwd=str(Path.cwd()))

    def cell(code):
        said = []
        reply = client.execute_interactive(code, timeout=60, output_hook=said.append)
        assert reply["content"]["status"] == "ok", reply
        return "".join(message["content"].get("text", "") for message in said)

    def handed_over():
        until(Path("called").exists, 30)
        Path("called").unlink()

    try:
        assert "starts now" in cell(PRELUDE + "train()")
        handed_over()
        on_gpu = "model = Model(); model.device = 'cuda'; train(model); time.sleep(1.5)"
        assert "restart the kernel" in cell(on_gpu) and not Path("called").exists()
        cell("model.device = 'cpu'")
        handed_over()
        cell(on_gpu)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    handed_over()


@pytest.mark.parametrize(
    ("tensors", "when", "starts"),
    [
        ({"a": [4, 2]}, "after", True),
        ({"a": [4, 2]}, "before", False),
        ({"a": [0]}, "after", False),
        ({}, "after", False),
    ],
)
def test_after_a_failed_save_only_a_new_whole_adapter_is_shipped(tensors, when, starts):
    header = json.dumps({name: {"shape": shape} for name, shape in tensors.items()}).encode()
    content = len(header).to_bytes(8, "little") + header
    save = f"pathlib.Path('out/adapter_model.safetensors').write_bytes({content!r})"
    fail = "Model.save_pretrained = None; train(recipe='r', start='foreground')"
    Path("out/tuneship-adapter").mkdir(parents=True)  # of an earlier training
    done = run("\n".join([fail, save] if when == "after" else [save, fail]))
    assert done.returncode == 0 and "Traceback" not in done.stderr
    if starts:
        assert called()["words"][-1] == f'adapters=["{Path.cwd()}/out"]'
    else:
        assert "no new, whole" in logged() and not Path("called").exists()


@pytest.mark.parametrize("password", ["hunter%402", "hunter/2"])
def test_a_password_in_the_address_is_sent_as_a_login_and_shown_nowhere(password, tmp_path):
    seen = []

    class Prefect(BaseHTTPRequestHandler):
        def do_POST(self):
            (event,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            commands = str([process.cmdline() for process in marked(str(tmp_path))])
            seen.append((self.path, self.headers["Authorization"], event, commands))
            self.send_response(204 if len(seen) > 1 else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Prefect) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://me:{password}@127.0.0.1:{server.server_port}/api/"
        script = "train(deployment='bot', start='foreground')"
        done = run(script, PREFECT_API_URL=url, TEST_MARK=str(tmp_path))
        server.shutdown()
    assert done.returncode == 0 and "hunter" not in done.stdout + done.stderr + logged()
    if "/" in password:
        assert not seen and "%2F" in logged()
        return
    (_, _, first, _), (path, login, event, commands) = seen
    assert (path, login) == ("/api/events", "Basic " + base64.b64encode(b"me:hunter@2").decode())
    assert event["id"] == first["id"] and "tuneship.recipe.bot" in commands
    assert "hunter" not in commands


SHARDED = """
import copy, os, sys, peft, torch, transformers
from types import SimpleNamespace as Of
from safetensors.torch import load_file
from torch.distributed import fsdp, init_device_mesh
import callback

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
whole = peft.get_peft_model(base, lora)
expected = peft.get_peft_model_state_dict(whole)

def fsdp1(model):
    policy = peft.utils.other.fsdp_auto_wrap_policy(model)
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )

def fsdp2(model):
    for part in [*model.base_model.model.model.layers, model]:
        fsdp.fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return model

def zero3(model, stage=3):
    import deepspeed
    config = {"train_batch_size": 2, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].module

def zero2(model):
    return zero3(model, 2)

def finish(model, folder):
    ship = callback.ShipCallback("r.yaml", command=["true"], start="now")
    ship.on_train_end(Of(output_dir=folder), Of(is_world_process_zero=rank == 0), None, model=model)

for name in sys.argv[2:]:
    model = globals()[name](copy.deepcopy(whole))
    with torch.no_grad():
        model(torch.tensor([[5, 6, 7]]))
    finish(model, name)
    if rank == 0:
        saved = load_file(f"{name}/tuneship-adapter/adapter_model.safetensors")
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)
if rank == 0:
    callback.RANKS_MEET_SECONDS = 0.2
    finish(model, "alone")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_two_ranks_save_a_sharded_adapter_whole_and_one_alone_does_not_hang(llama):
    kinds = ["fsdp1", "fsdp2", *(["zero2", "zero3"] if find_spec("deepspeed") else [])]
    done = run(SHARDED, [*TORCHRUN, "train.py", llama, *kinds], prelude="")
    assert done.returncode == 0, done.stderr
    assert all("exit code 0" in Path(kind, "tuneship.log").read_text() for kind in kinds)
    assert "every rank needs the callback" in done.stderr
    assert not Path("alone/tuneship-adapter").exists()
