"""Checking a release's recorded drift, in transformers and inside vLLM.

A manifest doesn't record its recipe's quality limits. So without a limit from the user, only what
no recipe would have accepted fails the gate.
"""

import math

from pipeline.evaluate.drift_results import Verdict
from pipeline.evaluate.served_drift import ServedDrift, objections
from pipeline.gate.judge import Check
from pipeline.recipe import Quality

NO_LIMITS = Quality().model_copy(update={"max_kl": math.inf, "min_top1": 0})
LARGEST_KL = 100  # beyond any real drift, and small enough to take an exponential of


def _beyond(served: ServedDrift, quality: Quality) -> list[str]:
    """What is wrong inside vLLM only because of `quality`'s limits."""
    regardless = objections(served, NO_LIMITS)
    return [reason for reason in objections(served, quality) if reason not in regardless]


def drift_within_limit(
    metric: str, limit: float, drift: Verdict | None, served: ServedDrift
) -> Check:
    """A limit on kl or top1. Unquantized weights have no drift, except inside vLLM."""
    if metric == "kl":
        value = drift.held_out.kl_mean if drift else 0.0
        name, within, setting = f"kl <= {limit:g}", value <= limit, "max_kl"
    else:
        value = drift.held_out.top1 if drift else 1.0
        name, within, setting = f"top1 >= {limit:g}", value >= limit, "min_top1"
    reasons = _beyond(served, NO_LIMITS.model_copy(update={setting: min(limit, LARGEST_KL)}))
    return Check(
        name=name,
        outcome="pass" if within and not reasons else "fail",
        detail="; ".join([f"{value:.5g}", *reasons]),
    )


def drift_failures(drift: Verdict | None, served: ServedDrift) -> list[Check]:
    """A failed check for each kind of drift that no recipe accepts."""
    failures = {}
    if drift and not drift.passed:
        failures["recorded drift verdict"] = drift.reasons
    if reasons := objections(served, NO_LIMITS):
        failures["drift inside vLLM"] = reasons
    return [
        Check(name=name, outcome="fail", detail="; ".join(reasons))
        for name, reasons in failures.items()
    ]


def drift_notes(served: ServedDrift) -> list[str]:
    """Says so where drift inside vLLM is beyond a recipe's default limits."""
    if not (reasons := _beyond(served, Quality())):
        return []
    return [
        f"Drift is beyond a recipe's default limits: {'; '.join(reasons)}. To gate on it, give a "
        "--limit for kl or top1."
    ]
