"""A profile as the files that start it. Every value is quoted by the format's own library."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pipeline.engine.flags import arguments, portable
from pipeline.engine.versions import target_version
from pipeline.errors import BadInput
from pipeline.manifest.schema import Manifest, Profile

IMAGE = "vllm/vllm-openai"
MOUNT, PORT = "/model", 8000


def _flags(manifest: Manifest, profile: Profile) -> dict[str, Any]:
    return profile.flag_values | {"served-model-name": manifest.name}


def command(manifest: Manifest, profile: Profile, model: str | Path) -> str:
    settings = [f"{name}={shlex.quote(value)}" for name, value in profile.env.items()]
    return " ".join(
        [
            *settings,
            shlex.join(["vllm", "serve", str(model), *arguments(_flags(manifest, profile))]),
        ]
    )


def _yaml(*documents: Any) -> str:
    return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True)


def _config(manifest: Manifest, profile: Profile, model: str) -> str:
    lines = [
        "# Start it with a space, not with =, which vLLM ignores: vllm serve --config FILE.yaml"
    ]
    lines += [f"# Set in the environment: {name}={value!r}" for name, value in profile.env.items()]
    return "\n".join([*lines, _yaml({"model": model} | portable(_flags(manifest, profile)))])


def _shell(manifest: Manifest, profile: Profile, model: str) -> str:
    return f'#!/bin/sh\nexec env {command(manifest, profile, model)} "$@"\n'


def _container(manifest: Manifest, profile: Profile) -> tuple[str, list[str]]:
    if profile.machine.device.is_cpu:
        raise BadInput(
            f"Profile {profile.name} was measured on a CPU, and {IMAGE} is a GPU image. Render it "
            "as config or shell."
        )
    flags = _flags(manifest, profile) | {"host": "0.0.0.0", "port": PORT}
    return f"{IMAGE}:v{target_version(profile.vllm)}", [MOUNT, *arguments(flags)]


def _literal(value: str) -> str:
    """Compose and Kubernetes both expand variables, and both read $$ as one dollar sign."""
    return value.replace("$", "$$")


def _dns_name(manifest: Manifest) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", manifest.name.lower())
    return (name if name[0].isalpha() else f"model-{name}")[:50].rstrip("-")


def _compose(manifest: Manifest, profile: Profile, model: str) -> str:
    image, words = _container(manifest, profile)
    gpus = {"driver": "nvidia", "count": profile.machine.count, "capabilities": ["gpu"]}
    ask = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{PORT}/health')"
    service = {
        "image": image,
        "entrypoint": ["vllm", "serve"],
        "command": [*map(_literal, words)],
        "environment": {name: _literal(value) for name, value in profile.env.items()},
        "volumes": [
            {"type": "bind", "source": _literal(model), "target": MOUNT, "read_only": True}
        ],
        "ports": [f"127.0.0.1:{PORT}:{PORT}"],
        "ipc": "host",
        "deploy": {"resources": {"reservations": {"devices": [gpus]}}},
        "healthcheck": {
            "test": ["CMD", "python3", "-c", ask],
            "interval": "10s",
            "start_period": "15m",
        },
    }
    return _yaml({"services": {_dns_name(manifest): service}})


def _kubernetes(manifest: Manifest, profile: Profile, model: str) -> str:
    (image, words), name = _container(manifest, profile), _dns_name(manifest)

    def probe(failures: int) -> dict[str, Any]:
        return {
            "httpGet": {"path": "/health", "port": PORT},
            "periodSeconds": 10,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    container = {
        "name": "vllm",
        "image": image,
        "command": ["vllm", "serve"],
        "args": [*map(_literal, words)],
        "env": [{"name": key, "value": _literal(value)} for key, value in profile.env.items()],
        "ports": [{"containerPort": PORT}],
        "resources": {"limits": {"nvidia.com/gpu": profile.machine.count}},
        "volumeMounts": [
            {"name": "release", "mountPath": MOUNT, "subPath": profile.weights, "readOnly": True},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
        "startupProbe": probe(90),
        "readinessProbe": probe(3),
        "livenessProbe": probe(6),
    }
    pod = {
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL
        "containers": [container],
        "volumes": [
            {"name": "release", "persistentVolumeClaim": {"claimName": name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    deployment = {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template}
    service = {"selector": {"app": name}, "ports": [{"port": PORT}]}
    return f"# The claim {name} must hold this release, as `tuneship pull` writes it.\n" + _yaml(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name},
            "spec": deployment,
        },
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service},
    )


RENDERERS: dict[str, Callable[[Manifest, Profile, str], str]] = {
    "config": _config,
    "shell": _shell,
    "compose": _compose,
    "kubernetes": _kubernetes,
}


def render(manifest: Manifest, profile: Profile, kind: str, release_folder: Path) -> str:
    return RENDERERS[kind](manifest, profile, os.fspath(release_folder / profile.weights))
