"""Slots as torch tensors."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pipeline.checkpoint.tensors import Slot, create_shard

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def read(slot: Slot, rows: tuple[int, int] | None = None) -> Tensor:
    shape = (rows[1] - rows[0], *slot.shape[1:]) if rows else slot.shape
    tensor = torch.empty(shape, dtype=DTYPES[slot.dtype])
    slot.read_into(_bytes(tensor), rows[0] * slot.row_bytes if rows else 0)
    return tensor


def write(slot: Slot, tensor: Tensor, first_row: int = 0) -> None:
    assert tensor.dtype == DTYPES[slot.dtype]
    slot.write(_bytes(tensor.contiguous()), first_row * slot.row_bytes)


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Slot]:
    kinds = {name: (DTYPE_NAMES[t.dtype], tuple(t.shape)) for name, t in tensors.items()}
    slots = create_shard(path, kinds)
    for name, slot in slots.items():
        write(slot, tensors[name])
    return slots
