"""Run a step in its own process, so that its memory, on the GPU too, is gone when it ends."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar, cast

from pipeline import progress
from pipeline.errors import EnvironmentFailure, TuneshipError
from pipeline.tether import Tethered

P = ParamSpec("P")
T = TypeVar("T")

# Hessians and growing KV caches fragment torch's GPU memory, which a small card can't spare.
TORCH_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class Children:
    """The step processes of one run, so that all can be ended from any thread."""

    def __init__(self) -> None:
        self._running: set[Tethered] = set()
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        for child in list(self._running):
            child.release()

    def call(self, log: Path, step: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `step`, relaying its progress. What its libraries print goes to `log`."""
        with tempfile.NamedTemporaryFile() as request:
            pickle.dump(partial(step, *args, **kwargs), request)
            request.flush()
            command = [sys.executable, "-P", "-m", "pipeline.child", request.name]
            paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
            env = TORCH_ENV | os.environ | {"PYTHONPATH": paths}
            with Tethered(command, env, log, pipe=True) as child:
                self._running.add(child)
                try:
                    if self.stopped:
                        raise EnvironmentFailure("The run was stopped.")
                    return cast(T, _listen(child))
                finally:
                    self._running.discard(child)


def _listen(child: Tethered) -> object:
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
    hint = " It was killed, which mostly means that memory ran out." * (
        code == 128 + signal.SIGKILL
    )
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


def _serve(request: Path) -> None:
    relay = _Relay(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    progress.log.addHandler(relay)
    progress.log.setLevel(logging.DEBUG)
    progress.log.propagate = False
    try:
        relay.send("result", pickle.loads(request.read_bytes())())
    except TuneshipError as error:
        relay.send("error", error)
    except Exception as error:
        traceback.print_exc()
        first_line = next(iter(str(error).strip().splitlines()), "")
        relay.send("crash", f"{type(error).__name__}: {first_line}")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
