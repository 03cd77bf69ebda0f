from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from pipeline.bench.measure import Measurement
from pipeline.bench.throttle import Throttle
from pipeline.errors import BadInput
from pipeline.gate.comparable import allowing_for_machines, counterpart
from pipeline.gate.judge import (
    OBJECTIVES,
    Check,
    Gate,
    against_baseline,
    overall,
    refuse_unknown_metrics,
    within_limit,
)
from pipeline.gate.remeasure import meters_for, running, until_decided
from pipeline.hardware import this_machine
from pipeline.manifest import Profile
from pipeline.recipe import Tuning
from pipeline.registry import NotPublished, manifest_of, promote, release_of
from pipeline.registry.operations import reference_in, refuse_bad_alias

ROUNDS, PROBE_SECONDS, TOLERANCE = 8, 3.0, 0.05


def gate(
    manifest: str | Path,
    *,
    baseline: str | Path | None = None,
    limits: Mapping[str, float] | None = None,
    compare: Sequence[str] = (),
    tolerance: float = TOLERANCE,
    measure: bool = False,
    rounds: int = ROUNDS,
    probe_s: float = PROBE_SECONDS,
    profile: str | None = None,
    promote_to: str | None = None,
    engine: Sequence[str] | None = None,
    trust: bool = False,
) -> Gate:
    """`compare` adds metrics to the objective's. `promote_to` is in the baseline's registry."""
    limits = limits or {}
    refuse_unknown_metrics(limits, drift=True)
    refuse_unknown_metrics(compare, drift=False)
    if not 0 <= tolerance < 1 or rounds < 2 or probe_s <= 0:
        raise BadInput("tolerance is a share from 0 to 1, rounds at least 2, and probe_s above 0.")
    if not limits and not baseline:
        raise BadInput("Give a limit or a baseline: there is nothing to hold the manifest to.")
    if promote_to:
        refuse_bad_alias(promote_to)
    version = reference_in(manifest, baseline) if promote_to else None
    manifest = (
        version if version and not Path(manifest).exists() else manifest
    )  # an alias may move meanwhile
    ours, theirs, notes = manifest_of(manifest), None, []
    try:
        theirs = manifest_of(baseline) if baseline else None
    except NotPublished as absent:
        notes.append(f"There is no baseline yet, so the limits decide. {absent}")
    chosen = ours.profiles
    if profile or measure:
        chosen = [ours.profile(profile, this_machine().device.name)]

    def judge(own: Profile, other: Profile | None, results: list[Measurement]) -> list[Check]:
        new, drift = results[0], ours.weights[own.weights].drift
        held = [within_limit(name, limit, new, drift, measure) for name, limit in limits.items()]
        if not theirs or not other:
            return held
        metrics = dict.fromkeys([OBJECTIVES[own.workload.goal], *compare])
        compared = [against_baseline(one, new, results[1], tolerance, measure) for one in metrics]
        if not measure:
            compared = allowing_for_machines(compared, (ours, own), (theirs, other), tolerance)
        return held + compared

    checks: list[Check] = []
    for own in chosen:
        other = counterpart(own, theirs) if theirs else None
        if measure:
            contenders = [(release_of(manifest), own)]
            contenders += [(release_of(baseline), other)] if baseline and other else []
            tuning, throttle = Tuning(rounds=rounds, probe_s=probe_s), Throttle()
            known = contenders[-1][1].measured  # the baseline's, where there is one
            with running(contenders, engine, trust) as servers:
                meters = meters_for(contenders, servers, tuning, throttle)
                found, results = until_decided(servers, meters, partial(judge, own, other), known)
            notes.append(f"It took {len(results[-1].rounds)} rounds.")
            notes += [finding.message for finding in throttle.findings]
        else:
            found = judge(own, other, [one.measured for one in (own, other) if one])
        checks += [one.model_copy(update={"name": f"{own.name}: {one.name}"}) for one in found]
    if not checks:
        notes.append("No limit was given either, so nothing decides.")
    outcome = overall(checks)
    promoted = (
        promote(version, promote_to) if version and promote_to and outcome == "pass" else None
    )
    evidence = "measured" if measure else "recorded"
    return Gate(outcome=outcome, evidence=evidence, checks=checks, notes=notes, promoted=promoted)  # type: ignore[arg-type]
