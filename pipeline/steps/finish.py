"""The race, its manifest, and publishing."""

import json
import re
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.bench.requests import build_requests
from pipeline.engines.protocol import Engine
from pipeline.errors import EnvironmentFailure, Rejected
from pipeline.evaluate.drift_results import Verdict
from pipeline.evaluate.served_drift import Reference
from pipeline.manifest import (
    Lineage,
    Manifest,
    Profile,
    Release,
    Weights,
    open_release,
    write_release,
)
from pipeline.manifest.render import command
from pipeline.manifest.schema import AdapterLineage
from pipeline.recipe import Prebuilt
from pipeline.registry.address import for_target, remote_parts
from pipeline.registry.operations import add_release
from pipeline.runtime.store import library_versions
from pipeline.search import Candidate, Race, SearchContext, race
from pipeline.steps.candidates import BuiltCandidate, CandidateBuilder
from pipeline.steps.run import Run

RELEASE = "release"


def _refuse_incomplete(run: Run, failures: Mapping[str, str]) -> None:
    """End the run if a candidate failed with no verdict on it, since it might have won."""
    if not failures:
        return
    lines = [f"{name} failed: {cause}" for name, cause in failures.items()]
    lines.append(
        "No winner is chosen while a candidate has failed. Finished steps are cached, so run the "
        "same command again once the cause is fixed."
    )
    prebuilt = {
        one.name: one.model_dump(mode="json")
        for one in run.recipe.candidates or ()
        if isinstance(one, Prebuilt)
    }
    if others := [
        prebuilt.get(one.name, one.name)
        for one in run.report.candidates
        if one.may_win and one.status == "ready" and one.name not in failures
    ]:
        setting = shlex.quote(f"candidates={json.dumps(others, ensure_ascii=False)}")
        lines.append(f"To go on without {', '.join(failures)}, add: --set {setting}")
    raise EnvironmentFailure("\n".join(lines))


def survivors(run: Run, made: Sequence[BuiltCandidate]) -> list[BuiltCandidate]:
    reports = [one.report for one in made]
    run.record(candidates=reports)
    _refuse_incomplete(run, {one.name: one.cause for one in reports if one.status == "failed"})
    left = [one for one in made if one.model]
    if not any(one.report.may_win for one in left):
        causes = "".join(
            f"\n{one.report.name}: {one.report.cause}" for one in made if one.report.may_win
        )
        raise Rejected(f"No candidate passed.{causes}")
    return left


def course_for(
    shop: CandidateBuilder,
    engine: Engine,
    made: Sequence[BuiltCandidate],
    reference: Reference,
    fresh: bool,
) -> SearchContext:
    run, entries = shop.run, {}
    for one in made:
        assert one.model and one.report.plan
        name, kl = one.report.name, one.report.drift.held_out.kl_mean if one.report.drift else 0.0
        entries[name] = Candidate(
            name, one.model.folder, one.model.digest, one.report.plan, kl, one.report.may_win
        )
    context = engine.context_length(
        shop.tuned.files.config, run.recipe.engine.flags, run.recipe.context_length
    )
    requests = build_requests(run.recipe.workload, shop.corpus.held_out, context)
    return SearchContext(
        run.recipe,
        engine,
        run.place.machine,
        entries,
        requests,
        reference,
        run.store,
        run.logs,
        fresh,
    )


def _failed_servers(course: SearchContext, result: Race) -> dict[str, str]:
    """The cause, for each candidate that lost only because its server failed.

    That is one that failed in every trial, or that led and then failed its confirmation.
    A trial of other flags may fail without that: finding those out is the race's job.
    """
    failures = {}
    for name, entry in course.candidates.items():
        if not entry.may_win or (result.winner and result.winner.trial.candidate == name):
            continue
        trials = [one for one in result.results if one.trial.candidate == name]
        deciding = [one for one in result.finalists if one.trial.candidate == name] or trials
        if deciding and all(one.failure for one in deciding):
            failures[name] = str(deciding[0].failure)
    return failures


def raced(run: Run, course: SearchContext) -> Race:
    def after_round(so_far: Race) -> None:
        done = so_far.rounds[-1]
        seconds = 0 if done.cached else done.seconds
        run.took(f"race: {done.name}", time.monotonic() - seconds, seconds, done.cached)
        run.record(race=so_far)

    result = race(course, after_round)
    run.note(result.findings)
    run.record(race=result)
    if all(outcome.failure for outcome in result.results):
        raise EnvironmentFailure(f"vLLM served no candidate. {result.results[0].failure}")
    _refuse_incomplete(run, _failed_servers(course, result))
    if not result.winner:
        raise Rejected(result.why)
    return result


def _without_text(verdict: Verdict | None) -> Verdict | None:
    """The worst tokens quote the user's data, and a manifest travels."""
    if verdict is None:
        return None
    parts = {"held_out": verdict.held_out, "general": verdict.general}
    return verdict.model_copy(
        update={key: part and part.model_copy(update={"worst": []}) for key, part in parts.items()}
    )


def _profile(course: SearchContext, result: Race) -> Profile:
    winner, workload = result.winner, course.recipe.workload
    assert winner and winner.startup and winner.served and winner.measured
    device = re.sub(r"[^a-z0-9]+", "-", course.machine.device.name.lower()).strip("-")
    return Profile(
        name=device + f"x{course.machine.count}" * (course.machine.count > 1) + f"-{workload.goal}",
        weights=winner.trial.candidate,
        machine=course.machine,
        vllm=course.engine.version,
        vllm_tested=course.engine.tested,
        flags=result.flags,
        env=result.env,
        startup=winner.startup,
        workload=workload.model_copy(
            update={"trace": workload.trace and Path(workload.trace).name}
        ),
        lengths=course.lengths,
        served_drift=winner.served,
        measured=winner.measured,
        baseline=result.baseline,
        measured_at=winner.measured_at,
        why=result.why,
    )


def released(
    shop: CandidateBuilder, course: SearchContext, result: Race, made: Sequence[BuiltCandidate]
) -> Release:
    profile, inputs, run = _profile(course, result), shop.inputs, shop.run
    winner = next(one for one in made if one.report.name == profile.weights)
    assert winner.model and result.winner
    artifact = winner.report.artifact
    weights = Weights(
        scheme=artifact.scheme if artifact else profile.weights,
        format=artifact.format if artifact else "safetensors",
        group_size=artifact.group_size if artifact else None,
        kept_layers=artifact.kept_layers if artifact else [],
        files=winner.model.inspected.files,
        drift=_without_text(winner.report.drift),
    )
    lineage = Lineage(
        base=inputs.base,
        adapters=[AdapterLineage(**dict(adapter)) for adapter in inputs.adapters],
        data=inputs.data,
        libraries=library_versions(),
        merge_kl=run.report.merge.kl if run.report.merge else None,
        fixes=run.report.fixes,
    )
    manifest = Manifest(
        name=run.recipe.name,
        lineage=lineage,
        weights={profile.weights: weights},
        profiles=[profile],
    )
    run.record(winner=result.winner.trial.label, why=result.why)
    return keep_release(run, manifest, {profile.weights: winner.model.folder})


def keep_release(run: Run, manifest: Manifest, sources: Mapping[str, Path]) -> Release:
    shutil.rmtree(run.folder / RELEASE, ignore_errors=True)
    release = write_release(manifest, sources, run.folder / RELEASE)
    run.record(manifest=str(release.path))
    return release


def publish_to(run: Run, release: Release, target: str) -> None:
    kind, _ = remote_parts(target) or ("folder", None)
    try:
        with run.timed(f"publish ({kind})"):
            published = add_release(release, for_target(target, release.manifest.name))
    except EnvironmentFailure as error:
        again = shlex.join(["tuneship", "publish", str(release.path), target])
        raise EnvironmentFailure(
            f"{error}\n{run.report.winner} won, and is kept. Resume with: {again}"
        ) from None
    run.record(published=[*run.report.published, published])


def conclude(run: Run, release: Release) -> None:
    if local := next((one.manifest for one in run.report.published if one.manifest), None):
        shutil.rmtree(release.folder)
        release = open_release(local)
    profile = release.manifest.profiles[0]
    run.record(
        status="published" if run.report.published else "measured",
        exit_code=0,
        manifest=str(release.path),
        launch=command(release.manifest, profile, release.folder / profile.weights)
        if run.report.race
        else None,
        next_command=shlex.join(["tuneship", "serve", str(release.path)]),
    )


def hand_over(run: Run, again: Sequence[str]) -> None:
    """One card's figures are never published as another's."""
    target, machine = run.recipe.target, run.place.machine
    run.record(
        status="prepared",
        exit_code=0,
        why=f"The target is {target.count} x {run.place.device.name}, and this machine has "
        f"{machine.count} x {machine.device.name}. Copy the recipe, its inputs and "
        f"{run.store.root} "
        "there, and the same command goes on with the race.",
        next_command=shlex.join(["tuneship", "run", *again]),
    )
