"""Which flags are worth a server's start: first by the plan, then by what was measured."""

import math
from collections.abc import Iterator

from packaging.version import Version

from pipeline.checkpoint.layout import read_layout
from pipeline.checkpoint.shape import shape_of
from pipeline.engines.vllm.memory import batch_defaults, prefill_floor
from pipeline.engines.vllm.versions import KV_CACHE_FILLS_THE_GPU
from pipeline.manifest import Flag
from pipeline.plan import Setup, plan_for
from pipeline.search.context import SearchContext, Trial, TrialResult

FEW_STREAMS = 8
LEAST_BUDGET = 1024  # smaller steps leave the matrix units idle
SHORT_STEP_MS = 20
HOST_STEP_MS = 10  # what the engine's one core spends on a step that holds a prompt
STREAM_INTERVAL = 8
USUAL_GRAPH, LARGEST_GRAPH = 512, 2048  # tokens in a step
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_max": 4,
    "prompt_lookup_min": 2,
}


def _flag(name: str, value: object, reason: str) -> list[Flag]:
    return [Flag(name=name, value=value, reason=reason)]


def _fp8_kv(course: SearchContext, entry: str, why: str) -> Iterator[list[Flag]]:
    has_scales = course.entries[entry].config.get("quantization_config", {}).get("kv_cache_scheme")
    can_attend = course.engine.toolchain.serves_fp8_cache
    if course.machine.device.capability >= 80 and can_attend and not has_scales:
        yield _flag("kv-cache-dtype", "fp8", f"{why} An FP8 cache halves it.")


def _is_light(course: SearchContext) -> bool:
    return course.recipe.workload.goal != "goodput" and course.streams <= FEW_STREAMS


def _step_floor(course: SearchContext, name: str, tokens: int) -> float | None:
    config = course.entries[name].config
    if not (shape := shape_of(config, course.recipe.target.count)):
        return None
    return prefill_floor(shape, read_layout(config), course.machine.device, tokens)


def _graphs(course: SearchContext, name: str, tokens: int) -> list[Flag]:
    """Past the largest CUDA graph, the host launches each kernel, and a fast GPU waits for it.

    The graphs stay piecewise: a full one fixes the longest query, which garbles mixed batches.
    """
    floor, pinned = _step_floor(course, name, tokens), course.recipe.engine.flags
    settled = {"enforce-eager", "max-cudagraph-capture-size", "compilation-config"} & set(pinned)
    if settled or not floor or floor >= SHORT_STEP_MS or not USUAL_GRAPH < tokens <= LARGEST_GRAPH:
        return []
    why = f"A step of {tokens} tokens is quicker than launching its kernels one by one."
    return _flag("max-cudagraph-capture-size", tokens, why)


def _fewer_chunks(course: SearchContext, name: str) -> list[Flag]:
    """Only where the GPU outruns the host, and no limit says that someone reads along."""
    workload = course.recipe.workload
    ceiling = course.entries[name].planned.decode_ceiling_tokens_per_s
    unwatched = workload.goal == "throughput" and not workload.slo.tpot_ms
    quick = ceiling and 1000 / ceiling < HOST_STEP_MS / 2
    if not unwatched or not quick or "stream-interval" in course.recipe.engine.flags:
        return []
    why = f"Sending {STREAM_INTERVAL} tokens a chunk spares the host, which a fast GPU waits for."
    return _flag("stream-interval", STREAM_INTERVAL, why)


def _token_budget(course: SearchContext, name: str) -> Iterator[list[Flag]]:
    """For a load whose prompts, arriving together, fill more than one step."""
    lengths, (budget, sequences) = course.lengths, batch_defaults(course.machine.device)
    if _is_light(course) or lengths.input_tokens * course.streams <= budget:
        return
    even = course.streams * lengths.mean / lengths.output_tokens
    smaller = max(LEAST_BUDGET, sequences, 2 ** math.ceil(math.log2(even)))
    while (_step_floor(course, name, smaller) or math.inf) < HOST_STEP_MS:
        smaller *= 2
    if (floor := _step_floor(course, name, budget)) and floor < SHORT_STEP_MS:
        why = "A full step is so short that the work between steps counts."
        yield _flag("max-num-batched-tokens", 2 * budget, why)
    elif smaller < budget:
        why = "Prompts spread over more steps, which read the weights for decoding anyway."
        flags = _flag("max-num-batched-tokens", smaller, why) + _graphs(course, name, smaller)
        yield flags + _fewer_chunks(course, name)


def _by_plan(course: SearchContext, name: str) -> Iterator[list[Flag]]:
    entry = course.entries[name]
    if not (layout := read_layout(entry.config)):
        return
    hopper_kernel = entry.planned.kernel in ("MacheteLinearKernel", "HummingLinearKernel")
    if (
        layout.weight_only_int
        and hopper_kernel
        and entry.planned.marlin_compatible
        and _is_light(course)
    ):
        yield _flag(
            "linear-backend",
            "marlin",
            "Marlin decodes small batches faster than Hopper's default kernel.",
        )
    attention_heavy = not _is_light(course) and course.lengths.mean >= 512
    if layout.activations and attention_heavy and course.machine.device.capability >= 89:
        # The likely leader. Its next trial starts now too, which saves a heat.
        for cache in _fp8_kv(course, name, "Each step of a large batch reads the whole KV cache."):
            yield cache
            yield from (cache + budget for budget in _token_budget(course, name))


def _by_measurement(course: SearchContext, leader: TrialResult) -> Iterator[list[Flag]]:
    assert leader.measured
    recipe, device, lengths, name = (
        course.recipe,
        course.machine.device,
        course.lengths,
        leader.trial.entry,
    )
    budget, sequences = batch_defaults(device)
    slo, curve = recipe.workload.slo, [leader.measured.figures, *leader.measured.curve]
    sides = [figures.server for figures in curve if figures.server]
    missed = min(
        (f for f in curve if f.rate and f.attainment < slo.attainment),
        key=lambda f: f.rate or 0,
        default=None,
    )

    if recipe.target.count > 1:
        alone = Setup(
            device,
            course.engine.release,
            1,
            lengths.input_tokens,
            lengths.output_tokens,
            course.max_bytes,
        )
        if plan_for(course.entries[name].config, alone, ["bf16"]).candidates[0].runs:
            why = "The model fits one GPU, and replicas exchange nothing between layers."
            yield _flag("data-parallel-size", recipe.target.count, why) + _flag(
                "tensor-parallel-size", None, why
            )
    if any(side.preemptions for side in sides):
        why = "Requests were preempted for want of KV cache."
        yield from _fp8_kv(course, name, why)
        leaves_room = Version(course.engine.release) < KV_CACHE_FILLS_THE_GPU
        if not device.is_cpu and not course.max_bytes and leaves_room:
            yield _flag("gpu-memory-utilization", 0.95, why)
    elif not _is_light(course) and lengths.mean >= 512 and device.capability >= 89:
        yield from _fp8_kv(course, name, "Each step of a large batch reads the whole KV cache.")
    if course.streams > sequences:
        yield _flag(
            "max-num-seqs",
            course.streams,
            f"{course.streams} streams would queue behind the default of {sequences}.",
        )
    if missed and missed.tpot and slo.tpot_ms and missed.tpot.p95.value > slo.tpot_ms:
        why = "TPOT set the limit, and smaller prefill chunks stall decoding less."
        smaller = max(sequences, budget // 4)
        yield _flag("max-num-batched-tokens", smaller, why) + _graphs(course, name, smaller)
    elif recipe.workload.goal != "throughput" and lengths.input_tokens > budget:
        why = "A prompt needs several steps before its first token."
        yield _flag("max-num-batched-tokens", 2 * budget, why)
    else:
        yield from _token_budget(course, name)
    step = 16 * math.ceil((lengths.input_tokens + course.streams - 1) / 16)  # as vLLM spaces graphs
    ttft, floor = leader.measured.figures.ttft, _step_floor(course, name, step)
    waits = ttft and floor and ttft.p50.value > 4 * floor
    if _is_light(course) and waits and (graphs := _graphs(course, name, step)):
        yield graphs
    # Stretches of text that run past their end repeat themselves, which flatters speculation.
    own_lengths = not (
        recipe.workload.input_tokens or recipe.workload.output_tokens or recipe.workload.trace
    )
    if _is_light(course) and own_lengths and recipe.data and not device.is_cpu:
        yield _flag(
            "speculative-config",
            NGRAM,
            "With few streams the GPU has room to verify guesses from the prompt. "
            "Requests can't use min_p or logit_bias with it.",
        )
    unshared = sides and max(side.prefix_hit_share for side in sides) < 0.01
    if unshared and recipe.workload.goal == "throughput" and lengths.input_tokens >= 2048:
        yield _flag(
            "enable-prefix-caching",
            False,
            "The prompts share no prefix, so hashing them gains nothing.",
        )


def _trials(course: SearchContext, start: Trial, changes: Iterator[list[Flag]]) -> list[Trial]:
    pinned = {name.removeprefix("no-") for name in course.recipe.engine.flags}
    taken = pinned | {flag.name for flag in start.tuned}
    return [
        Trial(entry=start.entry, tuned=[*start.tuned, *flags])
        for flags in changes
        if course.recipe.tuning.flags and not taken.intersection(flag.name for flag in flags)
    ]


def first_trials(course: SearchContext) -> list[Trial]:
    defaults = [Trial(entry=name) for name in course.entries]
    contenders = [trial for trial in defaults if course.entries[trial.entry].may_win]
    return defaults + [
        t for start in contenders for t in _trials(course, start, _by_plan(course, start.entry))
    ]


def next_trials(course: SearchContext, leader: TrialResult, tried: list[Trial]) -> list[Trial]:
    """A flag that was tried on this artifact, in any company, is not tried again."""
    seen = {flag.name for one in tried if one.entry == leader.trial.entry for flag in one.tuned}
    fresh = (flags for flags in _by_measurement(course, leader) if flags[0].name not in seen)
    return _trials(course, leader.trial, fresh)
