"""Measurements on one device take turns, across all of this user's processes."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from pipeline.runtime import progress
from pipeline.runtime.cache import cache_folder
from pipeline.runtime.hardware import Device, gpu_ids, other_users

SETTLING_SECONDS = 10  # a step or a server that has just ended may still be winding down


@contextmanager
def exclusive_use(device: Device) -> Iterator[str | None]:
    """Waits for other measurements, and yields what shows that something else still runs."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for name in sorted(gpu_ids()) or ["cpu"]:
            lock = FileLock(cache_folder() / f"{name}.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                progress.log.info("Waiting for another measurement on this device to end.")
                stack.enter_context(lock.acquire())
        deadline = time.monotonic() + SETTLING_SECONDS
        while (others := other_users(device)) and time.monotonic() < deadline:
            time.sleep(0.5)
        yield others
