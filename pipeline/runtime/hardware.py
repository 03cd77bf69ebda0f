"""The devices that tuneship can plan for, and the one in this machine."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pynvml

from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.record import Record
from pipeline.runtime import host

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
# Run in a process of its own, since CUDA reads its variables once and doesn't survive a fork.
_LIST_CUDA_DEVICES = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0)
cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    cuda.cuDeviceGetUuid(raw, device)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


def _words(name: str) -> set[str]:
    spaced = re.sub(r"rtx(?=\d)", "rtx ", name.lower())
    return set(re.findall(r"[a-z0-9]+", spaced)) - {"rtx"}


def known_card(name: str) -> Device | None:
    """Recognise `4090`, `rtx-4090` and `NVIDIA GeForce RTX 4090` alike."""
    matches = [card for card in _CARDS if _words(card) <= _words(name)]
    if not matches or _words(name) & {"laptop", "ti", "nvl", "mig"}:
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


@contextmanager
def _reading_nvml() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise EnvironmentFailure(
            f"NVIDIA's driver can't describe the GPU: {error}. See what nvidia-smi says, or "
            "choose another GPU with CUDA_VISIBLE_DEVICES."
        ) from None


def _cards() -> list[object]:
    """NVML's handles of the cards that this process may use, in the order of the PCI bus."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError_NoPermission):  # another job's, which CUDA skips too
            cards.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return cards


def _are_mixed(cards: list[object]) -> bool:
    return len({pynvml.nvmlDeviceGetName(card) for card in cards}) > 1


@cache
def _fastest_first() -> list[str]:
    """The cards' UUIDs in CUDA's default order, which only CUDA knows."""
    env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _LIST_CUDA_DEVICES]
    env["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()


def _is_slice(gpu: object) -> bool:
    return str(pynvml.nvmlDeviceGetUUID(gpu)).startswith("MIG-")


def _slices(card: object) -> list[object]:
    """The MIG slices of a card. A whole card has none."""
    slices = []
    with suppress(pynvml.NVMLError):  # most cards have no MIG
        if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with suppress(pynvml.NVMLError):  # an empty place, or another job's slice
                    slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return slices


def _named(entry: str, cards: list[object]) -> object | None:
    """What one entry of CUDA_VISIBLE_DEVICES names: an index, or the start of one UUID."""
    if entry.isdecimal():
        return cards[int(entry)] if int(entry) < len(cards) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    gpus = [gpu for card in cards for gpu in (card, *_slices(card))]
    matches = [gpu for gpu in gpus if pynvml.nvmlDeviceGetUUID(gpu).startswith(entry)]
    return matches[0] if len(matches) == 1 else None


@_reading_nvml()
def _visible_gpus(env: Mapping[str, str] = os.environ) -> list[object]:
    """NVML's handles of the GPUs that CUDA shows a process with `env`, in CUDA's order."""
    gpus = cards = _cards()
    if _are_mixed(cards) and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        rank = {uuid: place for place, uuid in enumerate(_fastest_first())}
        cards.sort(key=lambda card: rank.get(pynvml.nvmlDeviceGetUUID(card), len(rank)))
    if (chosen := env.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = []
        for entry in chosen.split(","):
            if (gpu := _named(entry.strip(), cards)) is None:
                break  # as CUDA does at the first invalid entry
            gpus.append(gpu)
    # A process gets one MIG slice, and no whole card beside it.
    slices = [one for gpu in gpus for one in ([gpu] if _is_slice(gpu) else _slices(gpu))]
    return slices[:1] or gpus


@_reading_nvml()
def gpu_ids(env: Mapping[str, str] = os.environ) -> list[str]:
    return [pynvml.nvmlDeviceGetUUID(gpu) for gpu in _visible_gpus(env)]


@_reading_nvml()
def gpu_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The same choice of GPUs as in `env`, numbered so that CUDA and NVML agree on it.

    vLLM too takes CUDA's numbers for NVML's, and among unlike cards they differ.
    """
    if not _are_mixed(cards := _cards()):
        return {}
    by_bus, chosen = [pynvml.nvmlDeviceGetUUID(card) for card in cards], gpu_ids(env)
    numbers = [str(by_bus.index(uuid)) if uuid in by_bus else uuid for uuid in chosen]
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(numbers)}


def _memory(gpu: object) -> tuple[int, int]:
    """Total and free bytes."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    except pynvml.NVMLError_NotSupported:  # unified memory, as on GB10
        return host.total_memory(), host.free_memory()
    return int(memory.total), int(memory.free)


def _describe(gpu: object) -> Device:
    card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(gpu) if _is_slice(gpu) else gpu
    name, memory = pynvml.nvmlDeviceGetName(gpu), _memory(gpu)[0]
    if _is_slice(gpu) and "mig" not in _words(name):  # never the whole card's name or speeds
        name = f"{name} MIG {memory / GIB:.0f}gb"
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    found = {"capability": major * 10 + minor, "memory_bytes": memory}
    known = known_card(name)
    return known.model_copy(update=found) if known else Device(name=name, **found)


@_reading_nvml()
def this_machine() -> Machine:
    gpus = _visible_gpus()
    if not gpus:
        return Machine(device=local_cpu())
    # vLLM takes GPUs from the first on, so only the like cards in front count.
    alike = [n for n in range(1, len(gpus) + 1) if not _are_mixed(gpus[:n])]
    return Machine(
        device=_describe(gpus[0]),
        count=max(alike),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        cuda=pynvml.nvmlSystemGetCudaDriverVersion(),
    )


@_reading_nvml()
def free_bytes(device: Device) -> int:
    """Memory that is free right now on this machine's `device`."""
    return host.free_memory() if device.is_cpu else _memory(_visible_gpus()[0])[1]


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
        except pynvml.NVMLError:  # a MIG slice has no utilization, and GB10 no memory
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


def gpu_busy_share() -> float | None:
    """The share of NVML's last sample period in which the busiest GPU ran a kernel."""
    shares = []
    for gpu in _visible_gpus():
        with suppress(pynvml.NVMLError):  # a MIG slice has no utilization
            shares.append(float(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu) / 100)
    return max(shares, default=None)
