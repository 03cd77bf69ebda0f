"""Probes that ran while the GPU was held down, as a data centre does to shed power."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from pipeline.findings import Finding, Rule
from pipeline.runtime import progress
from pipeline.runtime.hardware import is_throttled
from pipeline.runtime.polling import polling

T = TypeVar("T")

THROTTLED = Rule(
    "gpu-throttled",
    "warning",
    "A busy GPU that is slow and far below its power limit is being held down, by heat, a clock "
    "setting or its power supply. Its figures are not the card's.",
    "See `nvidia-smi -q -d PERFORMANCE`, and run again with --fresh when it has passed.",
)
GLANCE_SECONDS = 0.5
LEAST_SIGHTINGS = 2  # the power reading lags as a load begins
PATIENCE_SECONDS = 120


@dataclass
class Throttle:
    """The servers of a comparison share one, so that a card that stays slow is waited for once."""

    lost_seconds: float = 0.0
    gave_up: bool = False

    def retry_if_throttled(self, probe: Callable[[], T]) -> T:
        while True:
            started, seen = time.monotonic(), list[bool]()
            with polling(is_throttled, seen, GLANCE_SECONDS):
                result = probe()
            if sum(seen) < LEAST_SIGHTINGS:
                return result
            if self.lost_seconds >= PATIENCE_SECONDS:
                self.gave_up = True
                return result
            self.lost_seconds += time.monotonic() - started
            progress.log.info("The GPU was throttled during a probe, which is repeated.")

    @property
    def findings(self) -> list[Finding]:
        message = f"The GPU was still throttled after {self.lost_seconds:.0f} s of repeated probes."
        return [THROTTLED.found(message)] if self.gave_up else []
