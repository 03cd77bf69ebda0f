"""A stand-in for NVIDIA's management library, which fails where the real one does."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from pipeline.runtime.hardware import GIB


@dataclass
class Gpu:
    name: str
    uuid: str
    capability: tuple[int, int] | None  # a MIG slice has none of its own
    gib: int | None  # None for unified memory
    slices: list["Gpu"] = field(default_factory=list)


def _fail(code=pynvml.NVML_ERROR_NOT_SUPPORTED):
    raise pynvml.NVMLError(code)


def _memory(gpu):
    if gpu.slices:
        _fail(pynvml.NVML_ERROR_NO_PERMISSION)
    if gpu.gib is None:
        _fail()
    return SimpleNamespace(total=gpu.gib * GIB, free=gpu.gib * GIB, used=0)


def stand_in_for_nvml(monkeypatch):
    """Returns the machine's cards, in the bus's order, for the test to fill."""
    cards = []
    answers = {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "SystemGetCudaDriverVersion": lambda: 13000,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda index: cards[index],
        "DeviceGetName": lambda gpu: gpu.name,
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetCudaComputeCapability": lambda gpu: gpu.capability or _fail(),
        "DeviceGetMemoryInfo": _memory,
        "DeviceGetUtilizationRates": lambda _: _fail(),
        "DeviceGetMigMode": lambda gpu: [1, 1] if gpu.slices else _fail(),
        "DeviceGetMaxMigDeviceCount": lambda _: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda gpu, index: (
            gpu.slices[index] if index < len(gpu.slices) else _fail(pynvml.NVML_ERROR_NOT_FOUND)
        ),
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda part: next(
            card for card in cards if part in card.slices
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return cards
