"""Starts tuneship when a transformers Trainer, and so TRL too, has finished.

It needs only the trainer's own packages, so it can be copied beside a training script. That is also
why it is one file, with the two programs that outlive the trainer in it as text.
"""

from __future__ import annotations

import atexit
import dis
import gc
import io
import itertools
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any, Literal, get_args
from unittest.mock import patch

import psutil  # accelerate, which the Trainer needs, brings it
from transformers import TrainerCallback

__all__ = ["ShipCallback"]
log = logging.getLogger("tuneship")

Start = Literal["auto", "background", "foreground", "notebook", "now"]
ADAPTER_FOLDER = "tuneship-adapter"
LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("MASTER_", "TORCHELASTIC_", "ACCELERATE_", "FSDP_"),
)
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
SCHEDULER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
HOST_PID_NAMESPACE = 0xEFFFFFFC  # the inode that Linux gives the first one
RANKS_MEET_SECONDS = 120

# Waits until the GPU is free, runs the jobs, and exits with the trainer's code. It may be PID 1,
# which gets no signal that it doesn't handle and must reap orphans.
SUPERVISOR = """
import json, os, signal, subprocess, sys, threading, time
os.closerange(3, 65536)  # a GPU or a socket that the trainer left open
import psutil
plan, child, stopped = json.loads(sys.argv[1]), None, None

def stop(number, frame):
    global stopped
    stopped = 128 + number
    if child is None:
        os._exit(stopped)
    os.kill(child.pid, number)

def running(pid, created):
    try:
        process = psutil.Process(pid)
        return process.create_time() < created + 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

def saved_whole(path, since):
    try:
        with open(path, "rb") as file:
            tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        tensors.pop("__metadata__", None)
        whole = tensors and all(0 not in one["shape"] for one in tensors.values())
        return whole and os.stat(path).st_mtime_ns != since
    except (OSError, ValueError):
        return False

def run(job, log):
    global child

    def write(data):
        log.write(data)
        if plan["echo"]:
            try:
                os.write(2, data)
            except OSError:  # the terminal is gone
                plan["echo"] = False

    def say(text):
        write(os.fsencode(text + "\\n"))

    def copy(pipe):
        for line in pipe:
            write(line)

    deadline = time.monotonic() + 600
    while any(running(*rank) for rank in job["ranks"]):
        if time.monotonic() > deadline:
            say("Other ranks are still running after 10 minutes, and may hold GPU memory.")
            break
        time.sleep(0.1)
    if job["needs"] and not saved_whole(*job["needs"]):
        return say(f"tuneship was not started: the script saved no new, whole {job['needs'][0]}.")
    try:
        child = subprocess.Popen(job["command"], cwd=job["cwd"], stdin=subprocess.DEVNULL,
                                 stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        return say(f"tuneship was not started: {error}")
    copier = threading.Thread(target=copy, args=[child.stdout], daemon=True)
    copier.start()
    while (ended := os.wait())[0] != child.pid:
        pass
    code, child = os.waitstatus_to_exitcode(ended[1]), None
    copier.join(5)
    say(f"tuneship ended with exit code {code}.")

for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, stop)
if plan["wait"]:
    sys.stdin.read()  # returns when the trainer closes the pipe, or is gone
for job in plan["jobs"]:
    try:
        if not stopped:
            run(job, open(job["log"], "ab", buffering=0))
    except OSError as error:
        print("tuneship:", error, file=sys.stderr, flush=True)
os._exit(plan["code"] or stopped or 0)
"""

# The address comes from the environment and is never printed, since it may hold a password.
POST = """
import base64, datetime, json, os, sys, time, urllib.error, urllib.parse, urllib.request

def post():
    url = urllib.parse.urlsplit(os.environ["PREFECT_API_URL"].strip())
    login, _, host = url.netloc.rpartition("@")
    if "@" in url.path + url.query + url.fragment:
        sys.exit("PREFECT_API_URL has /, ? or # in its password. Write them as %2F, %3F and %23.")
    login = os.environ.get("PREFECT_API_AUTH_STRING") or urllib.parse.unquote(login)
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("PREFECT_API_KEY"):
        headers["Authorization"] = "Bearer " + key
    elif login:
        headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    now = datetime.datetime.now(datetime.timezone.utc).isoformat()
    body = json.dumps([{**json.loads(sys.argv[1]), "occurred": now}]).encode()
    address = url._replace(netloc=host, path=url.path.rstrip("/") + "/events").geturl()
    return urllib.request.urlopen(urllib.request.Request(address, body, headers), timeout=60)

for pause in (0, 2, 10, 30):  # the event keeps its id, so a repeat starts no second run
    time.sleep(pause)
    try:
        print("Prefect answered", post().status)
        sys.exit()
    except urllib.error.HTTPError as error:
        print("Prefect answered", error.code, flush=True)
        if error.code < 500 and error.code != 429:
            break
    except OSError as error:
        print("Prefect can't be reached:", getattr(error, "reason", error), flush=True)
    except Exception as error:
        print("Check PREFECT_API_URL and the login:", type(error).__name__, flush=True)
        break
sys.exit("The event was not sent.")
"""


class ShipCallback(TrainerCallback):  # type: ignore[misc]
    """Give `recipe` to run the command, or `deployment` to send its event to PREFECT_API_URL.

    Either starts only once the trainer has freed the GPU. A failure here is logged, and never fails
    the training. `start` says how, and "auto" picks one of the first three:

    - "background": in a process of its own, after the trainer has exited.
    - "foreground": in the trainer's place as it exits, so that a container or a job lasts until
      tuneship has finished. The exit code stays the trainer's.
    - "notebook": in the background, once the model has left the GPU or the kernel has ended.
    - "now": before `train()` returns, with the model still on the GPU.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str] | None = None,
        *,
        deployment: str | None = None,
        command: Sequence[str] = ("tuneship",),
        arguments: Sequence[str] = (),
        start: Start = "auto",
    ) -> None:
        if (recipe is None) == (deployment is None):
            raise ValueError("Give ShipCallback a recipe or a deployment, and not both.")
        if start not in get_args(Start):
            raise ValueError(f"start is {start!r}. Choose from {', '.join(get_args(Start))}.")
        self.recipe, self.deployment = str(Path(recipe).resolve()) if recipe else None, deployment
        self.command, self.arguments, self.start = list(command), list(arguments), start

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        try:
            output = Path(args.output_dir).resolve()
            adapter = _save(output, parts, state.is_world_process_zero)
            if state.is_world_process_zero:
                self._hand_over(output, adapter, parts["model"])
        except Exception as error:
            log.error("The training is unaffected, but tuneship was not started: %s", error)

    def _command(self, adapter: Path) -> list[str]:
        if self.recipe:
            if not shutil.which(self.command[0]):
                raise FileNotFoundError(f"There is no command {self.command[0]}.")
            setting = f"adapters={json.dumps([str(adapter)], ensure_ascii=False)}"
            words = [*self.command, "run", self.recipe, "--set", setting, *self.arguments]
            return [*map(str, words)]
        if not os.environ.get("PREFECT_API_URL"):
            raise ValueError("PREFECT_API_URL is not set.")
        return [sys.executable, "-I", "-c", POST, json.dumps(_event(str(self.deployment), adapter))]

    def _hand_over(self, output: Path, adapter: Path | None, model: Any) -> None:
        start = _detect_start() if self.start == "auto" else self.start
        output.mkdir(parents=True, exist_ok=True)
        job: dict[str, Any] = {
            "command": self._command(adapter or output),
            "cwd": str(Path.cwd()),
            "log": str(output / "tuneship.log"),
            "ranks": _other_ranks() if start in ("background", "foreground") else [],
            "needs": None,
        }
        if adapter is None:  # then only a file that the script saves from here on will do
            saved = output / "adapter_model.safetensors"
            job["needs"] = [str(saved), saved.stat().st_mtime_ns if saved.exists() else None]
        if start == "now":
            subprocess.run(_supervisor([job], echo=True), env=_environment(), check=False)
            return
        if start == "foreground":
            _ReplaceAtExit.add(job)
            when = "when this script ends, and the process lasts until it has finished"
        elif start == "background":
            _start_waiting(job)
            when = "when this process exits"
        elif self.recipe and _is_on_gpu(model):
            waiting = (weakref.ref(model), _start_waiting(job))
            threading.Thread(target=_release_when_off_gpu, args=waiting, daemon=True).start()
            when = (
                "once the model has left the GPU, which it needs for measuring. Run "
                "trainer.model.to('cpu'), or restart the kernel"
            )
        else:
            os.close(_start_waiting(job))
            when = "now, in the background"
        log.warning("tuneship starts %s. Its output goes to %s.", when, job["log"])


def _event(deployment: str, adapter: Path) -> dict[str, Any]:
    return {
        "id": str(uuid.uuid4()),
        "event": "tuneship.training.finished",
        "resource": {"prefect.resource.id": f"tuneship.recipe.{deployment.rpartition('/')[2]}"},
        "payload": {"adapter": str(adapter)},
    }


# Saving the adapter


def _save(output: Path, parts: dict[str, Any], is_main: bool) -> Path | None:
    """Saves the adapter, and returns its folder. None on other ranks, and after a failure."""
    folder, draft = output / ADAPTER_FOLDER, output / f".{ADAPTER_FOLDER}.partial"
    try:
        whole = _gather(parts["model"], is_main)
        if not is_main:
            return None
        shutil.rmtree(draft, ignore_errors=True)
        if whole is None:
            parts["model"].save_pretrained(draft)
        else:
            _save_gathered(parts["model"], whole, draft)
        if tokenizer := parts.get("processing_class") or parts.get("tokenizer"):
            tokenizer.save_pretrained(draft)
        shutil.rmtree(folder, ignore_errors=True)
        return draft.rename(folder)
    except Exception as error:
        log.error(
            "tuneship will use what the script saves to %s with trainer.save_model(), since it "
            "could not save the adapter: %s",
            output,
            error,
        )
        return None


def _save_gathered(model: Any, whole: dict[str, Any], folder: Path) -> None:
    """Saves on this rank alone.

    peft asks each of its `modules_to_save` for a state dict, which under FSDP1 is a collective that
    would hang or crash. So while it saves, they answer from what was gathered.
    """
    with ExitStack() as stack:
        for name, module in model.named_modules():
            prefix = re.sub(
                r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.", "", name + "."
            )
            if re.search(r"\.modules_to_save\.[^.]+\.$", prefix):
                own = {k.removeprefix(prefix): v for k, v in whole.items() if k.startswith(prefix)}
                stack.enter_context(patch.object(module, "state_dict", own.copy))
        model.save_pretrained(folder, state_dict=whole)


def _gather(model: Any, is_main: bool) -> dict[str, Any] | None:
    """The adapter's whole tensors, if the model is sharded. Every rank takes part.

    The model itself is asked, so it doesn't matter how DeepSpeed or FSDP was switched on.
    """
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    import torch
    from torch.distributed import fsdp

    wrapper = fsdp.FullyShardedDataParallel
    if wrapper.fsdp_modules(model):  # FSDP1 flattens parameters, and only it can undo that
        _meet_other_ranks(dist)
        # torch crashes if asked to offload a model that computes on the CPU.
        offload = torch.cuda.is_available() and dist.get_world_size() > 1
        config = fsdp.FullStateDictConfig(offload_to_cpu=offload, rank0_only=True)
        with wrapper.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, config):
            return {k.replace("_orig_mod.", ""): v for k, v in model.state_dict().items()}
    tensors = model.state_dict(keep_vars=True)
    if not any(hasattr(one, "full_tensor") or hasattr(one, "ds_id") for one in tensors.values()):
        return None
    _meet_other_ranks(dist)
    # The frozen base stays sharded, but for the embeddings, which peft saves if they were resized.
    layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    embeddings = {id(one) for layer in layers for one in layer.parameters()}
    adapters = set(getattr(model, "peft_config", ()))
    whole = {}
    for name, tensor in tensors.items():
        if tensor.requires_grad or id(tensor) in embeddings or adapters & set(name.split(".")):
            gathered = _whole(tensor)
            if is_main:
                whole[name.replace("_orig_mod.", "")] = gathered
    return whole


def _whole(tensor: Any) -> Any:
    if hasattr(tensor, "ds_id"):  # ZeRO-3
        with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
            return tensor.detach().to("cpu", copy=True)
    if hasattr(tensor, "full_tensor"):  # FSDP2, whose shards may be offloaded
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().cpu()
    return tensor.detach().to("cpu", copy=True)


_meetings = itertools.count()


def _meet_other_ranks(dist: Any) -> None:
    """Raises unless every rank is here: a collective that one rank skips would hang the others."""
    store, key = dist.distributed_c10d._get_default_store(), f"tuneship/{next(_meetings)}"
    deadline, here = time.monotonic() + RANKS_MEET_SECONDS, store.add(key, 1)
    while here < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
        here = store.add(key, 0)
    # The first rank to decide does so for all.
    if store.compare_set(f"{key}/all", "", str(here == dist.get_world_size())) != b"True":
        raise TimeoutError("The model is sharded, so every rank needs the callback.")


# Starting tuneship once the GPU is free


def _detect_start() -> Start:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return "notebook"
    # A container ends with its first process, be that the trainer, a shell or a launcher.
    namespace = Path("/proc/self/ns/pid")
    in_container = namespace.exists() and namespace.stat().st_ino != HOST_PID_NAMESPACE
    in_job = any(name in os.environ for name in SCHEDULER_VARIABLES)
    return "foreground" if in_container or in_job else "background"


def _other_ranks() -> list[tuple[int, float]]:
    """The pid and start time of each process on this machine that belongs to another rank."""
    mine = psutil.Process().environ()
    rank = next((name for name in RANK_VARIABLES if name in mine), None)
    if rank is None:
        return []
    launchers = psutil.Process().parents()
    return [
        (process.pid, process.info["create_time"])
        for process in psutil.process_iter(["environ", "create_time"])
        if (theirs := process.info["environ"] or {}).get(rank, mine[rank]) != mine[rank]
        and all(theirs.get(name) == mine.get(name) for name in JOB_VARIABLES)
        and process not in launchers
    ]


def _environment() -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_VARIABLES)}
    if "TORCHELASTIC_RUN_ID" in os.environ and env.get("OMP_NUM_THREADS") == "1":
        del env["OMP_NUM_THREADS"]  # torchrun's default, which would slow the merge
    return env


def _supervisor(
    jobs: list[dict[str, Any]], *, wait: bool = False, echo: bool = False, code: int = 0
) -> list[str]:
    plan = {"jobs": jobs, "wait": wait, "echo": echo, "code": code}
    # With -c, a file in the working folder could hide a module of the standard library.
    program = "import sys; sys.path = [*filter(None, sys.path)]" + SUPERVISOR
    return [sys.executable, "-c", program, json.dumps(plan)]


def _start_waiting(job: dict[str, Any]) -> int:
    """Returns a file descriptor. The job starts when that is closed, as it is at exit."""
    reading, writing = os.pipe()
    with Path(job["log"]).open("ab") as file:
        subprocess.Popen(
            _supervisor([job], wait=True),
            stdin=reading,
            stdout=file,
            stderr=file,
            env=_environment(),
            start_new_session=True,
        )
    os.close(reading)
    return writing


def _is_on_gpu(model: Any) -> bool:
    return model is not None and any(one.device.type == "cuda" for one in model.parameters())


def _release_when_off_gpu(model: weakref.ref[Any], pipe: int) -> None:
    while True:
        time.sleep(1)
        with suppress(RuntimeError):  # a cell is changing the model's modules
            if not _is_on_gpu(model()):
                break
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    os.close(pipe)


class _ReplaceAtExit:
    """Replaces this process with the supervisor when the script ends, which frees the GPU.

    Only `atexit` holds the instance, and lets go of it after its last handler. So `__del__` runs
    once the script's threads and every library's handlers, such as a tracker's upload, are done.
    """

    jobs: list[dict[str, Any]] = []

    @classmethod
    def add(cls, job: dict[str, Any]) -> None:
        if not cls.jobs:
            atexit.register(id, cls())
        cls.jobs[:] = [*(one for one in cls.jobs if one["command"] != job["command"]), job]

    def __init__(self) -> None:
        self.pid, self.exit = os.getpid(), _ExitWatcher()

    def __del__(self) -> None:
        if os.getpid() != self.pid:  # a forked worker
            return
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            log.warning("tuneship was not started, since the script was interrupted.")
            return
        sys.settrace(None)
        for one in gc.get_objects():  # exec skips the teardown that would flush open files
            if issubclass(type(one), io.IOBase):
                with suppress(Exception):
                    one.flush()
        command = _supervisor(self.jobs, echo=True, code=self.exit.code)
        try:
            os.execve(command[0], command, _environment())
        except OSError as error:
            log.error("tuneship was not started: %s", error)


class _ExitWatcher:
    """Finds the script's exit code in its outermost frame: Python tells it to no exit handler."""

    def __init__(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        while frame.f_back:
            frame = frame.f_back
        self.frame = frame
        self.requested: object = None
        frame.f_trace, frame.f_trace_lines = self._trace, False
        if sys.gettrace() is None:  # a frame is traced only while some trace function is set
            sys.settrace(lambda *_: None)

    def _trace(self, frame: FrameType, event: str, detail: Any) -> Any:
        if event == "exception" and isinstance(detail[1], SystemExit):
            self.requested = detail[1].code
        return self._trace

    @property
    def code(self) -> int:
        if dis.opname[self.frame.f_code.co_code[self.frame.f_lasti]].startswith("RETURN"):
            return 0
        if hasattr(sys, "last_value"):  # an uncaught exception
            return 1
        if self.requested is None:
            return 0
        return int(self.requested) & 0xFF if isinstance(self.requested, int) else 1
