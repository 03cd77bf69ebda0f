"""Writes the locked requirements of the CUDA vLLM that tuneship installs.

    .venv/bin/python scripts/lock_engine.py

vLLM leaves most of its dependencies open, and their later releases break it. So they are resolved
as of the last day on which this vLLM was the newest, once for each Python, from wheels only.
"""

import subprocess
import sys

from pipeline.engines.vllm.install import GPU_REQUIREMENTS, PYTHONS
from pipeline.engines.vllm.versions import GPU_VERSION

AS_OF = "2026-08-09"
PLATFORMS = {"x86_64": "x86_64-manylinux_2_31", "aarch64": "aarch64-manylinux_2_34"}
HEADER = f"# vLLM {GPU_VERSION} and all that it needs, as of {AS_OF}. See scripts/lock_engine.py."


def resolve(python: str, platform: str) -> list[str]:
    command = [
        *(sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-header"),
        *("--no-annotate", "--only-binary=:all:", f"--exclude-newer={AS_OF}"),
        *(f"--python-version={python}", f"--python-platform={platform}"),
    ]
    wanted = f"vllm=={GPU_VERSION}"
    return subprocess.check_output(command, input=wanted, text=True).split()


def marker(targets: set[tuple[str, str]]) -> str:
    """The condition under which a pin applies, given its pairs of Python and processor."""
    if len(targets) == len(PYTHONS) * len(PLATFORMS):
        return ""
    terms = []
    for python in PYTHONS:
        machines = [machine for machine in PLATFORMS if (python, machine) in targets]
        version = f"python_version == '{python}'"
        if len(machines) == len(PLATFORMS):
            terms.append(version)
        else:
            terms += [f"({version} and platform_machine == '{one}')" for one in machines]
    return " ; " + " or ".join(terms)


def main() -> None:
    pins: dict[str, set[tuple[str, str]]] = {}
    for python in PYTHONS:
        for machine, platform in PLATFORMS.items():
            for pin in resolve(python, platform):
                pins.setdefault(pin, set()).add((python, machine))
    lines = [pin + marker(pins[pin]) for pin in sorted(pins, key=lambda pin: pin.split("=="))]
    GPU_REQUIREMENTS.write_text("\n".join([HEADER, *lines, ""]))


if __name__ == "__main__":
    main()
