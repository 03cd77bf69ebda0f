"""What can be wrong with a measurement, and the findings of a race."""

from collections.abc import Iterator

from pipeline.bench.measure import Measurement
from pipeline.bench.throttle import THROTTLED
from pipeline.engines.tuning import HOST_BOUND_BELOW
from pipeline.findings import Finding, Rule
from pipeline.runtime import host

BUSY = Rule(
    "device-busy",
    "warning",
    "Other work on the device slows every candidate, and not evenly.",
    "Stop the other work, and run again. Figures from a busy device are not cached, unless the "
    "recipe accepts them with `ignore: [device-busy]`.",
)
CLIENT_BOUND = Rule(
    "client-bound",
    "warning",
    "The load generator runs on one core. When that is full, the figures understate the server.",
    "Lower workload.concurrency.",
)
HOST_BOUND = Rule(
    "host-bound",
    "info",
    "The engine schedules each step and streams each token on one CPU core. When the GPU waits "
    "for that core, smaller weights gain little or nothing.",
    "Use a host with faster cores, or run several replicas on each GPU. A cheaper GPU may serve "
    "as fast, and more streams at once raise the throughput.",
)
SLOWER_ALONE = Rule(
    "slower-alone",
    "warning",
    "The winner is started once more, alone and with exactly its published flags. That start was "
    "much slower than those that it won with.",
    "Look for other work on the host, and run again with --fresh.",
)
DRAFT_FAILED = Rule(
    "speculation-failed",
    "warning",
    "A server with speculative decoding did not start, or stopped answering. The race went on "
    "without it.",
    "The server's log has the cause. A draft that you named must be made for this model.",
)
DRAFT_UNUSED = Rule(
    "speculation-lost",
    "info",
    "Checking a draft's guesses takes arithmetic, so it pays only if enough of them are right and "
    "the GPU has room. Here the winner does without.",
    "Train for longer with speculation.budget_s, or save that time with `speculation: off`.",
)
CHECK_MISSING = Rule(
    "check-missing",
    "warning",
    "Some checks need what not every engine gives: the log-probabilities of a prompt, token ids, "
    "or metrics. Such a check is recorded as missing, so less is known of this release.",
    "Rely on its accuracy, which is measured in every engine if the data has answers, or ship it "
    "on vLLM.",
)
RULES = [
    CHECK_MISSING,
    BUSY,
    THROTTLED,
    CLIENT_BOUND,
    HOST_BOUND,
    SLOWER_ALONE,
    DRAFT_FAILED,
    DRAFT_UNUSED,
]


def is_host_bound(measured: Measurement) -> bool:
    """Only streams that never pause can show it: between arrivals any GPU is idle."""
    figures = measured.figures
    if not figures.streams or figures.gpu_busy is None or figures.client_bound:
        return False
    return figures.gpu_busy < HOST_BOUND_BELOW


def bottleneck_findings(name: str, measured: Measurement) -> Iterator[Finding]:
    if measured.figures.client_bound:
        yield CLIENT_BOUND.found(f"The load generator was the limit for {name}.")
    if is_host_bound(measured):
        yield HOST_BOUND.found(
            f"{name} is bound by the host's CPU ({host.cpu_name()}): the GPU was busy for only "
            f"{measured.figures.gpu_busy:.0%} of the time.",
            gpu_busy=measured.figures.gpu_busy,
        )
