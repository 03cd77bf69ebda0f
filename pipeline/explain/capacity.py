"""Where the memory goes and how fast the card can be. Predicted, unless the log has the figure."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.layout import SCHEMES, UNQUANTIZED, Layout
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.shape import Refused, Shape, shape_of
from pipeline.engines.protocol import Startup
from pipeline.engines.vllm import memory
from pipeline.engines.vllm.kernels import SLOW, Host
from pipeline.explain import rules
from pipeline.explain.launch import Launch
from pipeline.findings import Finding
from pipeline.plan import Setup, plan_for
from pipeline.plan.audit import SLOW_KERNEL
from pipeline.runtime.hardware import GIB

FEW_REQUESTS = 16


@dataclass(frozen=True)
class Deployment:
    launch: Launch
    config: Config
    layout: Layout | None
    setup: Setup
    seen: Startup

    def shape(self) -> Shape | None:
        try:
            return shape_of(self.config, self.setup.tp)
        except Refused:
            return None

    def decode_ceiling(self) -> float | None:
        shape = self.shape()
        return memory.decode_ceiling(shape, self.layout, self.setup.device) if shape else None


def _kernel(it: Deployment) -> Iterator[Finding]:
    # One token and endless memory, so that only the format and the shapes can refuse.
    roomy = it.setup.device.model_copy(update={"memory_bytes": 2**50})
    planned = plan_for(it.config, Setup(roomy, it.setup.vllm, it.setup.tp), [UNQUANTIZED])
    own = planned.candidates[0]
    if own.runs is None:
        yield rules.NOT_SIZED.found(own.reason.removeprefix("unknown: "))
    elif not own.runs:
        yield rules.UNSUPPORTED.found(own.reason)
    elif it.layout and not it.seen.kernels:
        rule = SLOW_KERNEL if set(own.kernels) & set(SLOW) else rules.KERNEL
        message = f"Predicted kernel: {' and '.join(own.kernels)}. {own.reason}"
        yield rule.found(message, kernel=own.kernel)


def _cache_bytes(it: Deployment, shape: Shape, weights: int) -> int:
    if given := it.seen.kv_bytes or it.launch.number("kv-cache-memory-bytes"):
        return int(given)
    host = Host(it.setup.device, it.setup.vllm)
    if share := it.launch.number("gpu-memory-utilization"):
        budget = min(share, 1) * (host.device.memory_bytes - memory.CONTEXT_BYTES)
        return memory.kv_within(budget, shape, weights, host)
    return memory.kv_bytes(shape, weights, host, None)


def _memory(it: Deployment, shape: Shape) -> Iterator[Finding]:
    launch, setup = it.launch, it.setup
    offloaded = int((launch.number("cpu-offload-gb") or 0) * GIB)
    stored = memory.weights_bytes(shape, it.layout) // launch.ranks("pipeline")
    weights = it.seen.weights_bytes or max(0, stored - offloaded)
    cache = _cache_bytes(it, shape, weights)
    each = shape.kv_values * (1 if launch.text("kv-cache-dtype").startswith("fp8") else 2)
    tokens = it.seen.kv_tokens or cache * launch.ranks("pipeline") // each
    total, request = setup.device.memory_bytes, setup.input_tokens + setup.output_tokens
    values = {"weights_bytes": weights, "kv_bytes": cache, "kv_tokens": tokens}
    yield rules.MEMORY.found(
        f"{'From the log' if it.seen.kv_tokens else 'Predicted'}: of each GPU's "
        f"{total / GIB:.1f} GiB, weights take {weights / GIB:.1f} GiB and the preallocated KV "
        f"cache {cache / GIB:.1f} GiB, which is {tokens:,} tokens or {tokens // request:,} "
        "requests "
        f"of {request:,}. The rest is working memory, or outside vLLM's share.",
        **values,
    )
    if it.config.sliding_layers and not it.seen.kv_tokens:
        return
    fitted = launch.text("max-model-len") in ("auto", "-1")
    longest = launch.number("max-model-len") or context_length(it.config, launch.vllm) or 0
    room = f"{weights / GIB:.1f} GiB of weights leave room for {tokens:,} KV tokens"
    if not it.seen.kv_tokens and tokens < (1 if fitted else longest):
        message = f"{room}, and max-model-len is {int(longest):,}, so the server won't start."
        yield rules.NO_FIT.found(message, **values)
    elif tokens < request * (wanted := int(launch.number("max-num-seqs") or FEW_REQUESTS)):
        message = f"{room}: {tokens // request} requests of {request:,} at once, not {wanted}."
        yield rules.KV_SHORT.found(message, **values)


def _ceilings(it: Deployment, shape: Shape) -> Iterator[Finding]:
    device, layout, prompt = it.setup.device, it.layout, it.setup.input_tokens
    if floor := memory.prefill_floor(shape, layout, device, prompt):
        scheme = "fp8" if device.capability >= 89 else "int8"
        faster = memory.prefill_floor(shape, SCHEMES[scheme], device, prompt) or floor
        name = "FP8" if scheme == "fp8" else "INT8 W8A8"
        gain = f" {name}, the 8-bit arithmetic that this card has, needs {faster:,.0f} ms."
        yield rules.PREFILL.found(
            f"Predicted: prefill is compute-bound, and {prompt:,} tokens need at least "
            f"{floor:,.0f} ms on the {device.name}, plus the time in the queue. 4-bit weights "
            f"don't shorten that.{gain * (faster < floor)}",
            floor_ms=floor,
        )
    if ceiling := it.decode_ceiling():
        four_bit = memory.decode_ceiling(shape, SCHEMES["gptq"], device) or ceiling
        gain = f" At 4 bits it is {four_bit:.0f}." * (four_bit > 1.2 * ceiling)
        yield rules.DECODE.found(
            f"Predicted: bandwidth caps one stream at {ceiling:.0f} tokens/s, so "
            f"{it.setup.output_tokens} tokens take at least "
            f"{it.setup.output_tokens / ceiling:.1f} s.{gain} Under half of the ceiling, suspect "
            "eager mode, a slow kernel, CPU offload or a starved host.",
            tokens_per_s=ceiling,
        )


def _replicas(it: Deployment) -> Iterator[Finding]:
    whole, device = shape_of(it.config, 1), it.setup.device
    assert whole
    weights = memory.weights_bytes(whole, it.layout)
    tokens = memory.kv_bytes(whole, weights, Host(device, it.setup.vllm), None) // (
        2 * whole.kv_values
    )
    if tokens >= FEW_REQUESTS * (it.setup.input_tokens + it.setup.output_tokens):
        yield rules.REPLICAS.found(
            f"The model fits one {device.name} with {tokens:,} KV tokens, so {it.setup.tp} "
            f"replicas may beat tensor-parallel {it.setup.tp}.",
            kv_tokens=tokens,
        )


def judge_capacity(it: Deployment) -> Iterator[Finding]:
    yield from _kernel(it)
    if (shape := it.shape()) and not it.setup.device.is_cpu:
        yield from _memory(it, shape)
        yield from _ceilings(it, shape)
        if it.setup.tp > 1:
            yield from _replicas(it)
