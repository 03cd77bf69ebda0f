"""Format 1. It holds no local path, no secret and none of the user's text."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from pipeline.bench.measure import Measurement
from pipeline.bench.requests import Lengths
from pipeline.checkpoint.source import Origin
from pipeline.engines.launch import Flag
from pipeline.engines.protocol import Startup
from pipeline.errors import BadInput
from pipeline.evaluate.drift_results import Verdict
from pipeline.evaluate.served_drift import ServedDrift
from pipeline.findings import Finding
from pipeline.recipe import Name, Workload
from pipeline.record import Record
from pipeline.runtime.files import FileDigest, folder_digest
from pipeline.runtime.hardware import Machine

FORMAT_VERSION = 1
FileName = Annotated[str, StringConstraints(pattern=r"^[\w][\w .+-]*$", max_length=200)]
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Part(Record):
    model_config = ConfigDict(use_attribute_docstrings=True)


class AdapterLineage(Origin):
    weight: float = 1.0


class Lineage(Part):
    base: Origin
    adapters: list[AdapterLineage]
    data: Origin | None
    libraries: dict[str, str]
    merge_kl: float | None
    """KL(base with the unmerged adapters, merged)."""
    fixes: list[Finding]
    """What was corrected in the merged model's files."""


class Weights(Part):
    scheme: str
    format: str
    group_size: int | None = None
    kept_layers: list[int] = []
    """Decoder layers that stay in 16 bits."""
    files: Annotated[dict[FileName, FileDigest], Field(min_length=1)]
    drift: Verdict | None
    """Against the merged model. null for the merged model itself."""

    @property
    def digest(self) -> str:
        return folder_digest(self.files)


class Profile(Part):
    """One way to serve, measured on one machine under one workload."""

    name: Name
    weights: Name
    """A key of the manifest's weights, and the folder beside it that holds them."""
    machine: Machine
    vllm: str
    vllm_tested: bool
    """Whether tuneship's own tests have run with that version."""
    flags: list[Flag]
    env: dict[Variable, str]
    """A value of `${NAME}` is withheld, and comes from the environment of whoever serves it."""
    startup: Startup
    """From the server's log."""
    workload: Workload
    lengths: Lengths
    served_drift: ServedDrift
    measured: Measurement
    """The winner alone, with exactly these flags."""
    baseline: Measurement | None
    """Unquantized weights with default flags, in the same run."""
    measured_at: str
    why: str

    @property
    def flag_values(self) -> dict[str, Any]:
        return {flag.name: flag.value for flag in self.flags}


class Manifest(Part):
    format_version: Literal[1] = 1
    name: Name
    lineage: Lineage
    weights: dict[Name, Weights]
    profiles: Annotated[list[Profile], Field(min_length=1)]

    @model_validator(mode="after")
    def _weights_exist(self) -> Self:
        for profile in self.profiles:
            if profile.weights not in self.weights:
                raise ValueError(
                    f"profile {profile.name} names the weights {profile.weights}, which are not "
                    "listed"
                )
        return self

    @property
    def files(self) -> dict[str, FileDigest]:
        """By path from the manifest's folder."""
        return {
            f"{folder}/{name}": digest
            for folder, weights in self.weights.items()
            for name, digest in weights.files.items()
        }

    def profile(self, name: str | None = None, gpu: str | None = None) -> Profile:
        """By name, else the one measured on `gpu`, else the first."""
        if name is None:
            return next(
                (p for p in self.profiles if p.machine.device.name == gpu), self.profiles[0]
            )
        if found := next((p for p in self.profiles if p.name == name), None):
            return found
        raise BadInput(
            f"There is no profile {name!r}. The manifest has "
            f"{', '.join(p.name for p in self.profiles)}."
        )
