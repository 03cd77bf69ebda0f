"""Several targets: each races on a worker of its own pool, and all share the output folder."""

import shutil
from pathlib import Path
from typing import Any

from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound

from pipeline.errors import BadInput, EnvironmentFailure, Rejected
from pipeline.flows.secrets import for_workers
from pipeline.flows.tasks import submit
from pipeline.manifest import Release, open_release
from pipeline.recipe import Recipe
from pipeline.report import RunReport
from pipeline.steps.join import join
from pipeline.steps.release import RELEASE, keep_release
from pipeline.steps.run import Run

FLOW = "tuneship"


def pool_deployment(recipe: Recipe, pool: str) -> str:
    return f"{recipe.name}-on-{pool}"


def _on_pool(run: Run, at: int, fresh: bool) -> RunReport:
    recipe, target = run.recipe, run.recipe.targets[at]
    own = recipe.model_dump(mode="json") | {
        "target": target.model_dump(mode="json", exclude={"pool", "workload"}),
        "targets": [],
        "workload": (target.workload or recipe.workload).model_dump(mode="json"),
        "publish": [],
    }
    name = f"{run.folder.name}-{at + 1}"
    parameters = {"recipe": for_workers(own), "out": str(run.out), "fresh": fresh, "run_name": name}
    record = run.folder.with_name(name) / "report.json"
    record.unlink(missing_ok=True)  # an earlier run of the same name must not answer for this one
    try:
        with run.timed(f"pool {target.pool}"):
            ended: Any = run_deployment(
                f"{FLOW}/{pool_deployment(recipe, target.pool)}",
                parameters=parameters,
                poll_interval=1,
            )
    except ObjectNotFound:
        raise BadInput(
            f"The pool {target.pool} has no deployment of this recipe. Run `tuneship deploy` first."
        ) from None
    if not record.exists():
        raise EnvironmentFailure(
            f"The run on {target.pool} left nothing in {run.out}, which its worker must share. It "
            f"ended as {ended.state}."
        )
    report = RunReport.model_validate_json(record.read_bytes())
    if not report.exit_code and not ended.state.is_completed():
        raise EnvironmentFailure(
            f"The run on {target.pool} ended as {ended.state}. (report: {report.report})"
        )
    return report


def several_targets(run: Run, fresh: bool) -> Release:
    """A release serves every target, or is not made."""
    targets = run.recipe.targets
    futures = [
        submit(f"pool {one.pool}", _on_pool, run, at, fresh) for at, one in enumerate(targets)
    ]
    reports = [future.result() for future in futures]
    why = "\n".join(
        f"{one.pool}: {report.why} (report: {report.report})"
        for one, report in zip(targets, reports, strict=True)
    )
    run.record(target=", ".join(report.target for report in reports))
    if lost := [report for report in reports if report.exit_code or not report.manifest]:
        raise (
            Rejected if all(report.status == "rejected" for report in lost) else EnvironmentFailure
        )(why)
    folders = [
        run.folder.with_name(Path(report.report).parent.name) / RELEASE for report in reports
    ]
    release = keep_release(run, *join([*map(open_release, folders)]))
    for folder in folders:
        shutil.rmtree(folder)
    run.record(why=why, winner=", ".join(dict.fromkeys(str(report.winner) for report in reports)))
    return release
