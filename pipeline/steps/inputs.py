"""Everything that can be refused before time is spent."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import UNQUANTIZED
from pipeline.checkpoint.source import Origin, Source, fetch_model
from pipeline.checks.context_length import longer_context
from pipeline.data.reading import read_examples, refuse_bad_data
from pipeline.data.rows import Example
from pipeline.data.trace import read_trace
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.protocol import Engine
from pipeline.evaluate.general_text import read_general
from pipeline.findings import refuse_unknown_rules
from pipeline.merge.sources import AdapterOrigin, MergeInputs, fetch_adapter, fetch_inputs
from pipeline.merge.step import refuse_unmergeable_base
from pipeline.recipe import Prebuilt, Recipe
from pipeline.registry import check_access
from pipeline.registry.address import remote_parts
from pipeline.report.rules import ALL_RULES
from pipeline.runtime.files import digest_of
from pipeline.runtime.hardware import device_named
from pipeline.steps.run import Run

QUANTIZED_SHARD_BYTES = 5 * 10**9  # an upper bound


@dataclass(frozen=True)
class Inputs:
    merging: MergeInputs
    base: Origin
    adapters: list[AdapterOrigin]
    examples: list[Example] | None
    general: list[Example]  # from the file that the recipe names, if any
    data: Origin | None
    prebuilt: dict[str, Source]

    @property
    def base_files(self) -> Checkpoint:
        return Checkpoint(self.merging.base.folder)


def _is_local(name: str) -> bool:
    return Path(name).is_absolute() or "/" not in name or name.count("/") > 1


def refuse_at_once(recipe: Recipe) -> None:
    """What needs no network, and so no wait."""
    refuse_unknown_rules(recipe.ignore, ALL_RULES)
    for target in (recipe.target, *recipe.targets):
        if target.gpu:
            device_named(target.gpu)
    for registry in recipe.publish or ():
        remote_parts(registry)
    for adapter in recipe.adapters:
        if Path(adapter.path).is_absolute():
            _ = fetch_adapter(adapter).weights_file
    if Path(recipe.base).is_absolute():
        _ = Checkpoint(fetch_model(recipe.base).folder).config
    for name in filter(None, (recipe.data, recipe.calibration.general_data)):
        if _is_local(name):
            refuse_bad_data(name)
    if recipe.workload.trace:
        read_trace(recipe.workload.trace)


def registries(run: Run) -> list[str]:
    return [str(run.out / "registry")] if run.recipe.publish is None else list(run.recipe.publish)


def _largest_release_file(recipe: Recipe, given: Inputs | None) -> int:
    """The bytes of the largest file that any winner could bring, as far as is known.

    Before the inputs are fetched, that goes by the models in local folders.
    """

    def weights(name: str, fetched: Source | None) -> list[int]:
        folder = fetched.folder if fetched else Path(name)
        files = Checkpoint(folder).weight_files if folder.is_dir() else []
        return [path.stat().st_size for path in files]

    base = weights(recipe.base, given.merging.base if given else None)
    sizes = [min(sum(base), QUANTIZED_SHARD_BYTES)]
    if not recipe.candidates or UNQUANTIZED in recipe.candidates:
        sizes += base  # a merge keeps the base's shards
    for one in recipe.candidates or ():
        if isinstance(one, Prebuilt):
            sizes += weights(one.path, given.prebuilt[one.name] if given else None)
    return max(sizes)


def check_registries(run: Run, given: Inputs | None = None) -> None:
    """Refuse a registry that can't take the release, before any time is spent on it.

    Given the fetched inputs, it asks again only if they hold a larger file than was known.
    """
    largest = _largest_release_file(run.recipe, given)
    if not given or largest > _largest_release_file(run.recipe, None):
        for target in registries(run):
            check_access(target, run.recipe.name, largest)


def gather(run: Run) -> Inputs:
    recipe = run.recipe
    with run.timed("read the inputs"):
        examples = read_examples(recipe.data) if recipe.data else None
        general = read_general(recipe.calibration)
        merging = fetch_inputs(recipe.base, recipe.adapters, recipe.trust_remote_code)
        refuse_unmergeable_base(merging)
        if recipe.context_length:
            longer_context(Checkpoint(merging.base.folder).config, recipe.context_length)
        rows = "sha256:" + digest_of([*map(repr, examples or ())])
        return Inputs(
            merging=merging,
            base=merging.base_origin(),
            adapters=[adapter.origin() for adapter in merging.adapters],
            examples=examples,
            general=general,
            data=Origin(
                name=Path(recipe.data).name if _is_local(recipe.data) else recipe.data, digest=rows
            )
            if recipe.data
            else None,
            prebuilt={
                one.name: fetch_model(one.path)
                for one in recipe.candidates or ()
                if isinstance(one, Prebuilt)
            },
        )


def engine_for(run: Run) -> Engine | None:
    """None where the race is for another machine."""
    if not run.place.is_here:
        return None
    settings = run.recipe.engine
    with run.timed("find vLLM"):
        engine = DEFAULT_ENGINE.find(
            settings.command, run.place.machine, env=settings.env, flags=settings.flags
        )
    engine.refuse_invalid_flags(settings.flags)
    run.record(engine=str(engine), machine=run.place.machine)
    return engine
