"""Safetensors files, read and written by offset: no torch, no mapping, constant memory."""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BadInput

MAX_HEADER_BYTES = 100 * 2**20
ITEM_BYTES = {
    **dict.fromkeys(("F64", "I64", "U64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"), 1),
}
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Shape = tuple[int, ...]


class DamagedShard(BadInput):
    pass


@dataclass(frozen=True)
class Slot:
    """Where one tensor lies."""

    file: Path
    offset: int
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        with self.file.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(buffer) != buffer.nbytes:
                raise DamagedShard(f"{self.file} was cut short while it was being read.")

    def write(self, buffer: memoryview, start: int = 0) -> None:
        with self.file.open("r+b") as file:
            file.seek(self.offset + start)
            file.write(buffer)


def read_header(path: Path) -> dict[str, Slot]:
    size = path.stat().st_size
    with path.open("rb") as file:
        opening = file.read(8)
        if opening == b"version ":
            raise DamagedShard(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        length = struct.unpack("<Q", opening)[0] if len(opening) == 8 else size
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise DamagedShard(f"{path} ({size:,} bytes) has no whole safetensors header.")
        header = file.read(length)
    slots = {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                slots[name] = Slot(path, 8 + length + start, entry["dtype"], tuple(entry["shape"]))
                if start < 0 or slots[name].size != end - start:
                    raise ValueError(f"the offsets of {name} don't fit its shape")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedShard(f"{path} has a damaged safetensors header: {error}.") from None
    needed = max((slot.offset + slot.size for slot in slots.values()), default=0)
    if needed > size:
        raise DamagedShard(f"{path} is truncated: it has {size:,} of {needed:,} bytes.")
    return slots


def create_shard(path: Path, tensors: Mapping[str, tuple[str, Shape]]) -> dict[str, Slot]:
    """Write a shard's header. Its slots can then be filled in any order, from any thread."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in sorted(tensors, key=lambda name: (-ITEM_BYTES[tensors[name][0]], name)):
        dtype, shape = tensors[name]
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)
    return read_header(path)


def spans(total: int, step: int) -> Iterable[tuple[int, int]]:
    return ((start, min(start + step, total)) for start in range(0, total, step))


def copy_tensor(source: Slot, target: Slot, step: int = 2**23) -> None:
    """Copy as many leading bytes as `target` holds."""
    buffer = memoryview(bytearray(min(step, target.size)))
    for start, end in spans(target.size, step):
        source.read_into(buffer[: end - start], start)
        target.write(buffer[: end - start], start)
