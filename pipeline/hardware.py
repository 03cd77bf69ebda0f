"""The devices that tuneship can plan for, and the one in this machine."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from pipeline import host
from pipeline.errors import BadInput
from pipeline.record import Record

GIB = 2**30
MIB = 2**20


class Device(Record):
    name: str
    capability: int  # 90 for compute capability 9.0; 0 for a CPU
    memory_bytes: int
    bandwidth_gbps: float | None = None
    tflops: float | None = None  # dense 16-bit, with 32-bit accumulation
    avx512: bool = True

    @property
    def is_cpu(self) -> bool:
        return self.capability == 0


class Machine(Record):
    device: Device
    count: int = 1
    driver: str | None = None
    cuda: int | None = None  # the newest CUDA that the driver runs: 13000 for 13.0


# Compute capability, MiB, GB/s and TFLOP/s, from the vendors' datasheets.
_CARDS = {
    "T4": (75, 15360, 320, 65),
    "A10": (86, 23028, 600, 125),
    "A10G": (86, 23028, 600, 70),
    "L4": (89, 23034, 300, 121),
    "L40S": (89, 46068, 864, 362),
    "RTX 3090": (86, 24576, 936, 71),
    "RTX 4090": (89, 24564, 1008, 165),
    "RTX 5090": (120, 32607, 1792, 209),
    "A100": (80, 81920, 2039, 312),
    "A100 40GB": (80, 40960, 1555, 312),
    "H100": (90, 81559, 3350, 989),
    "H100 PCIe": (90, 81559, 2000, 756),
    "H200": (90, 143771, 4800, 989),
    "B200": (100, 183359, 8000, 2250),
}
CUSTOM_EXAMPLE = "sm=8.6,memory=48,bandwidth=768,tflops=155"


def _words(name: str) -> set[str]:
    spaced = re.sub(r"rtx(?=\d)", "rtx ", name.lower())
    return set(re.findall(r"[a-z0-9]+", spaced)) - {"rtx"}


def known_card(name: str) -> Device | None:
    """Recognise `4090`, `rtx-4090` and `NVIDIA GeForce RTX 4090` alike."""
    matches = [card for card in _CARDS if _words(card) <= _words(name)]
    if not matches or _words(name) & {"laptop", "ti", "nvl"}:
        return None
    card = max(matches, key=len)
    capability, memory, bandwidth, tflops = _CARDS[card]
    return Device(
        name=card,
        capability=capability,
        memory_bytes=memory * MIB,
        bandwidth_gbps=bandwidth,
        tflops=tflops,
    )


def _custom_card(description: str) -> Device:
    try:
        pairs = (part.split("=") for part in description.lower().split(","))
        given = {key.strip(): float(value) for key, value in pairs}
        if set(given) - {"sm", "memory", "bandwidth", "tflops"} or min(given.values()) <= 0:
            raise ValueError
        return Device(
            name=description,
            capability=round(given["sm"] * 10 if given["sm"] < 20 else given["sm"]),
            memory_bytes=int(given["memory"] * GIB),
            bandwidth_gbps=given.get("bandwidth"),
            tflops=given.get("tflops"),
        )
    except (KeyError, ValueError, OverflowError):
        raise BadInput(
            f"Can't read the card {description!r}. Write it as {CUSTOM_EXAMPLE}: compute "
            "capability and GiB, then optionally GB/s and 16-bit TFLOP/s."
        ) from None


def device_named(name: str) -> Device:
    if name.strip().lower() == "cpu":
        return local_cpu()
    if "=" in name:
        return _custom_card(name)
    if card := known_card(name):
        return card
    raise BadInput(
        f"Unknown GPU {name!r}. Choose from {', '.join(_CARDS)} and CPU, "
        f"or describe it as {CUSTOM_EXAMPLE}."
    )


def local_cpu() -> Device:
    info = Path("/proc/cpuinfo")
    avx512 = info.exists() and "avx512f" in info.read_text()
    return Device(name="CPU", capability=0, memory_bytes=host.total_memory(), avx512=avx512)


def _visible_gpus() -> list[object]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    return [
        handle
        for wanted in filter(None, map(str.strip, chosen.split(",")))
        for index, handle in enumerate(handles)
        if wanted == str(index) or pynvml.nvmlDeviceGetUUID(handle).startswith(wanted)
    ]


def gpu_ids() -> list[str]:
    return [pynvml.nvmlDeviceGetUUID(handle) for handle in _visible_gpus()]


def this_machine() -> Machine:
    gpus = _visible_gpus()
    if not gpus:
        return Machine(device=local_cpu())
    name = pynvml.nvmlDeviceGetName(gpus[0])
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(gpus[0])
    found = {
        "capability": major * 10 + minor,
        "memory_bytes": pynvml.nvmlDeviceGetMemoryInfo(gpus[0]).total,
    }
    card = known_card(name)
    return Machine(
        device=card.model_copy(update=found) if card else Device(name=name, **found),
        count=len(gpus),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        cuda=pynvml.nvmlSystemGetCudaDriverVersion(),
    )


def free_bytes(device: Device) -> int:
    """Memory that is free right now on this machine's `device`."""
    if device.is_cpu:
        return host.free_memory()
    return int(pynvml.nvmlDeviceGetMemoryInfo(_visible_gpus()[0]).free)


def other_users(device: Device) -> str | None:
    """What shows that something else is on this machine's `device`."""
    if device.is_cpu:
        busy = psutil.cpu_percent(0.5)
        return f"The CPU is {busy:.0f}% busy" if busy > 40 else None
    for handle in _visible_gpus():
        try:
            held = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            if (busy := pynvml.nvmlDeviceGetUtilizationRates(handle).gpu) > 10:
                time.sleep(1.2)  # it is the last second's, which may be a step that has just ended
                busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        except pynvml.NVMLError:  # a MIG slice reports neither
            continue
        if held > 1.5 * GIB or busy > 10:
            return f"Other processes hold {held / GIB:.1f} GiB of the GPU, which is {busy}% busy"
    return None


def is_throttled() -> bool:
    """Busy and slow on little power. A card at its own power limit is slow too, which is usual."""
    for gpu in _visible_gpus():
        with suppress(pynvml.NVMLError):
            clock = pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM)
            if (
                clock < 0.6 * pynvml.nvmlDeviceGetMaxClockInfo(gpu, pynvml.NVML_CLOCK_SM)
                and pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu >= 80
                and pynvml.nvmlDeviceGetPowerUsage(gpu)
                < 0.5 * pynvml.nvmlDeviceGetPowerManagementDefaultLimit(gpu)
            ):
                return True
    return False
