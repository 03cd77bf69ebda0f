"""Measurements on one device take turns, across all of this user's processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from pipeline.runtime import progress
from pipeline.runtime.cache import cache_folder
from pipeline.runtime.hardware import gpu_ids


@contextmanager
def sole_use() -> Iterator[None]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for device in sorted(gpu_ids()) or ["cpu"]:
            lock = FileLock(cache_folder() / f"{device}.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                progress.log.info("Waiting for another measurement on this device to end.")
                stack.enter_context(lock.acquire())
        yield
