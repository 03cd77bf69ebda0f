"""A profile as a vLLM config, a script or a Compose file. Each format's own library quotes it."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pipeline.engines.vllm.flags import portable
from pipeline.manifest.environment import flag_variable, is_withheld, is_withheld_flag
from pipeline.manifest.launch_command import (
    API_KEY,
    LISTEN,
    MOUNT,
    PORT,
    START_MINUTES,
    container_image,
    dns_name,
    escape_dollars,
    served_flags,
    spelled_arguments,
    spelled_environment,
)
from pipeline.manifest.schema import Manifest, Profile


def to_yaml(*documents: Any) -> str:
    return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True)


def _required(name: str) -> str:
    """A variable that must be set, in the syntax that the shell and Compose share."""
    return f"${{{name}:?must be set in the environment}}"


def _shell_variable(name: str) -> str:
    return f'"{_required(name)}"'


def _shell_settings(profile: Profile) -> list[str]:
    settings = spelled_environment(profile, shlex.quote, _shell_variable)
    return [f"{name}={value}" for name, value in settings.items()]


def _shell_words(manifest: Manifest, profile: Profile, model: str | Path) -> list[str]:
    words = spelled_arguments(served_flags(manifest, profile), shlex.quote, _shell_variable)
    return ["vllm", "serve", shlex.quote(str(model)), *words]


def command(manifest: Manifest, profile: Profile, model: str | Path) -> str:
    """The launch as one line for a shell."""
    return " ".join([*_shell_settings(profile), *_shell_words(manifest, profile, model)])


def _shell(manifest: Manifest, profile: Profile, model: str) -> str:
    exports = "".join(f"export {setting}\n" for setting in _shell_settings(profile))
    return f'#!/bin/sh\n{exports}exec {" ".join(_shell_words(manifest, profile, model))} "$@"\n'


def _config(manifest: Manifest, profile: Profile, model: str) -> str:
    lines = [
        "# Start it with a space, not with =, which vLLM ignores: vllm serve --config FILE.yaml"
    ]
    for name, value in profile.env.items():
        shown = ", whose value is not published" if is_withheld(name, value) else f"={value!r}"
        lines.append(f"# Set in the environment: {name}{shown}")
    flags = {}
    for name, value in served_flags(manifest, profile).items():
        if is_withheld_flag(name, value):
            lines.append(f'# Add to the command: --{name}="${flag_variable(name)}"')
        else:
            flags[name] = value
    return "\n".join([*lines, to_yaml({"model": model} | portable(flags))])


def _compose(manifest: Manifest, profile: Profile, model: str) -> str:
    flags = served_flags(manifest, profile) | LISTEN
    gpus = {"driver": "nvidia", "count": profile.machine.count, "capabilities": ["gpu"]}
    ask = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{PORT}/health')"
    service = {
        "image": container_image(profile),
        "entrypoint": ["vllm", "serve"],
        "command": [MOUNT, *spelled_arguments(flags, escape_dollars, _required)],
        # Compose passes a variable with no value through, if it is set.
        "environment": {API_KEY: None, **spelled_environment(profile, escape_dollars, _required)},
        "volumes": [
            {"type": "bind", "source": escape_dollars(model), "target": MOUNT, "read_only": True}
        ],
        "ports": [f"127.0.0.1:{PORT}:{PORT}"],
        "ipc": "host",
        "deploy": {"resources": {"reservations": {"devices": [gpus]}}},
        "healthcheck": {
            "test": ["CMD", "python3", "-c", ask],
            "interval": "10s",
            "start_period": f"{START_MINUTES}m",
        },
    }
    return to_yaml({"services": {dns_name(manifest): service}})


RENDERERS: dict[str, Callable[[Manifest, Profile, str], str]] = {
    "config": _config,
    "shell": _shell,
    "compose": _compose,
}


def render(manifest: Manifest, profile: Profile, kind: str, release_folder: Path) -> str:
    return RENDERERS[kind](manifest, profile, os.fspath(release_folder / profile.weights))
