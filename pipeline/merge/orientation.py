"""Which way round an adapter's factors for fused experts are.

Up to 0.18, peft put lora_A on an expert's first axis. Since 0.19.1 it puts it on the last, unless
the module is marked as transposed. Square experts fit both, and the wrong one ruins the update.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from pipeline.findings import some
from pipeline.merge.adapter import LoadedAdapter, Part
from pipeline.merge.base import Base
from pipeline.merge.keys import Role


def _axis_by_version(base: Base, adapter: LoadedAdapter, name: str) -> int | None:
    """The axis of lora_A in the peft that saved the adapter, where that is known."""
    written = str(adapter.files.settings.get("peft_version"))
    if not (found := re.match(r"(\d+)\.(\d+)\.(\d+)(\.dev)?", written)):
        return None
    version = tuple(map(int, found.groups()[:3]))
    if version > (0, 19, 1) or (version == (0, 19, 1) and not found[4]):
        return _current_axis(base, name)
    if version <= (0, 18, 1) and not base.may_be_stored_transposed(name):
        return 1  # in the excluded families, transformers has swapped the axes since
    return None


def _current_axis(base: Base, name: str) -> int:
    return 1 if getattr(base.module_of(name), "is_transposed", False) else 2


def _fitting_axes(base: Base, name: str, parts: dict[Role, Part]) -> set[int]:
    shape, a, b = base.parameters[name].shape, parts["A"].shape, parts["B"].shape
    if len(a) != 2 or len(b) != 2 or a[0] != b[1] or a[0] % shape[0]:
        return set()
    return {axis for axis in (1, 2) if (a[1], b[0]) == (shape[axis], shape[3 - axis])}


def _swapped(a: Part, b: Part, experts: int) -> dict[Role, Part]:
    """The factors of the transposed update. A is [experts * rank, n]; B is [n, rank * experts]."""

    def reverse(part: Part, axis: int, sizes: tuple[int, int]) -> Callable[[], Tensor]:
        return lambda: part.load().unflatten(axis, sizes).permute(2, 1, 0).reshape(part.shape[::-1])

    return {
        "A": replace(a, shape=b.shape[::-1], load=reverse(b, 1, (-1, experts))),
        "B": replace(b, shape=a.shape[::-1], load=reverse(a, 0, (experts, -1))),
    }


def orient(base: Base, adapter: LoadedAdapter, bound: dict[str, dict[Role, Part]]) -> None:
    """Bring the factors for fused experts into the installed peft's layout, or refuse."""
    fused = {n: p for n, p in bound.items() if base.is_fused(n) and p.keys() >= {"A", "B"}}
    if not fused:
        return
    axes = {1, 2}  # one program wrote all the factors, so they share a layout
    for name, parts in fused.items():
        axes &= _fitting_axes(base, name, parts)
        if not axes:
            raise adapter.refuse(
                f"{parts['A'].key.module} has factors of the shapes {list(parts['A'].shape)} and "
                f"{list(parts['B'].shape)}, which don't fit {name} "
                f"{list(base.parameters[name].shape)}. The adapter was trained on another base."
            )
    first, version = next(iter(fused)), adapter.files.settings.get("peft_version")
    if (declared := _axis_by_version(base, adapter, first)) is not None:
        if declared not in axes:
            raise adapter.refuse(
                f"its factors for {first} are the other way round from those of peft {version}, "
                "which its config names. Set peft_version to the version that trained it, or "
                "merge it with the tool that wrote it."
            )
        axes = {declared}
    elif version is None and len(axes) > 1 and _current_axis(base, first) == 1:
        axes = {1}  # a config from before 0.18, whose peft agrees with today's on this module
    if len(axes) > 1:
        raise adapter.refuse(
            f"the experts in {some(list(fused))} are square, so its factors fit either way round, "
            f"and peft_version ({version or 'missing'}) doesn't settle it. Set peft_version in its "
            "config to the version that trained it, or merge it with that peft."
        )
    for name, parts in fused.items():
        if _current_axis(base, name) not in axes:
            parts |= _swapped(parts["A"], parts["B"], base.parameters[name].shape[0])
