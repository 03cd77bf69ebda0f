"""A profile's flags, variables and image, as every rendered format needs them."""

import re
from collections.abc import Callable
from typing import Any

from pipeline.engines.vllm.flags import arguments
from pipeline.engines.vllm.versions import target_version
from pipeline.errors import BadInput
from pipeline.manifest.environment import flag_variable, is_withheld, is_withheld_flag
from pipeline.manifest.schema import Manifest, Profile

IMAGE = "vllm/vllm-openai"
MOUNT, PORT = "/model", 8000
LISTEN = {"host": "0.0.0.0", "port": PORT}
API_KEY = "VLLM_API_KEY"
START_MINUTES = 15

Spelling = Callable[[str], str]


def served_flags(manifest: Manifest, profile: Profile) -> dict[str, Any]:
    return profile.flag_values | {"served-model-name": manifest.name}


def spelled_arguments(flags: dict[str, Any], text: Spelling, variable: Spelling) -> list[str]:
    """The flags as words. `text` escapes a word, and `variable` refers to a withheld value."""
    words = []
    for name, value in flags.items():
        if is_withheld_flag(name, value):
            words.append(f"--{name}={variable(flag_variable(name))}")
        else:
            words += map(text, arguments({name: value}))
    return words


def spelled_environment(profile: Profile, text: Spelling, variable: Spelling) -> dict[str, str]:
    return {
        name: variable(name) if is_withheld(name, value) else text(value)
        for name, value in profile.env.items()
    }


def container_image(profile: Profile) -> str:
    if profile.machine.device.is_cpu:
        raise BadInput(
            f"Profile {profile.name} was measured on a CPU, and {IMAGE} is a GPU image. Render it "
            "as config or shell."
        )
    return f"{IMAGE}:v{target_version(profile.vllm)}"


def escape_dollars(value: str) -> str:
    """Compose and Kubernetes both expand variables, and both read $$ as one dollar sign."""
    return value.replace("$", "$$")


def dns_name(manifest: Manifest) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", manifest.name.lower())
    return (name if name[0].isalpha() else f"model-{name}")[:50].rstrip("-")
