"""A trial as a launch of the engine, and the memory that it takes."""

from dataclasses import replace

from pipeline.engines.launch import DRAFT, MODEL, Flag, LaunchSpec, adapter_role
from pipeline.engines.tuning import Deployment
from pipeline.plan import SchemePlan, Setup, plan_for
from pipeline.runtime import host
from pipeline.search.context import Candidate, SearchContext
from pipeline.search.drafters import drafter_of, uses_draft
from pipeline.search.results import Trial
from pipeline.search.sharing import ample_pool


def _fits_one_gpu(context: SearchContext, candidate: Candidate) -> bool:
    if context.recipe.target.count == 1:
        return True
    lengths, device, release = context.lengths, context.machine.device, context.engine.release
    alone = Setup(
        device, release, 1, lengths.input_tokens, lengths.output_tokens, context.max_bytes
    )
    schemes = [context.engine.unquantized_scheme]
    plan = plan_for(candidate.config, alone, schemes, engine=type(context.engine))
    return bool(plan.candidates[0].runs)


def _without_drafter(context: SearchContext, trial: Trial) -> Deployment:
    candidate, lengths = context.candidates[trial.candidate], context.lengths
    return Deployment(
        recipe=context.recipe,
        device=context.machine.device,
        config=candidate.config,
        folder=candidate.folder,
        streams=context.streams,
        input_tokens=lengths.input_tokens,
        output_tokens=lengths.output_tokens,
        longest_request=lengths.longest,
        kernel=candidate.planned.kernel,
        marlin_compatible=candidate.planned.marlin_compatible,
        weights_bytes=candidate.planned.weights_bytes,
        kv_tokens=candidate.planned.kv_tokens,
        max_sequences=candidate.planned.max_sequences,
        fits_one_gpu=_fits_one_gpu(context, candidate),
    )


def deployment_of(context: SearchContext, trial: Trial) -> Deployment:
    """Its weights and its KV capacity count the drafter, if it has one."""
    context = context.for_trial(trial)
    plain, engine = _without_drafter(context, trial), context.engine
    if not (drafter := drafter_of(context, trial)) or not plain.shape:
        return plain
    weights, tokens = drafter.weights_bytes // context.recipe.target.count, plain.kv_tokens
    if tokens:
        flags = {flag.name: flag.value for flag in engine.launch_flags(plain, trial.tuned)}
        working = engine.speculation_bytes(plain.shape, plain.device, flags)
        before, after = (
            engine.planner.request_bytes(shape, tokens, plain.device)
            for shape in (plain.shape, plain.shape.with_draft_layers(drafter.layers))
        )
        tokens = tokens * max(0, before - weights - working) // after
    total = plain.weights_bytes and plain.weights_bytes + weights
    return replace(plain, weights_bytes=total, kv_tokens=tokens)


def plan_of(context: SearchContext, trial: Trial) -> SchemePlan:
    """The candidate's plan, with the memory of the trial's drafter."""
    deployment = deployment_of(context, trial)
    sizes = {"weights_bytes": deployment.weights_bytes, "kv_tokens": deployment.kv_tokens}
    return context.candidates[trial.candidate].planned.model_copy(update=sizes)


def _kv_pool_bytes(context: SearchContext, trial: Trial, deployment: Deployment) -> int | None:
    """None where the architecture can't be sized."""
    if not deployment.shape:
        return None
    recipe = context.recipe
    tokens = context.engine.context_length(
        deployment.config, recipe.engine.flags, recipe.context_length
    )
    drafter, engine = drafter_of(context, trial), context.engine
    shape = deployment.shape.with_draft_layers(drafter.layers if drafter else 0)
    flags = {flag.name: flag.value for flag in engine.launch_flags(deployment, trial.tuned)}
    streams, device = deployment.streams, deployment.device
    return ample_pool(
        shape, recipe.workload, streams, context.requests, tokens, device, flags, engine.planner
    )


def flags_of(context: SearchContext, trial: Trial) -> list[Flag]:
    context = context.for_trial(trial)
    flags = context.engine.launch_flags(deployment_of(context, trial), trial.tuned)
    if context.variants and (adapters := context.engine.adapters):
        folders = {one.name: one.folder for one in context.variants}
        flags += adapters.flags(folders, context.recipe.engine.flags)
    return flags


def launch_of(context: SearchContext, trial: Trial, shared: bool = False) -> LaunchSpec:
    """As it would be published. A `shared` one is also held to an ample KV cache."""
    context = context.for_trial(trial)
    engine, recipe, deployment = context.engine, context.recipe, deployment_of(context, trial)
    pool = _kv_pool_bytes(context, trial, deployment)
    artifacts = {MODEL: context.candidates[trial.candidate].folder}
    if context.draft and uses_draft(context, trial):
        artifacts[DRAFT] = context.draft.folder
    artifacts |= {adapter_role(one.name): one.folder for one in context.variants}
    launch = LaunchSpec(
        engine=engine.name,
        served_name=recipe.name,
        artifacts=artifacts,
        flags={flag.name: flag.value for flag in flags_of(context, trial)},
        env=engine.launch_env(deployment.device, recipe.engine.env, pool),
    )
    if not shared:
        return launch
    weights = deployment.weights_bytes or 0
    return launch.with_flags(engine.sharing_flags(weights, pool or 0, deployment.device))


def shared_bytes(context: SearchContext, trial: Trial) -> int | None:
    """What the server takes with an ample KV cache. None if it must have the device to itself."""
    context = context.for_trial(trial)
    engine, deployment = context.engine, deployment_of(context, trial)
    pool, weights = _kv_pool_bytes(context, trial, deployment), deployment.weights_bytes
    pinned = engine.memory_flags & set(context.recipe.engine.flags)
    if not deployment.shape or not pool or not weights or pinned:
        return None
    flags = launch_of(context, trial).flags
    overhead = engine.overhead_bytes(deployment.shape, deployment.device, flags)
    return None if overhead is None else weights + pool + overhead


def launch_key(context: SearchContext, trial: Trial) -> object:
    """All that a server's behaviour depends on: its launch, the engine and the machine."""
    context = context.for_trial(trial)
    engine, digests = context.engine, {MODEL: context.candidates[trial.candidate].digest}
    if context.draft:
        digests[DRAFT] = context.draft.digest
    digests |= {adapter_role(one.name): one.digest for one in context.variants}
    installation = [engine.version, engine.command if engine.origin != "installed" else None]
    machine = [context.machine, host.cpu_name(), host.cores(), engine.inherited_settings()]
    return [launch_of(context, trial).cache_key(digests), installation, machine]
