"""The Engine protocol: all that the rest of tuneship may ask of an inference engine."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from packaging.version import Version

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.shape import Shape
from pipeline.engines.adapters import UnmergedAdapters
from pipeline.engines.client import Endpoint
from pipeline.engines.dialect import Dialect
from pipeline.engines.launch import MODEL, Flag, LaunchSpec
from pipeline.engines.planning import Planner
from pipeline.engines.serving import Serving
from pipeline.engines.speculation import Drafter, Drafting
from pipeline.engines.tuning import Bottlenecks, Deployment
from pipeline.errors import BadInput
from pipeline.record import Record
from pipeline.runtime.hardware import Device, Machine

Origin = Literal["named", "path", "installed"]


class Startup(Record):
    """What a server's log says of how it started."""

    kernels: list[str] = []  # of the quantized linear layers
    attention: str | None = None
    weights_bytes: int | None = None  # on each GPU
    kv_tokens: int | None = None
    kv_bytes: int | None = None
    context: int | None = None
    padded: bool = False  # a kernel pads some layer to its tiles
    cuda_graphs: bool = False


@dataclass(frozen=True)
class ServerCommand:
    argv: list[str]
    env: dict[str, str]


class Engine(Record):
    """An inference engine.

    The class methods hold what is known without an installation, as for rendering a manifest.
    An instance, from `find`, is one installation on this machine.
    """

    name: ClassVar[str]  # as in recipes and manifests
    title: ClassVar[str]  # as in messages
    dialect: ClassVar[Dialect]  # its extra request fields and its metrics
    planner: ClassVar[Planner]  # what it will do with a model
    serving: ClassVar[Serving]  # how a release is run elsewhere, and which settings are safe
    adapters: ClassVar[UnmergedAdapters | None] = None  # None: it serves no variants
    tested_versions: ClassVar[tuple[str, ...]]
    api_key_variable: ClassVar[str]
    speed_variables: ClassVar[re.Pattern[str]]  # the names of those that change how it runs
    # Flags that size the KV cache. A server with one of them pinned can't share a GPU.
    memory_flags: ClassVar[frozenset[str]] = frozenset()
    # Flags that follow from the recipe's limits on context and memory.
    limit_flags: ClassVar[frozenset[str]] = frozenset()
    # Flags that suit one artifact's format, and are not carried over to another.
    artifact_flags: ClassVar[frozenset[str]] = frozenset()
    unquantized_scheme: ClassVar[str] = "bf16"  # in which it serves the unquantized model
    converts_drafts: ClassVar[bool] = False  # it needs `convert_draft` to read a draft

    command: tuple[str, ...]
    version: str
    origin: Origin
    shortcomings: tuple[str, ...] = ()  # why this build is slow on this machine, in a few words

    @property
    def release(self) -> str:
        return Version(self.version).base_version

    @property
    def tested(self) -> bool:
        return self.version in self.tested_versions

    def __str__(self) -> str:
        named = f"{self.title} {self.version}"
        return named if self.tested else f"{named} (untested with tuneship)"

    # Finding it

    @classmethod
    @abstractmethod
    def find(
        cls,
        command: Sequence[str] | None,
        machine: Machine,
        env: Mapping[str, str] | None = None,
        flags: Mapping[str, Any] | None = None,
    ) -> Self:
        """The named command, else the one on PATH, else a pinned one, checked for this machine.

        `env` and `flags` are what it will be started with.
        """

    @classmethod
    def would_install(cls, command: Sequence[str] | None, machine: Machine) -> bool:
        """Whether `find` would first install it, which takes minutes."""
        return False

    @classmethod
    def finding_ahead(cls, command: Sequence[str] | None) -> AbstractContextManager[None]:
        """Does the slow part of a `find` inside the block in the background."""
        return nullcontext()

    @classmethod
    @abstractmethod
    def target_release(cls, version: str | None, cpu: bool = False) -> str:
        """The release to plan for: the given one if it is supported, else the pinned one."""

    # What it serves

    @classmethod
    def default_schemes(cls, device: Device) -> list[str] | None:
        """The schemes that are worth trying on it. None means those that the plan suggests."""
        return None

    @classmethod
    def serves_folder(cls, folder: Path) -> bool:
        """Whether the folder is in a format that only this engine serves."""
        return False

    # Starting it

    @classmethod
    @abstractmethod
    def arguments(cls, flags: Mapping[str, Any]) -> list[str]:
        """The flags as words of a command."""

    @classmethod
    def read_arguments(cls, words: Sequence[str]) -> dict[str, Any]:
        """The reverse of `arguments`, for flags that a user typed."""
        raise BadInput(f"{cls.title} takes no flags from the command line.")

    def refuse_invalid_flags(self, flags: Mapping[str, Any], source: str = "engine.flags") -> None:
        """Raises BadInput for a flag that this version would not take, naming its `source`."""

    @abstractmethod
    def server_command(
        self, launch: LaunchSpec, host: str, port: int, private: bool
    ) -> ServerCommand:
        """How to start the launch. A `private` server is one for measuring, and needs no key."""

    def connect(self, endpoint: Endpoint, launch: LaunchSpec) -> Endpoint | None:
        """How to talk to a server that it started. None while that is not ready."""
        return endpoint if endpoint.is_healthy() else None

    def served_version(self, endpoint: Endpoint) -> str:
        """The version of a running server, which may be known only now."""
        return self.version

    def published_command(self) -> list[str] | None:
        """A profile's `engine_command`. None for an engine that tuneship knows how to start."""
        return None

    def inherited_settings(self) -> dict[str, str]:
        """The variables of this process that change how the engine runs, for cache keys."""
        names = sorted(filter(self.speed_variables.fullmatch, os.environ))
        return {name: os.environ[name] for name in names if name != self.api_key_variable}

    @classmethod
    @abstractmethod
    def read_startup(cls, log: str) -> Startup: ...

    @classmethod
    @abstractmethod
    def failure_cause(cls, log: str) -> str:
        """Why a server died, in a sentence."""

    # Sizing it

    @abstractmethod
    def context_length(self, config: Config, flags: Mapping[str, Any], asked: int | None) -> int:
        """The longest request that it takes with these flags. `asked` is the recipe's context."""

    @classmethod
    @abstractmethod
    def overhead_bytes(cls, shape: Shape, device: Device, flags: Mapping[str, Any]) -> int | None:
        """What a server takes beside weights and KV cache. None if it can't share the device."""

    @classmethod
    @abstractmethod
    def sharing_flags(cls, weights: int, kv_pool: int, device: Device) -> dict[str, Any]:
        """Flags that hold a server to these bytes, so that others fit beside it."""

    # Tuning it

    @abstractmethod
    def launch_flags(self, deployment: Deployment, tuned: Sequence[Flag]) -> list[Flag]:
        """All of a trial's flags: those that it needs, the tuned ones and the recipe's."""

    @abstractmethod
    def launch_env(
        self, device: Device, env: Mapping[str, str], kv_pool: int | None
    ) -> dict[str, str]:
        """`env` with the variables that the engine needs here. `kv_pool` is an ample size."""

    @classmethod
    def default_flags(cls, device: Device) -> list[Flag]:
        """What any launch on this device needs."""
        return []

    def standalone_launch(
        self, folder: Path, device: Device, flags: Mapping[str, Any] | None = None
    ) -> LaunchSpec:
        """A model outside any recipe or release, with `flags` over those that the device needs."""
        needed = {flag.name: flag.value for flag in self.default_flags(device)}
        env = self.launch_env(device, {}, None)
        return LaunchSpec(self.name, "model", {MODEL: folder}, {**needed, **(flags or {})}, env)

    @classmethod
    def batch_job_flags(cls, trust_remote_code: bool) -> dict[str, Any]:
        """For a server that answers one large batch and is stopped, so its start must be quick."""
        return {}

    @classmethod
    def chat_flags(cls, folder: Path, pinned: Mapping[str, Any] | None = None) -> list[Flag]:
        """What it needs to return this model's tool calls and reasoning, beside `pinned` flags."""
        return []

    def propose(self, deployment: Deployment, seen: Bottlenecks | None) -> Iterator[list[Flag]]:
        """Changes that are worth a trial each: by the plan alone, or by what was `seen`.

        Flags that only work together share one reason.
        """
        return iter(())

    @classmethod
    def is_lossy(cls, flag: Flag) -> bool:
        """Whether the flag trades precision for speed."""
        return False

    @classmethod
    def runs_as_planned(cls, flags: Mapping[str, Any]) -> bool:
        """False if the flags choose other kernels or another split than the plan assumes."""
        return True

    @classmethod
    def keeps_planned_cache(cls, flags: Mapping[str, Any]) -> bool:
        """False if these pinned or tuned flags change how many tokens the KV cache holds."""
        return not cls.memory_flags & set(flags)

    # Speculative decoding. By default an engine has none.

    @classmethod
    def why_no_speculation(
        cls, pinned: Mapping[str, Any], sampling: Sequence[Mapping[str, Any]]
    ) -> str | None:
        """What rules it out among the recipe's flags and each request's fields, in a sentence."""
        return f"tuneship doesn't race speculative decoding in {cls.title}."

    def why_no_trained_draft(self, config: Config) -> str | None:
        """Why it couldn't serve this model with the EAGLE-3 draft that tuneship trains."""
        return None

    @classmethod
    def convert_draft(cls, draft: Path, served: Path, out: Path) -> None:
        """Writes the draft for the model in `served` into the empty folder `out`, in its format."""
        raise NotImplementedError

    @classmethod
    def own_drafter(cls, model: Checkpoint) -> Drafter | None:
        """A head in the model's own weights that it can draft with."""
        return None

    @classmethod
    def speculation_flag(cls, drafter: Drafter, tokens: int) -> Flag:
        """The one flag to tune. `launch_flags` adds those that must go with it."""
        raise NotImplementedError

    def propose_with_speculation(self, deployment: Deployment) -> list[Flag]:
        """One change that the plan expects to help speculation, to try in the first round."""
        return []

    @classmethod
    def drafting_in(cls, flags: Mapping[str, Any]) -> Drafting | None:
        """The reverse of `speculation_flag`."""
        return None

    @classmethod
    def speculation_bytes(cls, shape: Shape, device: Device, flags: Mapping[str, Any]) -> int:
        """What speculation takes beside the drafter's weights and KV cache."""
        return 0

    @classmethod
    def token_ms(
        cls, deployment: Deployment, streams: float, drafter: Drafter, drafted: int
    ) -> float | None:
        """The predicted time for each token of a stream. None if it can't be predicted."""
        return None
