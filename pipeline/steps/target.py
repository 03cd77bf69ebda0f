"""The device that a recipe aims at, and whether this machine has it."""

import math
from dataclasses import dataclass

from pipeline.recipe import Target
from pipeline.runtime.hardware import GIB, Device, Machine, device_named, this_machine


@dataclass(frozen=True)
class ResolvedTarget:
    device: Device  # the target's
    machine: Machine  # this one, as far as the run uses it
    is_here: bool
    max_bytes: int | None


def resolve_target(target: Target) -> ResolvedTarget:
    machine = this_machine()
    wanted, here = device_named(target.gpu) if target.gpu else machine.device, machine.device
    if wanted.is_cpu and not here.is_cpu:
        machine, here = Machine(device=wanted), wanted
    described = "=" in wanted.name and wanted.capability == here.capability
    same = wanted.name == here.name or (
        described and math.isclose(wanted.memory_bytes, here.memory_bytes, rel_tol=0.1)
    )
    return ResolvedTarget(
        device=here if same else wanted,
        machine=machine.model_copy(update={"count": min(target.count, machine.count)}),
        is_here=same and target.count <= machine.count,
        max_bytes=int(target.max_memory_gib * GIB) if target.max_memory_gib else None,
    )
