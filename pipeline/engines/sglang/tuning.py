"""The flags that SGLang needs for a deployment, and those that are worth a trial."""

import math
from collections.abc import Iterator

from pipeline.checkpoint.config import Config
from pipeline.engines.launch import Flag
from pipeline.engines.sglang.dialect import RESERVED_TOKENS
from pipeline.engines.sglang.find import VERSION
from pipeline.engines.sglang.flags import batch_defaults
from pipeline.engines.sglang.planner import SglangPlanner, static_bytes
from pipeline.engines.tuning import Bottlenecks, Deployment

LARGEST_GRAPH = 512  # requests
OPEN_LOOP_REQUESTS = 128
LONG_REQUEST = 512
SATURATED_GPU = 0.97  # a GPU that is less busy than this spends time waiting for the host
STREAM_INTERVAL = 8
SHARED_PREFIXES = 0.2  # of the prompts' tokens


def whole_context(config: Config, asked: int | None) -> int:
    """The recipe's context_length and the tokens that SGLang keeps, as far as the model allows."""
    own = SglangPlanner().context_length(config, VERSION)
    return max(asked, min(asked + RESERVED_TOKENS, own)) if asked else own


def required_flags(deployment: Deployment) -> Iterator[Flag]:
    recipe, device = deployment.recipe, deployment.device
    if recipe.context_length:
        why = "The recipe's context_length, with room for the tokens that SGLang keeps for itself."
        whole = whole_context(deployment.config, recipe.context_length)
        yield Flag(name="context-length", value=whole, reason=why)
    room = static_bytes(deployment.shape, device, deployment.max_bytes)
    if room < static_bytes(deployment.shape, device, None):
        why = "The recipe's target.max_memory_gib, less what SGLang holds beyond its share."
        share = max(1, math.floor(1000 * room / device.memory_bytes)) / 1000
        yield Flag(name="mem-fraction-static", value=share, reason=why)
    open_loop = recipe.workload.goal == "goodput" or recipe.workload.rate
    requests = min(LARGEST_GRAPH, max(deployment.streams, OPEN_LOOP_REQUESTS if open_loop else 0))
    if requests > (usual := batch_defaults(device)[1]):
        why = f"On this GPU, SGLang would decode more than {usual} requests without CUDA graphs."
        yield Flag(name="cuda-graph-max-bs-decode", value=requests, reason=why)
    if recipe.target.count > 1:
        yield Flag(name="tp-size", value=recipe.target.count, reason="The recipe's target.count.")
    if deployment.config.dtype == "float32":
        why = "SGLang would serve float32 weights in float16, which can overflow."
        yield Flag(name="dtype", value="bfloat16", reason=why)
    if recipe.trust_remote_code:
        why = "The recipe allows the model's own code."
        yield Flag(name="trust-remote-code", value=True, reason=why)


def _flag(name: str, value: object, reason: str) -> list[Flag]:
    return [Flag(name=name, value=value, reason=reason)]


def proposals(deployment: Deployment, seen: Bottlenecks) -> Iterator[list[Flag]]:
    workload, count = deployment.recipe.workload, deployment.recipe.target.count
    chunk, many = batch_defaults(deployment.device)[0], not deployment.has_few_streams
    if count > 1 and deployment.fits_one_gpu:
        why = "The model fits one GPU, and replicas exchange nothing between layers."
        yield _flag("dp-size", count, why) + _flag("tp-size", None, why)
    large = many and deployment.request_tokens >= LONG_REQUEST
    if (seen.preempted or large) and deployment.device.capability >= 89:
        why = "An FP8 KV cache holds twice the tokens, and halves what each step reads of it."
        yield _flag("kv-cache-dtype", "fp8_e4m3", why)
    if seen.preempted:
        why = "Requests were retracted for want of KV cache, so fewer are admitted."
        yield _flag("schedule-conservativeness", 1.3, why)
    mixed = _flag("enable-mixed-chunk", True, "Running requests go on decoding during a prefill.")
    if seen.limited_by_tpot:
        why = "TPOT set the limit, and smaller prefill chunks stall decoding less."
        yield _flag("chunked-prefill-size", chunk // 4, why) + _flag(mixed[0].name, True, why)
    elif many:
        yield mixed
    if workload.goal != "throughput" and deployment.input_tokens > chunk:
        why = "A prompt needs several steps before its first token."
        yield _flag("chunked-prefill-size", 2 * chunk, why)
    if not many or workload.goal != "throughput":
        return
    if not workload.slo.tpot_ms and seen.gpu_busy_below(SATURATED_GPU):
        why = f"Sending {STREAM_INTERVAL} tokens a chunk spares the host, which the GPU waits for."
        yield _flag("stream-interval", STREAM_INTERVAL, why)
    if (seen.prefix_hit_share or 0) >= SHARED_PREFIXES:
        why = "The prompts share prefixes, so those that are in the cache go first."
        yield _flag("schedule-policy", "lpm", why)
