"""Reading weights for their largest magnitudes, by their bits and without torch."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.checkpoint.tensors import ITEM_BYTES, Slot, spans

BUDGET_BYTES = 4 * 2**30
CHUNK_BYTES = 2**20
# Ordered by their bits, floats of one sign are ordered by size, with infinity and NaN on top.
NON_FINITE_FROM = {
    "F32": 0x7F800000,
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F8_E4M3": 0x7F,
    "F8_E5M2": 0x7C,
}


@dataclass(frozen=True)
class Scan:
    peaks: dict[str, float]  # infinite where a value is not finite; 0 for a finite FP8 tensor
    share: float  # of the bytes, that were read


def as_floats(bits: NDArray[np.generic], dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return bits.view(f"f{ITEM_BYTES[dtype]}").astype(np.float32)


def read_rows(slot: Slot, rows: Iterable[int]) -> NDArray[np.float32]:
    rows, size = list(rows), ITEM_BYTES[slot.dtype]
    bits = np.empty((len(rows), slot.row_bytes // size), f"u{size}")
    for into, row in zip(bits, rows, strict=True):
        slot.read_into(into.data, row * slot.row_bytes)
    return as_floats(bits, slot.dtype)


def _peak(slot: Slot, stride: int) -> tuple[float, int]:
    size, top, read = ITEM_BYTES[slot.dtype], 0, 0
    buffer = np.empty(min(CHUNK_BYTES, slot.size) // size, f"u{size}")
    chunks = list(spans(slot.size, CHUNK_BYTES))
    for start, end in {*chunks[::stride], *chunks[-1:]}:
        bits = buffer[: (end - start) // size]
        slot.read_into(bits.data, start)
        top = max(top, int(bits.view(f"i{size}").max()), int(bits.max()) - 2 ** (8 * size - 1))
        read += end - start
    if top >= NON_FINITE_FROM[slot.dtype]:
        return math.inf, read
    return (float(as_floats(np.array([top], buffer.dtype), slot.dtype)[0]) if size > 1 else 0), read


def scan(tensors: Mapping[str, Slot], full: bool) -> Scan:
    """Past the budget, read evenly spaced parts of each tensor, its first and last among them."""
    floats = {name: slot for name, slot in tensors.items() if slot.dtype in NON_FINITE_FROM}
    total = sum(slot.size for slot in floats.values())
    stride = 1 if full else max(1, math.ceil(total / BUDGET_BYTES))
    with ThreadPoolExecutor() as pool:
        found = dict(
            zip(floats, pool.map(lambda slot: _peak(slot, stride), floats.values()), strict=True)
        )
    read = sum(read for _, read in found.values())
    return Scan({name: peak for name, (peak, _) in found.items()}, read / total if total else 1)
