"""Progress as log records, so that steps know neither the terminal nor Prefect."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from pipeline.redaction import redact_record

T = TypeVar("T")

log = logging.getLogger("tuneship")
log.addFilter(redact_record)
_current: ContextVar[str] = ContextVar("stage", default="")


@dataclass(frozen=True)
class Event:
    """Rides on a log record as `record.event`."""

    stage: str
    detail: str = ""
    done: int = 0
    total: int = 0
    ended: bool = False


def _emit(level: int, message: str, event: Event) -> None:
    log.log(level, "%s", message, extra={"event": event})


@contextmanager
def stage(name: str) -> Iterator[None]:
    token, started, outcome = _current.set(name), time.monotonic(), "stopped after"
    _emit(logging.DEBUG, name, Event(name))
    try:
        yield
        outcome = "done in"
    finally:
        _current.reset(token)
        seconds = time.monotonic() - started
        _emit(logging.INFO, f"{name}: {outcome} {seconds:.0f} s", Event(name, ended=True))


def advance(detail: str, done: int = 0, total: int = 0) -> None:
    _emit(logging.DEBUG, detail, Event(_current.get(), detail, done, total))


def track(items: Collection[T], detail: str) -> Iterator[T]:
    for done, item in enumerate(items):
        advance(detail, done, len(items))
        yield item
