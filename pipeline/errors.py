"""Expected failures. Each kind has its exit code, and none shows a traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.redaction import redact


class TuneshipError(Exception):
    exit_code = 4


class Rejected(TuneshipError):
    """A check or a gate said no."""

    exit_code = 1


class BadInput(TuneshipError):
    """A file or an argument can't be used as it is."""

    exit_code = 2


class Inconclusive(TuneshipError):
    """The evidence decides neither way."""

    exit_code = 3


class EnvironmentFailure(TuneshipError):
    """The engine, the disk or the network failed."""

    exit_code = 4


def summary_of(error: BaseException) -> str:
    """An exception's type, and the first line of its message."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return redact(f"{type(error).__name__}: {first_line}")


@contextmanager
def crashes_logged(log: Path) -> Iterator[None]:
    """Turn an unexpected exception into an EnvironmentFailure, and add its traceback to `log`."""
    try:
        yield
    except TuneshipError:
        raise
    except BaseException as error:
        # A panic in Rust code, as in tokenizers, is no Exception and has no class to import.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("a", encoding="utf-8") as file:
                file.write(redact("".join(traceback.format_exception(error))))
        except OSError:  # a full disk may be the very cause
            raise EnvironmentFailure(summary_of(error)) from error
        raise EnvironmentFailure(f"{summary_of(error)} (log: {log})") from error
