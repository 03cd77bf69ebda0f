"""Run a step in its own process, so that its memory, on the GPU too, is gone when it ends."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar, cast

from pipeline.errors import EnvironmentFailure, TuneshipError, summary_of
from pipeline.redaction import redact
from pipeline.runtime import progress
from pipeline.runtime.supervised_process import SupervisedProcess

P = ParamSpec("P")
T = TypeVar("T")

# Hessians and growing KV caches fragment torch's GPU memory, which a small card can't spare.
TORCH_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class _Child(SupervisedProcess):
    """It imports `modules`, and then waits for its step."""

    def __init__(self, log: Path, modules: Sequence[str] = ()) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._request = Path(self._folder.name, "request")
        command = [
            sys.executable,
            "-P",
            "-m",
            "pipeline.runtime.subprocesses",
            str(self._request),
            *modules,
        ]
        paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
        super().__init__(command, TORCH_ENV | os.environ | {"PYTHONPATH": paths}, log, pipe=True)

    def give(self, step: Callable[[], object]) -> None:
        (draft := self._request.with_name("draft")).write_bytes(pickle.dumps(step))
        draft.rename(self._request)

    def stop(self, hurry: bool = False) -> None:
        super().stop(hurry)
        assert self.guard.stdout
        self.guard.stdout.close()
        self._folder.cleanup()


class Children:
    """The step processes of one run, so that all can be ended from any thread."""

    def __init__(self) -> None:
        self._running: set[_Child] = set()
        self._waiting: dict[Path, _Child] = {}
        self._lock = threading.Lock()
        self.stopped = False

    def start_ahead(self, log: Path, modules: Sequence[str]) -> None:
        """The process for a later `call` with this `log` does its imports now."""
        with self._lock:
            if not self.stopped and log not in self._waiting:
                self._waiting[log] = _Child(log, modules)

    def dismiss_waiting(self) -> None:
        with self._lock:
            unused, self._waiting = self._waiting, {}
        for log, child in unused.items():
            child.stop()
            log.unlink()

    def stop(self) -> None:
        self.stopped = True
        for child in list(self._running):
            child.release()
        self.dismiss_waiting()

    def call(self, log: Path, step: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `step`, relaying its progress. What its libraries print goes to `log`."""
        with self._lock:
            child = self._waiting.pop(log, None) or _Child(log)
        with child:
            self._running.add(child)
            try:
                if self.stopped:
                    raise EnvironmentFailure("The run was stopped.")
                child.give(partial(step, *args, **kwargs))
                return cast(T, _listen(child))
            finally:
                self._running.discard(child)


def _listen(child: SupervisedProcess) -> object:
    assert child.guard.stdout
    with child.guard.stdout as messages, suppress(EOFError, pickle.UnpicklingError):
        while True:
            match pickle.load(messages):
                case "result", result:
                    return result
                case "error", error:
                    raise error
                case "crash", cause:
                    raise EnvironmentFailure(f"{cause} (log: {child.log})")
                case "progress", event:
                    progress.advance(event.detail, event.done, event.total)
                case "log", (level, text):
                    progress.log.log(level, "%s", text)
    code = child.guard.wait()
    killed = code == 128 + signal.SIGKILL
    hint = " It was killed, which mostly means that memory ran out." if killed else ""
    raise EnvironmentFailure(
        f"The step's process ended with status {code}.{hint} (log: {child.log})"
    )


class _Relay(logging.Handler):
    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self.pipe = pipe

    def send(self, kind: str, content: Any) -> None:
        self.pipe.write(pickle.dumps((kind, content)))
        self.pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if event := getattr(record, "event", None):
            self.send("progress", event)
        else:
            self.send("log", (record.levelno, record.getMessage()))


def _serve(request: Path, modules: Sequence[str]) -> None:
    relay = _Relay(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    progress.log.addHandler(relay)
    progress.log.setLevel(logging.DEBUG)
    progress.log.propagate = False
    try:
        for module in modules:
            import_module(module)
        while not request.exists():
            time.sleep(0.05)
        relay.send("result", pickle.loads(request.read_bytes())())
    except TuneshipError as error:
        relay.send("error", error)
    except Exception as error:
        print(redact(traceback.format_exc()), file=sys.stderr, flush=True)
        relay.send("crash", summary_of(error))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2:])
