"""Progress on stderr: live bars on a terminal, and a line now and then in a CI log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from pipeline.cli.tables import printable
from pipeline.runtime import progress

QUIET_SECONDS = 20


class _Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.console = Console(
            stderr=True, markup=False, highlight=False, soft_wrap=True, emoji=False
        )
        texts = (
            TextColumn(text, markup=False)
            for text in ("{task.description}", "{task.fields[detail]}")
        )
        self.bars = Progress(
            SpinnerColumn(),
            next(texts),
            BarColumn(20),
            TimeElapsedColumn(),
            next(texts),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
        )
        self.rows: dict[str, TaskID] = {}
        self.spoke = time.monotonic()

    def _say(self, text: str, style: str = "dim") -> None:
        self.console.print(printable(text), style=style)
        self.spoke = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        event: progress.Event | None = getattr(record, "event", None)
        if event is None or event.ended:
            if event and event.stage in self.rows:
                self.bars.remove_task(self.rows.pop(event.stage))
            self._say(record.getMessage(), "yellow" if record.levelno > logging.INFO else "dim")
            return
        if new := event.stage not in self.rows:
            self.rows[event.stage] = self.bars.add_task(event.stage, total=None, detail="")
        detail = printable(event.detail)
        if event.total > 1:  # "0/1" tells nothing
            detail += f" {event.done}/{event.total}"
        self.bars.update(
            self.rows[event.stage], total=event.total or None, completed=event.done, detail=detail
        )
        if not self.console.is_terminal and (
            (new and event.stage) or time.monotonic() - self.spoke > QUIET_SECONDS
        ):
            self._say(": ".join(filter(None, [event.stage, detail or "started"])))


@contextmanager
def showing_progress() -> Iterator[None]:
    display = _Display()
    progress.log.addHandler(display)
    progress.log.setLevel(logging.DEBUG)
    progress.log.propagate = False
    if not display.bars.disable:
        display.bars.start()
    try:
        yield
    finally:
        progress.log.removeHandler(display)
        if not display.bars.disable:
            display.bars.stop()
