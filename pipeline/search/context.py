"""The candidates of a race, and the conditions that it runs under."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pipeline.bench.measure import streams_for
from pipeline.bench.requests import Lengths, Request, lengths_of
from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.protocol import Engine
from pipeline.engines.speculation import MOST_TOKENS, Drafter
from pipeline.evaluate.served_drift import Reference
from pipeline.evaluate.task import Task
from pipeline.manifest.schema import DraftSummary
from pipeline.plan import SchemePlan
from pipeline.recipe import Recipe
from pipeline.runtime.files import FileDigest, folder_digest
from pipeline.runtime.hardware import GIB, Machine
from pipeline.runtime.store import Store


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


@dataclass(frozen=True)
class Draft:
    """A draft model for speculative decoding, which any candidate may be raced with."""

    folder: Path
    files: dict[str, FileDigest]
    summary: DraftSummary

    @property
    def digest(self) -> str:
        return folder_digest(self.files)

    @cached_property
    def drafter(self) -> Drafter:
        files = Checkpoint(self.folder)
        config = files.json("config.json")
        layer = config.get("transformer_layer_config") or config
        block = config.get("block_size")  # of a draft that guesses a whole block at once
        return Drafter(
            method=self.summary.method,
            acceptance=self.summary.acceptance_by_position,
            most_tokens=max(1, block - 1) if block else MOST_TOKENS,
            weights_bytes=files.weights_bytes,
            layers=layer.get("num_hidden_layers") or 1,
        )


@dataclass(frozen=True)
class SearchContext:
    recipe: Recipe
    engine: Engine
    machine: Machine
    candidates: dict[str, Candidate]
    requests: list[Request]
    reference: Reference
    store: Store
    logs: Path
    task: Task | None = None  # None: there are no requests to answer
    draft: Draft | None = None
    fresh: bool = False  # measure again, and replace what the store holds
    refreshed: set[str] = field(default_factory=set)  # the evaluations that were replaced so far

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
