"""Serving: how a release is started where tuneship is absent, and which settings are safe."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput

# Patterns for a variable's value.
SWITCH = r"(?i:0|1|true|false)"
NUMBER = r"-?\d{1,12}(\.\d{1,6})?"
CORES = r"auto|all|nobind|\d{1,4}([,|-]\d{1,4})*"
LOG_LEVEL = r"(?i:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|VERSION)"
QUANTITY_SUFFIX = r"(SIZE|SPACE|MB|BYTES|TIMEOUT|SECONDS|MS|S|INTERVAL|THRESHOLD|LEN)"  # of a name


@dataclass(frozen=True)
class LoadMetrics:
    """The names of two Prometheus gauges that count requests."""

    waiting: str
    running: str


class Serving(ABC):
    """An engine's part in `render` and `serve`. By default no setting is known to be safe."""

    program: tuple[str, ...]  # the words that come before the model's folder
    # For a `program` that reads no API key from the environment: words in its place that do.
    keyed_program: tuple[str, ...] = ()
    health_path: str
    metrics_path = "/metrics"
    config_usage: str  # a sentence on how to start it with its config file
    config_key_advice = ""  # how to set a key, if it reads none from the environment

    # Each maps a pattern for a variable's name to a pattern for its values.
    tuning_variables: Mapping[str, str] = {}  # hold no secret, so a manifest publishes them
    inert_variables: Mapping[str, str] = {}  # load no code or file, so they need no --trust

    @property
    def container_program(self) -> tuple[str, ...]:
        """`program` in its image, where it must take its key from `Engine.api_key_variable`."""
        return self.keyed_program or self.program

    def model_path(self, folder: str) -> str:
        """What follows `program`, for the model in this folder."""
        return folder

    def health_command(self, port: int) -> list[str]:
        """A command in its image that succeeds once the server is ready."""
        url = f"http://127.0.0.1:{port}{self.health_path}"
        return ["python3", "-c", f"import urllib.request as r; r.urlopen('{url}')"]

    def modelfile(self, folder: Path, flags: Mapping[str, Any], context: int | None) -> str:
        """An Ollama Modelfile for the model in this folder."""
        raise BadInput(
            "Only a release that llama.cpp won can be rendered for Ollama. Run the recipe with "
            "`engines: [llama.cpp]`, and render that release."
        )

    def is_inert_flag(self, name: str, value: object) -> bool:
        """Whether the flag, with this value, loads no code and no file outside the release."""
        return False

    def load_metrics(self, flags: Mapping[str, Any]) -> LoadMetrics | None:
        """What an autoscaler can read from a server with these flags, if anything."""
        return None

    @abstractmethod
    def name_flags(self, name: str) -> dict[str, Any]:
        """The flags by which clients ask for the model under this name."""

    @abstractmethod
    def listen_flags(self, host: str, port: int) -> dict[str, Any]: ...

    @abstractmethod
    def image(self, version: str) -> str:
        """The container image of this version, for a GPU."""

    @abstractmethod
    def config(self, model: str, flags: Mapping[str, Any]) -> dict[str, Any]:
        """The document of its YAML config file."""
