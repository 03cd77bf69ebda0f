"""Is the export only the base again?"""

import numpy as np
from numpy.typing import NDArray

from pipeline.checkpoint.tensors import FLOATS, ITEM_BYTES, Slot, spans
from pipeline.checks.check_context import HEAD, CheckContext
from pipeline.checks.rule import Problem, Problems, rule
from pipeline.checks.scan import as_floats

CHUNK_VALUES = 2**18


def _bits(slot: Slot, start: int, end: int) -> NDArray[np.generic]:
    size = ITEM_BYTES[slot.dtype]
    bits = np.empty(end - start, f"u{size}")
    slot.read_into(bits.data, start * size)
    return bits


def _cast(values: NDArray[np.float32], dtype: str) -> NDArray[np.generic]:
    """The bits that torch would store, rounding to the nearest and ties to even."""
    if dtype == "BF16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return values.astype(FLOATS[dtype]).view(f"u{ITEM_BYTES[dtype]}")


def _same_values(ours: Slot, theirs: Slot, chunks: slice) -> bool:
    castable = ours.dtype in FLOATS and theirs.dtype in FLOATS
    if ours.shape != theirs.shape or (ours.dtype != theirs.dtype and not castable):
        return False
    for span in list(spans(ours.size // ITEM_BYTES[ours.dtype], CHUNK_VALUES))[chunks]:
        original = _bits(theirs, *span)
        if ours.dtype != theirs.dtype:
            original = _cast(as_floats(original, theirs.dtype), ours.dtype)
        if not np.array_equal(_bits(ours, *span), original):
            return False
    return True


@rule(
    "same-as-base",
    "warning",
    "An export that drops the adapter, as peft's unload() does, loads and answers well, and has "
    "none of the fine-tuning.",
    "Merge the adapter with `tuneship merge`.",
)
def same_as_base(model: CheckContext) -> Problems:
    base = model.base
    if not base or not model.tensors or model.files.folder.samefile(base.files.folder):
        return
    pairs = []
    for name, slot in model.tensors.items():
        original = base.tensors.get(name) or (base.embedding if HEAD.fullmatch(name) else None)
        if not original:
            return
        pairs.append((slot, original))
    # A real fine-tune differs at the start of some tensor, so the rest is seldom read.
    if all(_same_values(*pair, chunks) for chunks in (slice(1), slice(1, None)) for pair in pairs):
        yield Problem(f"All {len(pairs)} tensors equal the base's.", {"tensors": len(pairs)})


CHECKS = [same_as_base]
