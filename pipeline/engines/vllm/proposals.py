"""Which of vLLM's flags are worth a trial: first by the plan, then by what was measured."""

import math
from collections.abc import Iterator

from packaging.version import Version

from pipeline.checkpoint.layout import read_layout
from pipeline.engines.launch import Flag
from pipeline.engines.roofline import prefill_floor
from pipeline.engines.tuning import HOST_BOUND_BELOW, Bottlenecks, Deployment
from pipeline.engines.vllm.full_graphs import full_graph_flags
from pipeline.engines.vllm.memory import batch_defaults
from pipeline.engines.vllm.toolchain import Toolchain
from pipeline.engines.vllm.versions import KV_CACHE_FILLS_THE_GPU

LEAST_BUDGET = 1024  # smaller steps leave the matrix units idle
SHORT_STEP_MS = 20
SATURATED_GPU = 0.97  # a GPU that is less busy than this spends time waiting for the host
WORKER_GAINS_BELOW = 0.92  # a GPU that is busier leaves a worker process too little to gain
STREAM_INTERVAL = 8
USUAL_GRAPH, LARGEST_GRAPH = 512, 2048  # tokens in a step
LONG_REQUEST = 512

Changes = Iterator[list[Flag]]


def _flag(name: str, value: object, reason: str) -> list[Flag]:
    return [Flag(name=name, value=value, reason=reason)]


def _fp8_cache(deployment: Deployment, toolchain: Toolchain, why: str) -> Changes:
    has_scales = deployment.config.get("quantization_config", {}).get("kv_cache_scheme")
    if deployment.device.capability >= 80 and toolchain.serves_fp8_cache and not has_scales:
        yield _flag("kv-cache-dtype", "fp8", f"{why} An FP8 cache halves it.")


def _fp8_cache_for_large_batches(deployment: Deployment, toolchain: Toolchain) -> Changes:
    large = not deployment.has_few_streams and deployment.request_tokens >= LONG_REQUEST
    if large and deployment.device.capability >= 89:
        why = "Each step of a large batch reads the whole KV cache."
        yield from _fp8_cache(deployment, toolchain, why)


def _step_floor_ms(deployment: Deployment, tokens: int) -> float | None:
    if not deployment.shape:
        return None
    layout = read_layout(deployment.config)
    return prefill_floor(deployment.shape, layout, deployment.device, tokens)


def _larger_graphs(deployment: Deployment, tokens: int) -> list[Flag]:
    """Past the largest CUDA graph, the host launches each kernel, and a fast GPU waits for it."""
    floor, pinned = _step_floor_ms(deployment, tokens), deployment.recipe.engine.flags
    settled = {"enforce-eager", "max-cudagraph-capture-size", "compilation-config"} & set(pinned)
    if settled or not floor or floor >= SHORT_STEP_MS or not USUAL_GRAPH < tokens <= LARGEST_GRAPH:
        return []
    why = f"A step of {tokens} tokens is quicker than launching its kernels one by one."
    return _flag("max-cudagraph-capture-size", tokens, why)


def _fewer_chunks(deployment: Deployment, seen: Bottlenecks) -> Changes:
    """Only where the GPU waits for the host, and no limit says that someone reads along."""
    workload = deployment.recipe.workload
    unwatched = workload.goal == "throughput" and not workload.slo.tpot_ms
    waits = seen.gpu_busy_below(SATURATED_GPU)
    if unwatched and waits and not deployment.has_few_streams:
        why = f"Sending {STREAM_INTERVAL} tokens a chunk spares the host, which the GPU waits for."
        yield _flag("stream-interval", STREAM_INTERVAL, why)


def _worker_process(deployment: Deployment, seen: Bottlenecks) -> Changes:
    """On one GPU, vLLM schedules and launches on one thread. On several, it has workers anyway."""
    waits = seen.gpu_busy_below(WORKER_GAINS_BELOW)
    if waits and deployment.recipe.target.count == 1:
        why = (
            "The GPU waits for the host. A worker process launches each step on a core of its own, "
            "while the next one is scheduled."
        )
        yield _flag("distributed-executor-backend", "mp", why)


def _full_graphs(deployment: Deployment, seen: Bottlenecks) -> Changes:
    waits = seen.gpu_busy_below(HOST_BOUND_BELOW)
    if waits and (flags := full_graph_flags(deployment, SHORT_STEP_MS, seen.preempted)):
        yield flags


def _budget_for_many_streams(deployment: Deployment, seen: Bottlenecks) -> Changes:
    """For a load whose prompts, arriving together, fill more than one step."""
    budget, sequences = batch_defaults(deployment.device)
    if deployment.has_few_streams or deployment.input_tokens * deployment.streams <= budget:
        return
    even = deployment.streams * deployment.request_tokens / deployment.output_tokens
    smaller = max(LEAST_BUDGET, sequences, 2 ** math.ceil(math.log2(even)))
    # The host needs at most a measured step's time for a step, so a longer one hides its work.
    while (_step_floor_ms(deployment, smaller) or math.inf) < (seen.step_ms or 0):
        smaller *= 2
    if (floor := _step_floor_ms(deployment, budget)) and floor < SHORT_STEP_MS:
        why = "A full step is so short that the work between steps counts."
        yield _flag("max-num-batched-tokens", 2 * budget, why)
    elif smaller < budget:
        why = "Prompts spread over more steps, which read the weights for decoding anyway."
        yield _flag("max-num-batched-tokens", smaller, why) + _larger_graphs(deployment, smaller)


def _token_budget(deployment: Deployment, seen: Bottlenecks) -> Changes:
    budget, sequences = batch_defaults(deployment.device)
    if seen.limited_by_tpot:
        why = "TPOT set the limit, and smaller prefill chunks stall decoding less."
        smaller = max(sequences, budget // 4)
        yield _flag("max-num-batched-tokens", smaller, why) + _larger_graphs(deployment, smaller)
    elif deployment.recipe.workload.goal != "throughput" and deployment.input_tokens > budget:
        why = "A prompt needs several steps before its first token."
        yield _flag("max-num-batched-tokens", 2 * budget, why)
    else:
        yield from _budget_for_many_streams(deployment, seen)


def _for_few_streams(deployment: Deployment, seen: Bottlenecks) -> Changes:
    # vLLM spaces its graphs 16 tokens apart.
    step = 16 * math.ceil((deployment.input_tokens + deployment.streams - 1) / 16)
    floor = _step_floor_ms(deployment, step)
    waits = seen.ttft_ms and floor and seen.ttft_ms > 4 * floor
    if waits and (graphs := _larger_graphs(deployment, step)):
        yield graphs


def by_plan(deployment: Deployment, toolchain: Toolchain) -> Changes:
    if not (layout := read_layout(deployment.config)):
        return
    hopper_kernel = deployment.kernel in ("MacheteLinearKernel", "HummingLinearKernel")
    could_use_marlin = layout.weight_only_int and hopper_kernel and deployment.marlin_compatible
    if could_use_marlin and deployment.has_few_streams:
        why = "Marlin decodes small batches faster than Hopper's default kernel."
        yield _flag("linear-backend", "marlin", why)
    if layout.activations:  # the likely leader, whose next trial can start at once
        yield from _fp8_cache_for_large_batches(deployment, toolchain)


def by_measurement(
    deployment: Deployment, seen: Bottlenecks, toolchain: Toolchain, release: str
) -> Changes:
    recipe, device, streams = deployment.recipe, deployment.device, deployment.streams
    if recipe.target.count > 1 and deployment.fits_one_gpu:
        why = "The model fits one GPU, and replicas exchange nothing between layers."
        replicas = _flag("data-parallel-size", recipe.target.count, why)
        yield replicas + _flag("tensor-parallel-size", None, why)
    if seen.preempted:
        why = "Requests were preempted for want of KV cache."
        yield from _fp8_cache(deployment, toolchain, why)
        leaves_room = Version(release) < KV_CACHE_FILLS_THE_GPU
        if not device.is_cpu and not deployment.max_bytes and leaves_room:
            yield _flag("gpu-memory-utilization", 0.95, why)
    else:
        yield from _fp8_cache_for_large_batches(deployment, toolchain)
    if streams > (sequences := batch_defaults(device)[1]) and not deployment.max_sequences:
        why = f"{streams} streams would queue behind the default of {sequences}."
        yield _flag("max-num-seqs", streams, why)
    yield from _token_budget(deployment, seen)
    yield from _fewer_chunks(deployment, seen)
    yield from _full_graphs(deployment, seen)
    yield from _worker_process(deployment, seen)
    if deployment.has_few_streams:
        yield from _for_few_streams(deployment, seen)
    unshared = seen.prefix_hit_share is not None and seen.prefix_hit_share < 0.01
    if unshared and recipe.workload.goal == "throughput" and deployment.input_tokens >= 2048:
        why = "The prompts share no prefix, so hashing them gains nothing."
        yield _flag("enable-prefix-caching", False, why)
