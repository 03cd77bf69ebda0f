"""Who races, under what conditions, and how each did."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.bench.measure import Measurement, streams_for
from pipeline.bench.requests import Lengths, Request, lengths_of
from pipeline.bench.throttle import THROTTLED
from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.vllm.find import Engine
from pipeline.engines.vllm.logs import Startup
from pipeline.evaluate.served_drift import Reference, ServedDrift
from pipeline.findings import Rule
from pipeline.manifest import Flag
from pipeline.plan import SchemePlan
from pipeline.recipe import Recipe
from pipeline.record import Record
from pipeline.runtime.hardware import GIB, Machine
from pipeline.runtime.store import Store

BUSY = Rule(
    "device-busy",
    "warning",
    "Other work on the device slows every candidate, and not evenly.",
    "Stop it, and run again with --fresh.",
)
CLIENT_BOUND = Rule(
    "client-bound",
    "warning",
    "The load generator runs on one core. When that is full, the figures understate the server.",
    "Lower workload.concurrency.",
)
RULES = [BUSY, THROTTLED, CLIENT_BOUND]


@dataclass(frozen=True)
class Candidate:
    """An artifact that passed the drift gate, or the unquantized weights."""

    name: str
    folder: Path
    digest: str
    planned: SchemePlan
    kl: float = 0.0
    may_win: bool = True  # False: it is only the baseline

    @cached_property
    def config(self) -> Config:
        return Checkpoint(self.folder).config


class Trial(Record):
    entry: str
    tuned: list[Flag] = []

    @property
    def label(self) -> str:
        def shown(flag: Flag) -> str:
            value = flag.value.get("method") if isinstance(flag.value, dict) else flag.value
            return f"{flag.name}={value if isinstance(value, str) else json.dumps(value)}"

        return " ".join([self.entry, *map(shown, self.tuned)])


class TrialResult(Record):
    trial: Trial
    startup: Startup | None = None
    served: ServedDrift | None = None
    objections: list[str] = []  # from the drift gate inside vLLM
    measured: Measurement | None = None
    failure: str | None = None  # the server didn't start, or stopped answering
    measured_at: str = ""

    @property
    def qualifies(self) -> bool:
        return bool(self.measured and self.measured.meets_slo)

    @property
    def merit(self) -> float:
        return self.measured.merit if self.measured else 0

    @property
    def problem(self) -> str | None:
        if self.failure or self.objections:
            return self.failure or "; ".join(self.objections)
        return (
            None
            if self.qualifies
            else "misses the SLO"
            if self.measured and self.measured.complete
            else "dropped early"
        )


@dataclass(frozen=True)
class SearchContext:
    recipe: Recipe
    engine: Engine
    machine: Machine
    entries: dict[str, Candidate]
    requests: list[Request]
    reference: Reference
    store: Store
    logs: Path
    nonce: str = ""  # a new one measures afresh

    @cached_property
    def lengths(self) -> Lengths:
        return lengths_of(self.requests, self.recipe.workload.prefix_tokens)

    @property
    def streams(self) -> int:
        return streams_for(self.recipe.workload, self.machine.device.is_cpu)

    @property
    def max_bytes(self) -> int | None:
        limit = self.recipe.target.max_memory_gib
        return int(limit * GIB) if limit else None
