"""What an engine is told when it is asked for flags: the deployment, and what was measured."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.shape import Shape, shape_of
from pipeline.recipe import Recipe
from pipeline.runtime.hardware import GIB, Device

FEW_STREAMS = 8
PLANNED_SHARE = 0.8
HOST_BOUND_BELOW = 0.85  # of the time in which the GPU runs a kernel


@dataclass(frozen=True)
class Deployment:
    """One artifact on the target, under the recipe's workload."""

    recipe: Recipe
    device: Device
    config: Config
    streams: int
    input_tokens: int  # means
    output_tokens: int
    longest_request: int
    # From the plan. None means unknown.
    kernel: str | None = None
    marlin_compatible: bool | None = None
    weights_bytes: int | None = None
    kv_tokens: int | None = None
    max_sequences: int | None = None  # where the cache holds fewer states than the default asks
    fits_one_gpu: bool = False
    folder: Path | None = None  # the artifact's, whose chat template decides the parsers

    @cached_property
    def shape(self) -> Shape | None:
        return shape_of(self.config, self.recipe.target.count)

    @property
    def max_bytes(self) -> int | None:
        limit = self.recipe.target.max_memory_gib
        return int(limit * GIB) if limit else None

    @property
    def most_sequences(self) -> int | None:
        """The plan's limit, less room for its error."""
        return self.max_sequences and max(1, int(PLANNED_SHARE * self.max_sequences))

    @property
    def request_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def has_few_streams(self) -> bool:
        return self.recipe.workload.goal != "goodput" and self.streams <= FEW_STREAMS


@dataclass(frozen=True)
class Bottlenecks:
    """What a measurement of the leading trial shows."""

    preempted: bool = False
    prefix_hit_share: float | None = None
    limited_by_tpot: bool = False  # the lowest rate that missed the SLO missed its TPOT
    ttft_ms: float | None = None  # the median
    step_ms: float | None = None  # the median time between two tokens of a stream
    gpu_busy: float | None = None  # the share of the time in which the GPU ran a kernel

    def gpu_busy_below(self, share: float) -> bool:
        """False where the GPU was not watched."""
        return self.gpu_busy is not None and self.gpu_busy < share
