"""Compares the planned kernels with those in vLLM's log."""

from collections.abc import Iterator, Sequence

from pipeline.engines.planning import SchemePlan
from pipeline.engines.vllm.kernels import SLOW
from pipeline.findings import Finding, Rule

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


def audit_kernels(name: str, planned: SchemePlan, kernels: Sequence[str]) -> Iterator[Finding]:
    for kernel in kernels:
        if kernel in SLOW:
            yield SLOW_KERNEL.found(f"{name} runs on {kernel}.", kernel=kernel)
        elif (
            planned.kernels
            and kernel not in planned.kernels
            and "DeepGemm" not in kernel.replace("GEMM", "Gemm")
        ):
            message = f"{name} runs on {kernel}, and the plan said {planned.kernel}."
            yield OTHER_KERNEL.found(message, kernel=kernel, planned=planned.kernels)
