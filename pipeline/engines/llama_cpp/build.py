"""One build of llama-server: finding it, and whether it suits this machine."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.engines.installation import ask_command
from pipeline.engines.llama_cpp.install import pinned_programs
from pipeline.engines.llama_cpp.logs import failure_cause
from pipeline.engines.llama_cpp.programs import SERVER, Program
from pipeline.engines.protocol import Origin
from pipeline.errors import EnvironmentFailure
from pipeline.runtime.hardware import Device
from pipeline.runtime.ports import free_port

GPU_LINE = re.compile(r"^\s*((?:CUDA|ROCm|Vulkan|SYCL)\d+): ", re.M)
BUILD_YOUR_OWN = "For fair figures, build llama.cpp on this machine and put it on PATH."


def given_server(command: Sequence[str] | None) -> tuple[tuple[str, ...], Origin] | None:
    if command:
        return tuple(command), "named"
    return ((on_path,), "path") if (on_path := shutil.which(SERVER)) else None


def find_server(command: Sequence[str] | None) -> tuple[tuple[str, ...], Origin]:
    return given_server(command) or (
        (Program(pinned_programs() / SERVER).installed(),),
        "installed",
    )


def version_of(command: Sequence[str]) -> str:
    """The build's number, or its release where it has none, as outside a git checkout."""
    works, output = ask_command([*command, "--version"])
    found = re.search(r"^version: (\d+(?:\.\d+)*)\S*(?: \(build (\d+))?", output, re.M)
    if not works or not found:
        raise EnvironmentFailure(
            f"`{command[0]} --version` gave no llama.cpp version: {failure_cause(output)}"
        )
    # conda-forge's builds all call themselves 1, and only the package's record has the number.
    prefix = Path(shutil.which(command[0]) or command[0]).resolve().parent.parent
    for record in prefix.glob("conda-meta/llama.cpp-[0-9]*.json"):
        return record.name.split("-")[1]
    return found[2] if int(found[2] or 0) > 1 else found[1]


def describe(command: Sequence[str]) -> str:
    """Its devices and what it was compiled for. It prints the latter before it opens a model."""
    start = ["--model", os.devnull, "--host", "127.0.0.1", "--port", str(free_port())]
    asked = (["--list-devices"], [*start, "--verbosity", "4"])
    return "\n".join(ask_command([*command, *words])[1] for words in asked)


def cpu_has_avx2() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx2" in info.read_text().split()


def shortcomings(description: str, device: Device, has_avx2: bool) -> Iterator[tuple[str, str]]:
    """Each way in which the build doesn't suit the device: in a few words, and in a sentence."""
    gpus = GPU_LINE.findall(description)
    if not device.is_cpu and not gpus:
        cause = f"has no backend that sees the {device.name}, so it runs on the CPU"
        yield "on the CPU, with no GPU backend", cause
    elif not device.is_cpu and not gpus[0].startswith("CUDA"):
        yield "without CUDA", f"uses the {device.name} as {gpus[0]}, which is slower than CUDA"
    elif not device.is_cpu and (listed := re.search(r"ARCHS = ([\d,]+)", description)):
        built = [int(one) // 10 for one in re.findall(r"\d+", listed[1])]
        usable = [one for one in built if one <= device.capability]
        has = (
            f"has CUDA code for compute capability {', '.join(f'{one / 10}' for one in built)}, "
            f"and the {device.name} has {device.capability / 10}"
        )
        if not usable:
            raise EnvironmentFailure(f"This build of llama.cpp {has}. {BUILD_YOUR_OWN}")
        if max(usable) // 10 != device.capability // 10:
            yield "with no code for this card", f"{has}, so at best it runs an older card's kernels"
    features = re.search(r"\| CPU : .*", description)
    if (device.is_cpu or not gpus) and has_avx2 and features and "AVX2 = 1" not in features[0]:
        yield "without AVX2", "has no AVX2 code, although this CPU has AVX2, so it is slower"
