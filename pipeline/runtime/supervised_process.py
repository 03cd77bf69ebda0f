"""Processes that can't outlive their owner, even one that is killed with SIGKILL.

The command runs under a small guard: this file, run as a script. The guard's standard input is a
pipe that only the owner holds. When that closes, for whatever reason, or gets a byte, the guard
ends the command's whole process group.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

GRACE_SECONDS, SHORT_GRACE_SECONDS = 10, 2
PR_SET_PDEATHSIG = 1


class SupervisedProcess:
    """A running command. Its output goes to `log`, or with `pipe` only its errors do."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, *, pipe: bool = False
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            self.guard = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if pipe else output,
                stderr=output,
                env=env,
                start_new_session=True,
            )

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def release(self) -> None:
        assert self.guard.stdin
        self.guard.stdin.close()

    def stop(self, hurry: bool = False) -> None:
        """With `hurry`, the command gets only a moment to end by itself."""
        assert self.guard.stdin
        if hurry:
            with suppress(BrokenPipeError):
                os.write(self.guard.stdin.fileno(), b"!")
        self.release()
        self.guard.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _end_with_guard() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _guard(command: list[str]) -> int:
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=_end_with_guard
        )
    except OSError as error:
        print(f"Error: can't run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def signal_group(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)

    def watch_owner() -> None:
        grace = SHORT_GRACE_SECONDS if os.read(0, 1) else GRACE_SECONDS
        signal_group(signal.SIGTERM)  # first, so that a container client can pass it on
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        signal_group(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: signal_group(signal.SIGTERM))
    threading.Thread(target=watch_owner, daemon=True).start()
    code = child.wait()
    signal_group(signal.SIGKILL)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1:]))
