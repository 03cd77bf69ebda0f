"""What `tuneship eval` asks: a running server, or one that it starts for a model or a release."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.bench.remote import OPENAI_OWNERS, served_model
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.source import Origin, fetch_model
from pipeline.engines.client import Endpoint
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE, ENGINES
from pipeline.engines.protocol import Engine
from pipeline.engines.server import server_log, start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.manifest.serve import find_engine_of, launch_of
from pipeline.registry.operations import names_a_release, release_of
from pipeline.runtime import progress
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import this_machine
from pipeline.search.single_server import UNKNOWN_CONTEXT, find_engine_for, refuse_engine_name


@dataclass(frozen=True)
class EvalTarget:
    serving: Callable[[], AbstractContextManager[Endpoint]]
    context: int
    cpu: bool = False
    folder: Path | None = None  # with the tokenizer; a URL has none
    training_data: Origin | None = None


@contextmanager
def _serving(engine: Engine, launch: LaunchSpec, model: str) -> Iterator[Endpoint]:
    with exclusive_use(this_machine().device), ExitStack() as stack:
        with progress.stage(f"start {engine.title}"):
            (server,) = stack.enter_context(start_servers([(engine, launch, server_log("eval"))]))
        try:
            yield replace(server.endpoint, model=model)
        except EnvironmentFailure as error:
            raise server.explain(error) from None


def _served_name(launch: LaunchSpec, model: str | None) -> str:
    """A release with variants serves several models, and none of them is the default."""
    if not (variants := launch.adapter_names):
        return launch.served_name
    if model not in (*variants, launch.served_name):
        found = f" It has no {model!r}." if model else ""
        raise BadInput(
            f"The release serves the variants {', '.join(variants)}, and their base as "
            f"{launch.served_name}.{found} Name the one to score with --model."
        )
    return str(model)


def eval_target(
    target: str,
    *,
    model: str | None,
    api_key: str | None,
    profile: str | None,
    engine: Sequence[str] | None,
    trust: bool,
    engine_name: str | None = None,
) -> EvalTarget:
    """It starts nothing yet, so that bad rows are refused before a model is loaded."""
    if target.startswith(("http://", "https://")):
        refuse_engine_name(engine_name)
        served = served_model(target, model, api_key)
        endpoint, context = served.endpoint, served.context or UNKNOWN_CONTEXT
        if served.owner not in OPENAI_OWNERS:  # OpenAI refuses fields that it doesn't know
            known = ENGINES.get(served.owner, DEFAULT_ENGINE)
            endpoint = replace(endpoint, dialect=known.dialect)
        return EvalTarget(lambda: nullcontext(endpoint), context)

    machine, data = this_machine(), None
    if names_a_release(target):
        refuse_engine_name(engine_name)
        release = release_of(target)
        chosen = release.manifest.profile(profile, machine.device.name)
        launch = launch_of(release, chosen, trust)
        name = _served_name(launch, model)  # first, as finding the engine may install it
        found = find_engine_of(chosen, launch, engine, machine)
        context = chosen.startup.context or UNKNOWN_CONTEXT
        data = release.manifest.lineage.data
    else:
        folder = fetch_model(target).folder
        found = find_engine_for(folder, engine_name, engine, {})
        flags = {flag.name: flag.value for flag in found.chat_flags(folder)}
        launch = found.standalone_launch(folder, machine.device, flags)
        context = found.context_length(Checkpoint(folder).config, flags, None)
        name = launch.served_name
    return EvalTarget(
        lambda: _serving(found, launch, name), context, machine.device.is_cpu, launch.model, data
    )
