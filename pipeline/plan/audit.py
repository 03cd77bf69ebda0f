"""The plan, held against what the server's log says."""

from collections.abc import Iterator

from pipeline.engines.protocol import Startup
from pipeline.engines.vllm.kernels import SLOW
from pipeline.findings import Finding, Rule
from pipeline.plan.step import SchemePlan
from pipeline.runtime.hardware import GIB

TOLERANCE = 0.05
LOG_PRECISION = GIB / 100

SLOW_KERNEL = Rule(
    "slow-kernel",
    "warning",
    "Where its fast kernels decline a layer, vLLM takes a slow one and doesn't warn.",
    "Run `tuneship plan` on the artifact for the layer and the reason.",
)
OTHER_KERNEL = Rule(
    "unplanned-kernel",
    "warning",
    "vLLM chose another kernel than the plan predicted, so something in its environment differs.",
    "Look for a missing package, or VLLM_DISABLED_KERNELS. The measured figures hold regardless.",
)
MEMORY_OFF = Rule(
    "plan-missed",
    "info",
    "The server's weights or KV capacity are more than 5% from the prediction.",
    "Size the deployment by the measured figure.",
)
RULES = [SLOW_KERNEL, OTHER_KERNEL, MEMORY_OFF]


def audit(name: str, planned: SchemePlan, seen: Startup, default_memory: bool) -> Iterator[Finding]:
    for kernel in seen.kernels:
        if kernel in SLOW:
            yield SLOW_KERNEL.found(f"{name} runs on {kernel}.", kernel=kernel)
        elif (
            planned.kernels
            and kernel not in planned.kernels
            and "DeepGemm" not in kernel.replace("GEMM", "Gemm")
        ):
            message = f"{name} runs on {kernel}, and the plan said {planned.kernel}."
            yield OTHER_KERNEL.found(message, kernel=kernel, planned=planned.kernels)
    pairs = [("bytes of weights", planned.weights_bytes, seen.weights_bytes, LOG_PRECISION)]
    pairs += [("KV tokens", planned.kv_tokens, seen.kv_tokens, 0)] * default_memory
    for what, predicted, actual, slack in pairs:
        if predicted and actual and abs(predicted - actual) > max(TOLERANCE * actual, slack):
            message = f"{name} has {actual:,} {what}, and the plan said {predicted:,}."
            yield MEMORY_OFF.found(message, predicted=predicted, measured=actual)
