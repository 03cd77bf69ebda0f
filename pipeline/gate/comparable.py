"""Whether two profiles were measured under the same conditions."""

from pipeline.engines.launch import PINNED
from pipeline.errors import BadInput
from pipeline.gate.judge import OBJECTIVES, Check, against_baseline
from pipeline.manifest import Manifest, Profile

# Prompts from fresh training data never have quite the same lengths.
LENGTH_TOLERANCE = 0.1
SIZING = ("max-model-len", "gpu-memory-utilization")  # which follow the recipe's own limits


def _difference(ours: Profile, theirs: Profile) -> str | None:
    def conditions(profile: Profile) -> dict[str, object]:
        machine, workload = profile.machine, profile.workload
        return {
            "hardware": f"{machine.count} x {machine.device.name}",
            "objective": workload.goal,
            "SLO": workload.slo.model_dump(),
            "streams": profile.measured.figures.streams,
            "rate": workload.rate,
            "shared prefix": workload.prefix_tokens,
        }

    for (name, own), other in zip(
        conditions(ours).items(), conditions(theirs).values(), strict=True
    ):
        if own != other:
            return f"{name}: {own} against {other}"
    for name in ("input_tokens", "output_tokens"):
        mine, other = getattr(ours.lengths, name), getattr(theirs.lengths, name)
        if abs(mine - other) > LENGTH_TOLERANCE * other:
            return f"{name}: {mine} against {other}"
    return None


def counterpart(ours: Profile, baseline: Manifest) -> Profile:
    if same := next((one for one in baseline.profiles if not _difference(ours, one)), None):
        return same
    nearest = baseline.profile(gpu=ours.machine.device.name)
    raise BadInput(
        f"The baseline can't be compared, as it differs in {_difference(ours, nearest)}."
    )


def _control(manifest: Manifest, profile: Profile) -> tuple[object, ...]:
    """All that a release decides of its unquantized weights' speed."""
    shared = (flag for flag in profile.flags if flag.reason == PINNED or flag.name in SIZING)
    pinned = {flag.name: flag.value for flag in shared}
    return manifest.lineage.base.digest, profile.vllm, pinned, profile.env


def allowing_for_machines(
    checks: list[Check],
    ours: tuple[Manifest, Profile],
    theirs: tuple[Manifest, Profile],
    tolerance: float,
) -> list[Check]:
    """Withdraw the verdicts that a slower or faster machine could explain.

    Hosts with the same GPU differ by their CPUs, which a virtual machine may not even name. Both
    runs measured the unquantized weights, so those show it.
    """
    new, old = ours[1].baseline, theirs[1].baseline
    if not new or not old or _control(*ours) != _control(*theirs):
        return checks
    metric = OBJECTIVES[new.objective]
    for doubted, speed, pair in (("fail", "slower", (new, old)), ("pass", "faster", (old, new))):
        if against_baseline(metric, *pair, tolerance, paired=False).outcome == "fail":
            why = (
                f"bf16 had {new} against {old}, which points to a {speed} machine. "
                "Compare them on one machine with --measure."
            )
            return [
                Check(name=one.name, outcome="inconclusive", detail=f"{one.detail}. {why}")
                if one.outcome == doubted
                else one
                for one in checks
            ]
    return checks
