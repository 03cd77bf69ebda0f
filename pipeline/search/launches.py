"""A trial's flags and environment, each flag with its reason, and the memory that it takes."""

import math

from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.shape import shape_of
from pipeline.engines.vllm.memory import batch_defaults, binding_cap, capped_share, working_bytes
from pipeline.manifest import Flag
from pipeline.manifest.schema import PINNED
from pipeline.runtime.hardware import GIB
from pipeline.search.context import Candidate, SearchContext, Trial
from pipeline.search.sharing import SERVER_BYTES, ample_pool

MEMORY_FLAGS = {"gpu-memory-utilization", "kv-cache-memory-bytes", "num-gpu-blocks-override"}


def _context(course: SearchContext, entry: Candidate) -> int:
    pinned = course.recipe.engine.flags.get("max-model-len")
    asked = pinned if isinstance(pinned, int) and pinned > 0 else course.recipe.context_length
    return asked or context_length(entry.config, course.engine.release)


def kv_pool_bytes(course: SearchContext, entry: Candidate) -> int | None:
    """None where the architecture can't be sized."""
    shape, workload = shape_of(entry.config, course.recipe.target.count), course.recipe.workload
    if not shape:
        return None
    return ample_pool(shape, workload, course.streams, course.lengths, _context(course, entry))


def shared_bytes(course: SearchContext, trial: Trial) -> int | None:
    """What the server takes with such a pool. None where it must have the device to itself."""
    entry, named = course.entries[trial.entry], {flag.name for flag in flags_of(course, trial)}
    pool, weights = kv_pool_bytes(course, entry), entry.planned.weights_bytes
    pinned = MEMORY_FLAGS & set(course.recipe.engine.flags)
    if not pool or not weights or pinned or named & {"data-parallel-size"}:
        return None
    shape = shape_of(entry.config, course.recipe.target.count)
    assert shape
    usual = batch_defaults(course.machine.device)[0]
    budgets = [flag.value for flag in trial.tuned if flag.name == "max-num-batched-tokens"]
    working = working_bytes(shape, course.machine.device) * max([usual, *budgets]) // usual
    return int(weights + pool + working + SERVER_BYTES)


def _capped_utilization(course: SearchContext, trial: Trial, limit: int) -> float:
    device, named = course.machine.device, {flag.name for flag in trial.tuned}
    large_graphs = "max-cudagraph-capture-size" in named.union(course.recipe.engine.flags)
    shape = shape_of(course.entries[trial.entry].config, course.recipe.target.count)
    share = capped_share(shape, device, limit, large_graphs) / device.memory_bytes
    return max(1, math.floor(1000 * share)) / 1000


def _necessary(course: SearchContext, trial: Trial) -> list[Flag]:
    recipe, device, flags = course.recipe, course.machine.device, []
    entry = course.entries[trial.entry]

    def add(name: str, value: object, reason: str) -> None:
        flags.append(Flag(name=name, value=value, reason=reason))

    context, capacity = _context(course, entry), entry.planned.kv_tokens
    if recipe.context_length:
        add("max-model-len", recipe.context_length, "The recipe's context_length.")
    elif not device.is_cpu and (capacity is None or capacity < 1.2 * context):
        add(
            "max-model-len",
            -1,
            f"The KV cache may not hold {context} tokens, so vLLM fits the context to it.",
        )
    if device.is_cpu:
        add("enforce-eager", True, "Compiling takes many minutes on a CPU.")
    if cap := binding_cap(course.max_bytes, device):
        add(
            "gpu-memory-utilization",
            _capped_utilization(course, trial, cap),
            "The recipe's target.max_memory_gib, less what vLLM holds beyond its share.",
        )
    if recipe.target.count > 1:
        add("tensor-parallel-size", recipe.target.count, "The recipe's target.count.")
    if recipe.trust_remote_code:
        add("trust-remote-code", True, "The recipe allows the model's own code.")
    return flags


def flags_of(course: SearchContext, trial: Trial) -> list[Flag]:
    pinned = [
        Flag(name=name, value=value, reason=PINNED)
        for name, value in course.recipe.engine.flags.items()
    ]
    flags = [*_necessary(course, trial), *trial.tuned, *pinned]
    chosen = {flag.name: flag for flag in flags}
    values = {name: flag.value for name, flag in chosen.items()}
    for name, value in course.engine.toolchain.fallback_flags(values).items():
        why = "FlashInfer's attention needs nvcc, which the measuring host lacked."
        chosen[name] = Flag(name=name, value=value, reason=why)
    return [flag for flag in chosen.values() if flag.value is not None]


def env_of(course: SearchContext, trial: Trial) -> dict[str, str]:
    """It names what was switched off for want of a compiler, so a release is served as measured."""
    engine, given = course.engine, course.recipe.engine.env
    env = given | engine.toolchain.fallback_env(engine.environment() | given)
    if not course.machine.device.is_cpu:
        return env
    pool = kv_pool_bytes(course, course.entries[trial.entry]) or 4 * GIB
    pool = min(pool, course.machine.device.memory_bytes // 4)
    return {"VLLM_CPU_KVCACHE_SPACE": str(math.ceil(pool / GIB))} | env
