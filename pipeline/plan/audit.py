"""Compares the plan with the server's log."""

from collections.abc import Iterator

from pipeline.engines.lookup import DEFAULT_ENGINE, ENGINES
from pipeline.engines.planning import SchemePlan
from pipeline.engines.protocol import Engine, Startup
from pipeline.findings import Finding, Rule
from pipeline.runtime.hardware import GIB

TOLERANCE = 0.05
LOG_PRECISION = GIB / 100

MEMORY_OFF = Rule(
    "plan-missed",
    "info",
    "The server's weights or KV capacity are more than 5% from the prediction.",
    "Size the deployment by the measured figure.",
)
RULES = [*(rule for engine in ENGINES.values() for rule in engine.planner.rules), MEMORY_OFF]


def audit(
    name: str,
    planned: SchemePlan,
    seen: Startup,
    default_memory: bool,
    engine: type[Engine] = DEFAULT_ENGINE,
) -> Iterator[Finding]:
    """The KV capacity is compared only where no flag changed it: with `default_memory`."""
    yield from engine.planner.audit_kernels(name, planned, seen.kernels)
    pairs = [("bytes of weights", planned.weights_bytes, seen.weights_bytes, LOG_PRECISION)]
    if default_memory:
        pairs.append(("KV tokens", planned.kv_tokens, seen.kv_tokens, 0))
    for what, predicted, actual, slack in pairs:
        if predicted and actual and abs(predicted - actual) > max(TOLERANCE * actual, slack):
            message = f"{name} has {actual:,} {what}, and the plan said {predicted:,}."
            yield MEMORY_OFF.found(message, predicted=predicted, measured=actual)
