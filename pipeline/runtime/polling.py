"""Reading a gauge in the background, while a load is on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def polling(read: Callable[[], T | None], seen: list[T], seconds: float) -> Iterator[None]:
    """Appends a reading to `seen` every `seconds`, for the length of the block."""
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(seconds):
            if (value := read()) is not None:
                seen.append(value)

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
