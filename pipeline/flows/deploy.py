"""Prefect deployments of a recipe, which an event or one HTTP call starts."""

from pathlib import Path
from typing import Any

from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from pipeline.errors import BadInput
from pipeline.flows.server import require_own_server
from pipeline.flows.several_targets import FLOW, pool_deployment
from pipeline.flows.ship import ship
from pipeline.recipe import load_recipe
from pipeline.record import Record

EVENT = "tuneship.training.finished"


class Deployed(Record):
    id: str
    deployments: list[str]
    event: str
    resource: str


def _register(name: str, pool: str, **settings: Any) -> str:
    deployment = RunnerDeployment.from_flow(
        ship, name=name, work_pool_name=pool, entrypoint_type=EntrypointType.MODULE_PATH, **settings
    )
    try:
        return str(deployment.apply())
    except (DeploymentApplyError, ObjectNotFound) as error:
        raise BadInput(
            f"Prefect refused {name}: {error} Create the pool with `prefect work-pool create "
            f"{pool} --type process`."
        ) from None


def deploy(recipe: str | Path, pool: str, out: str | Path = "artifacts") -> Deployed:
    """The workers must see the recipe and `out` at the paths that they have here."""
    loaded = load_recipe(recipe)
    require_own_server("`tuneship deploy`")
    resource = f"tuneship.recipe.{loaded.name}"
    trigger = DeploymentEventTrigger(
        name=f"{loaded.name} finished training",
        expect={EVENT},
        match={"prefect.resource.id": resource},
        parameters={
            "adapter": "{{ event.payload.adapter | default('') }}",
            "once": "{{ event.payload.key | default(event.id) }}",
        },
    )
    parameters = {"recipe": str(Path(recipe).resolve()), "out": str(Path(out).resolve())}
    id = _register(loaded.name, pool, parameters=parameters, triggers=[trigger])
    pools = list(dict.fromkeys(target.pool for target in loaded.targets))
    for one in pools:
        _register(pool_deployment(loaded, one), one)
    names = [loaded.name, *(pool_deployment(loaded, one) for one in pools)]
    return Deployed(
        id=id, deployments=[f"{FLOW}/{name}" for name in names], event=EVENT, resource=resource
    )
