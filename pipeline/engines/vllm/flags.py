"""`vllm serve` flags, in the spelling that every supported version reads alike."""

import json
from collections.abc import Mapping
from typing import Any


def portable(flags: Mapping[str, Any]) -> dict[str, Any]:
    """`x: false` becomes `no-x: true`, and null is left out: 0.26 misreads both in YAML."""
    return {
        f"no-{name}" if value is False else name: True if value is False else value
        for name, value in flags.items()
        if value is not None
    }


def arguments(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in portable(flags).items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words
