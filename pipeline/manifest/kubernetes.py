"""A release as a Kubernetes Deployment, its Service and the claim that holds its weights.

Each release has a folder on the claim, named after its digest. So a new release changes the pod
template, which starts a rollout, and a rollback finds the earlier weights still there.
"""

import math
import re
import shlex
from dataclasses import dataclass
from typing import Any

from pipeline.errors import BadInput
from pipeline.manifest.environment import flag_variable, is_withheld, is_withheld_flag
from pipeline.manifest.files import MANIFEST
from pipeline.manifest.launch_command import (
    PORT,
    START_MINUTES,
    container_arguments,
    container_image,
    container_mounts,
    dns_name,
    engine_of,
    escape_dollars,
)
from pipeline.manifest.render import to_yaml
from pipeline.manifest.schema import Manifest, Profile
from pipeline.runtime.hardware import GIB, MIB, Device

RELEASES, LOGIN = "/releases", "/login"
PROBE_SECONDS = 10
PROGRESS_MINUTES = START_MINUTES + 45  # the image and the weights are fetched first
# Both scripts get the release's folder as $1. The manifest arrives last, so it marks a whole one.
WAIT = f"""mkdir -p "$1"
[ -e "$1/{MANIFEST}" ] || echo "Waiting for the release in $1. The YAML says how to copy it."
until [ -e "$1/{MANIFEST}" ]; do sleep 2; done
"""
PULL = f"""[ -e "$1/{MANIFEST}" ] && exit
rm -rf "$1" "$1.new"
tuneship pull "$2" --out "$1.new" --json > "$1.json" || exit
grep -qF "$3" "$1.json" || {{ echo "$2 is not the release that was rendered, $3." >&2; exit 1; }}
rm "$1.json"
mv "$1.new" "$1"
"""
# GPU feature discovery's product labels, where they are not just NVIDIA-<the card's name>.
PRODUCTS = {
    "T4": ["Tesla-T4"],
    "A100": ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"],
    "A100 40GB": ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"],
    "H100": ["NVIDIA-H100-80GB-HBM3"],
}


@dataclass(frozen=True)
class Source:
    """Where the volume gets a release from."""

    digest: str
    location: str  # the reference to its exact version, or its folder on this machine

    @property
    def folder(self) -> str:
        return "sha256-" + self.digest.removeprefix("sha256:")[:16]

    @property
    def is_remote(self) -> bool:
        return "://" in self.location


def _label(name: str, operator: str, *values: object) -> dict[str, Any]:
    requirement = {"key": f"nvidia.com/gpu.{name}", "operator": operator}
    return {**requirement, "values": [*map(str, values)]} if values else requirement


def _products(device: Device) -> list[str]:
    name = re.sub(r"[^A-Za-z0-9]+", "-", re.sub(r"^RTX (?=\d0[5-9]0)", "GeForce RTX ", device.name))
    name = name if name.startswith(("NVIDIA", "Tesla", "Quadro")) else f"NVIDIA-{name}"
    return PRODUCTS.get(device.name, [name[:63].rstrip("-")])


def _affinity(device: Device, any_gpu: bool) -> dict[str, Any]:
    """Prefers the measured card. Requires its architecture and memory of nodes that have labels."""

    def alike() -> dict[str, Any]:
        major, minor = divmod(device.capability, 10)
        return {
            "matchExpressions": [
                _label("compute.major", "In", major),
                _label("compute.minor", "In", minor),
                # ECC and the driver change the reported size by a few percent.
                _label("memory", "Gt", int(device.memory_bytes / MIB * 0.9)),
            ]
        }

    same = {"matchExpressions": [_label("product", "In", *_products(device))]}
    affinity: dict[str, Any] = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "preference": same},
            {"weight": 50, "preference": alike()},
        ]
    }
    if not any_gpu:
        unlabelled = {"matchExpressions": [_label("compute.major", "DoesNotExist")]}
        affinity["requiredDuringSchedulingIgnoredDuringExecution"] = {
            "nodeSelectorTerms": [alike(), unlabelled]
        }
    return {"nodeAffinity": affinity}


def _secret_variables(profile: Profile) -> list[str]:
    flags = profile.flag_values.items()
    return [
        *(name for name, value in profile.env.items() if is_withheld(name, value)),
        *(flag_variable(name) for name, value in flags if is_withheld_flag(name, value)),
    ]


def _environment(profile: Profile, secret: str) -> list[dict[str, Any]]:
    def from_secret(name: str, optional: bool) -> dict[str, Any]:
        return {"valueFrom": {"secretKeyRef": {"name": secret, "key": name, "optional": optional}}}

    key = engine_of(profile).api_key_variable
    variables = {
        key: from_secret(key, optional=True),
        **{name: {"value": escape_dollars(value)} for name, value in profile.env.items()},
        **{name: from_secret(name, optional=False) for name in _secret_variables(profile)},
    }
    return [{"name": name, **value} for name, value in variables.items()]


def _probe(path: str, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": path, "port": PORT},
        "periodSeconds": PROBE_SECONDS,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _server(manifest: Manifest, profile: Profile, source: Source) -> dict[str, Any]:
    engine, gpus = engine_of(profile), profile.machine.count
    health = engine.serving.health_path
    artifacts = [
        {
            "name": "release",
            "mountPath": mount,
            "subPath": f"{source.folder}/{profile.artifacts[role]}",
            "readOnly": True,
        }
        for role, mount in container_mounts(profile).items()
    ]
    return {
        "name": engine.name,
        "image": container_image(profile),
        "command": list(engine.serving.program),
        "args": container_arguments(manifest, profile, lambda name: f"$({name})"),
        "env": _environment(profile, dns_name(manifest)),
        "ports": [{"containerPort": PORT}],
        "resources": {
            # A core each for the API server, the scheduler and every GPU's worker.
            "requests": {"cpu": str(2 + gpus), "memory": f"{8 * gpus}Gi", "nvidia.com/gpu": gpus},
            "limits": {"nvidia.com/gpu": gpus},
        },
        "volumeMounts": [*artifacts, {"name": "shm", "mountPath": "/dev/shm"}],
        "startupProbe": _probe(health, START_MINUTES * 60 // PROBE_SECONDS),
        "readinessProbe": _probe(health, 3),
        "livenessProbe": _probe(health, 6),
    }


def _filler(profile: Profile, source: Source, pull_image: str | None, login: str) -> dict[str, Any]:
    """The init container, which pulls the release or waits until it has been copied in."""
    folder = f"{RELEASES}/{source.folder}"
    words = [PULL, "fill", folder, source.location, source.digest]
    if not pull_image:
        words = [WAIT, "fill", folder]
    container: dict[str, Any] = {
        "name": "fill",
        "image": pull_image or container_image(profile),
        "command": ["sh", "-c", *map(escape_dollars, words)],
        "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
        "volumeMounts": [{"name": "release", "mountPath": RELEASES}],
    }
    if pull_image:
        container["envFrom"] = [{"secretRef": {"name": login, "optional": True}}]
        container["env"] = [{"name": "DOCKER_CONFIG", "value": LOGIN}]
        container["volumeMounts"].append({"name": "login", "mountPath": LOGIN, "readOnly": True})
    return container


def _claim(manifest: Manifest) -> dict[str, Any]:
    # Room for three releases, in coarse steps: applying a claim with a smaller size is an error.
    needed = 3 * sum(file.size for file in manifest.files.values())
    size = 100 * max(1, math.ceil(needed / (100 * GIB)))
    return {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": f"{size}Gi"}}}


def _instructions(manifest: Manifest, profile: Profile, source: Source, pulls: bool) -> str:
    name = dns_name(manifest)
    lines = [f"The release {source.digest}", f"is served from {source.folder} on the volume."]
    if pulls:
        lines += [
            f"The pod pulls it from {source.location},",
            f"with the login in the Secret {name}-registry, if there is one.",
        ]
    else:
        lines.append("Apply this file. The pod then waits until you copy the release in:")
        here = source.folder if source.is_remote else source.location
        if source.is_remote:
            lines.append("  " + shlex.join(["tuneship", "pull", source.location, "--out", here]))
        pack = shlex.join(["tar", "-chf", "-", "-C", here, *manifest.weights, MANIFEST])
        unpack = f"tar -xof - -C {RELEASES}/{source.folder}"
        lines.append(f"  {pack} | kubectl exec -i deploy/{name} -c fill -- {unpack}")
    if required := _secret_variables(profile):
        lines.append(f"The Secret {name} must hold {', '.join(required)}.")
    if (key := engine_of(profile).api_key_variable) not in required:
        lines.append(f"The server takes any request unless the Secret {name} holds {key}.")
    return "".join(f"# {line}\n" for line in "\n".join(lines).splitlines())


def render_kubernetes(
    manifest: Manifest,
    profile: Profile,
    source: Source,
    *,
    pull_image: str | None = None,
    claim: str | None = None,
    any_gpu: bool = False,
) -> str:
    """The YAML to apply. `claim` names an existing claim, and then none is rendered."""
    if claim is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", claim):
        raise BadInput(f"{claim!r} is no claim's name. Use lower-case letters, digits, - and dots.")
    if pull_image is not None and not re.fullmatch(r"\w[\w./:@-]*", pull_image):
        raise BadInput(f"{pull_image!r} is no image's name. Write it as HOST/REPOSITORY:TAG.")
    name = dns_name(manifest)
    login = f"{name}-registry"
    pod: dict[str, Any] = {
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL
        "affinity": _affinity(profile.machine.device, any_gpu),
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "initContainers": [_filler(profile, source, pull_image, login)],
        "containers": [_server(manifest, profile, source)],
        "volumes": [
            {"name": "release", "persistentVolumeClaim": {"claimName": claim or name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }
    if pull_image:
        pod["volumes"].append({"name": "login", "secret": {"secretName": login, "optional": True}})
        # Lets an image that doesn't run as root write to the volume.
        pod["securityContext"] = {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"}
    metadata = {"labels": {"app": name}, "annotations": {"tuneship/release": source.digest}}
    deployment = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # the old pod frees the GPU and the claim first
        "progressDeadlineSeconds": PROGRESS_MINUTES * 60,
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": metadata, "spec": pod},
    }
    objects = [
        ("apps/v1", "Deployment", deployment),
        ("v1", "Service", {"selector": {"app": name}, "ports": [{"port": PORT}]}),
    ]
    if not claim:
        objects.append(("v1", "PersistentVolumeClaim", _claim(manifest)))
    documents = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for version, kind, spec in objects
    ]
    return _instructions(manifest, profile, source, bool(pull_image)) + to_yaml(*documents)
