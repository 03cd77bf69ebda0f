"""The user's own server as an Engine. Nothing is known of it, so nothing is planned or tuned."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any, ClassVar, NoReturn, Self

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.gguf_file import GGUF_UNQUANTIZED
from pipeline.checkpoint.layout import Layout
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.shape import Shape
from pipeline.engines import command_template, container
from pipeline.engines.client import Endpoint
from pipeline.engines.custom.connect import API_KEY_VARIABLE, negotiate, reported_version
from pipeline.engines.custom.dialect import NegotiatedDialect
from pipeline.engines.flag_words import flag_word
from pipeline.engines.installation import check_same_gpus
from pipeline.engines.launch import PINNED, Flag, LaunchSpec
from pipeline.engines.planning import Planner, SchemePlan, Setup
from pipeline.engines.protocol import Engine, ServerCommand, Startup
from pipeline.engines.serving import Serving
from pipeline.engines.tuning import Deployment
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.runtime.hardware import Device, Machine, gpu_variables

UNKNOWN_VERSION = "unknown"
MARK_ROOM = 16  # tokens of the context, for the mark that probes put before a chat
CHANGES_SPEED = re.compile(r"(OMP|MKL|KMP|NCCL|TORCH\w*|PYTORCH|TRITON)_\w+|LD_PRELOAD")


class _NoPlanner(Planner):
    def predict(
        self, config: Config, scheme: str, layout: Layout | None, setup: Setup, quantized: bool
    ) -> SchemePlan:
        reason = "unknown: only starting your own server shows whether it serves this."
        group = layout.group_size if layout else None
        return SchemePlan(scheme=scheme, runs=None, reason=reason, group_size=group)


def _only_as_a_script() -> NoReturn:
    raise BadInput(
        "This release runs on a server whose image and config file tuneship doesn't know. Render "
        "it with --to shell, and run that script in your own image."
    )


class _CommandServing(Serving):
    """The command itself names the model and the address."""

    program = ()
    health_path = "/health"
    config_usage = ""

    def name_flags(self, name: str) -> dict[str, Any]:
        return {}

    def listen_flags(self, host: str, port: int) -> dict[str, Any]:
        return {}

    def image(self, version: str) -> str:
        _only_as_a_script()

    def config(self, model: str, flags: Mapping[str, Any]) -> dict[str, Any]:
        _only_as_a_script()


class CustomServer(Engine):
    """`command` has placeholders. It is empty where the launch brings a manifest's command."""

    dialect: ClassVar = NegotiatedDialect()
    planner: ClassVar = _NoPlanner()
    serving: ClassVar = _CommandServing()
    tested_versions: ClassVar = ()
    api_key_variable: ClassVar = API_KEY_VARIABLE
    speed_variables: ClassVar = CHANGES_SPEED

    @property
    def release(self) -> str:
        return self.version

    def __str__(self) -> str:
        version = "" if self.version == UNKNOWN_VERSION else f" {self.version}"
        return f"{self.title}{version} (your own server)"

    @classmethod
    def find(
        cls,
        command: Sequence[str] | None,
        machine: Machine,
        env: Mapping[str, str] | None = None,
        flags: Mapping[str, Any] | None = None,
    ) -> Self:
        if command:
            command_template.remember_secrets(command)
            command_template.refuse_invalid(command, cls.name)
            cls._require_program(command[0], env or {})
            check_same_gpus(cls.title, command, machine, env or {})
        return cls(command=tuple(command or ()), version=UNKNOWN_VERSION, origin="named")

    @classmethod
    def _require_program(cls, program: str, env: Mapping[str, str]) -> None:
        if not shutil.which(program, path=env.get("PATH")):
            where = "at the path that it gives" if "/" in program else "on PATH"
            fix = "install it there" if "/" in program else "install it, or add its folder to PATH"
            raise EnvironmentFailure(
                f"The command of {cls.title} runs {PurePath(program).name}, and there is no such "
                f"program {where}. tuneship doesn't install your own server, so {fix}."
            )

    @classmethod
    def target_release(cls, version: str | None, cpu: bool = False) -> str:
        return version or UNKNOWN_VERSION

    @classmethod
    def default_schemes(cls, device: Device) -> list[str]:
        return [cls.unquantized_scheme]

    @classmethod
    def arguments(cls, flags: Mapping[str, Any]) -> list[str]:
        """A name and its value are separate words, which every parser reads."""
        words = []
        for name, value in flags.items():
            if value is not None:
                words.append(flag_word(name))
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += [one if isinstance(one, str) else json.dumps(one) for one in values]
        return words

    @classmethod
    def read_arguments(cls, words: Sequence[str]) -> dict[str, Any]:
        flags: dict[str, list[str]] = {}
        values = None
        for word in words:
            if named := re.fullmatch(
                r"(?:--(?=..)|-(?=.$))([a-zA-Z][\w.-]*)(?:=(.*))?", word, re.S
            ):
                values = flags[named[1]] = [] if named[2] is None else [named[2]]
            elif values is None:
                raise BadInput(f"After --, start with one of {cls.title}'s flags, as in --name 1.")
            else:
                values.append(word)
        return {name: one[0] if len(one) == 1 else one or True for name, one in flags.items()}

    def refuse_invalid_flags(self, flags: Mapping[str, Any], source: str = "engine.flags") -> None:
        if off := next((name for name, value in flags.items() if value is False), None):
            raise BadInput(
                f"The flag {off} of {self.title} is false, which servers spell in different ways. "
                f'Leave it out, write no-{off}: true, or write {off}: "false" in quotes.'
            )

    def server_command(
        self, launch: LaunchSpec, host: str, port: int, private: bool
    ) -> ServerCommand:
        template = self.command or launch.command
        command_template.refuse_invalid(template, self.name)
        self._require_program(template[0], launch.env)
        ours = {"PYTHONUNBUFFERED": "1", **launch.env}
        ours |= gpu_variables({**os.environ, **ours})
        ours |= container.gpu_choice(template, {**os.environ, **ours})
        model = launch.model.absolute()
        values = {"model": str(model), "host": host, "port": str(port), "name": launch.served_name}
        words = [command_template.filled(word, values) for word in template]
        words = container.with_variables(container.with_mounts(words, [model]), ours)
        return ServerCommand([*words, *self.arguments(launch.resolved_flags())], os.environ | ours)

    def connect(self, endpoint: Endpoint, launch: LaunchSpec) -> Endpoint | None:
        is_named = any("{name}" in word for word in self.command or launch.command)
        return negotiate(endpoint, self.title, is_named)

    def served_version(self, endpoint: Endpoint) -> str:
        if self.version != UNKNOWN_VERSION:
            return self.version
        return reported_version(endpoint) or UNKNOWN_VERSION

    def published_command(self) -> list[str]:
        return command_template.published(self.command)

    @classmethod
    def read_startup(cls, log: str) -> Startup:
        return Startup()

    @classmethod
    def failure_cause(cls, log: str) -> str:
        """The log's last error, or else its last line. Paths in it are cut to their last part."""
        plain = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", "", log)  # colours and frames
        lines = [line.strip() for line in plain.splitlines() if line.strip()]
        errors = [
            f"{line}: {after}" if line.lower().rstrip(":") == "error" else line
            for line, after in zip(lines, [*lines[1:], ""], strict=False)
            if re.search(r"error|exception|fatal", re.sub(r"https?://\S+", "", line), re.I)
        ]
        cause = (errors or lines or ["it wrote nothing"])[-1]
        return re.sub(r"(?<![\w:/])(/[^\s/'\"]+)+/", "", cause)[:300]

    def context_length(self, config: Config, flags: Mapping[str, Any], asked: int | None) -> int:
        return (asked or context_length(config)) - MARK_ROOM

    @classmethod
    def overhead_bytes(cls, shape: Shape, device: Device, flags: Mapping[str, Any]) -> None:
        return None

    @classmethod
    def sharing_flags(cls, weights: int, kv_pool: int, device: Device) -> dict[str, Any]:
        return {}

    def launch_flags(self, deployment: Deployment, tuned: Sequence[Flag]) -> list[Flag]:
        pinned = deployment.recipe.engine.flags.items()
        return [
            Flag(name=name, value=one, reason=PINNED) for name, one in pinned if one is not None
        ]

    def launch_env(
        self, device: Device, env: Mapping[str, str], kv_pool: int | None
    ) -> dict[str, str]:
        return dict(env)

    @classmethod
    def runs_as_planned(cls, flags: Mapping[str, Any]) -> bool:
        return False


@cache
def custom_server(called: str, reads_gguf: bool) -> type[CustomServer]:
    """An engine's name belongs to its class, so each server gets a class of its own."""
    own = {"__module__": __name__, "name": called, "title": called}
    if reads_gguf:
        own["unquantized_scheme"] = GGUF_UNQUANTIZED
    return type(CustomServer.__name__, (CustomServer,), own)
