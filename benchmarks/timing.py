"""Timing a function in a process of its own, so that its peak memory is its alone."""

import importlib
import json
import multiprocessing
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil


def _timed(imports: Sequence[str], work: Callable[..., Any], *args: Any) -> dict[str, float]:
    launched = time.monotonic()
    for module in imports:
        importlib.import_module(module)
    process, peak, done = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started, idle = time.monotonic(), process.memory_info().rss
    extra = work(*args)
    done.set()
    figures = {
        "seconds": time.monotonic() - started,
        "import_seconds": started - launched,
        "peak_rss_gib": max(peak, idle) / 2**30,
        "rss_after_imports_gib": idle / 2**30,
    }
    return figures | (extra if isinstance(extra, dict) else {})


def measure(name: str, imports: Sequence[str], work: Callable[..., Any], *args: Any) -> None:
    """Prints one line of JSON. `seconds` leaves out the imports. `work` may return more."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(_timed, imports, work, *args).result()
    rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
    print(json.dumps({"name": name} | rounded), flush=True)
