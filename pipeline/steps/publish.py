"""Publishing a release, and recording how the run ended."""

import shlex
import shutil
from collections.abc import Sequence

from pipeline.errors import EnvironmentFailure
from pipeline.manifest import Release, open_release
from pipeline.manifest.consent import needs_consent
from pipeline.manifest.render import command
from pipeline.registry.address import for_target, remote_parts
from pipeline.registry.operations import add_release
from pipeline.steps.run import Run


def publish_to(run: Run, release: Release, target: str) -> None:
    kind, _ = remote_parts(target) or ("folder", None)
    try:
        with run.timed(f"publish ({kind})"):
            published = add_release(release, for_target(target, release.manifest.name))
    except EnvironmentFailure as error:
        resume = shlex.join(["tuneship", "publish", str(release.path), target])
        raise EnvironmentFailure(
            f"{error}\n{run.report.winner} won, and is kept. Resume with: {resume}"
        ) from None
    run.record(published=[*run.report.published, published])


def record_success(run: Run, release: Release) -> None:
    if local := next((one.manifest for one in run.report.published if one.manifest), None):
        shutil.rmtree(release.folder)
        release = open_release(local)
    profile = release.manifest.profiles[0]
    trust = ["--trust"] if any(map(needs_consent, release.manifest.profiles)) else []
    run.record(
        status="published" if run.report.published else "measured",
        exit_code=0,
        manifest=str(release.path),
        launch=command(release.manifest, profile, release.folder / profile.weights)
        if run.report.race
        else None,
        next_command=shlex.join(["tuneship", "serve", str(release.path), *trust]),
    )


def record_prepared(run: Run, arguments: Sequence[str]) -> None:
    """End a run that can't race here: one card's figures are never published as another's."""
    target, machine = run.recipe.target, run.target.machine
    run.record(
        status="prepared",
        exit_code=0,
        why=f"The target is {target.count} x {run.target.device.name}, and this machine has "
        f"{machine.count} x {machine.device.name}. Copy the recipe, its inputs and "
        f"{run.store.root} "
        "there, and the same command goes on with the race.",
        next_command=shlex.join(["tuneship", "run", *arguments]),
    )
