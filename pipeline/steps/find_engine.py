"""Finding the engines that will serve the candidates."""

from collections.abc import Iterator

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.gguf_file import GGUF, GGUF_SCHEMES
from pipeline.engines.lookup import DEFAULT_ENGINE, engine_named
from pipeline.engines.protocol import Engine
from pipeline.recipe import EngineEntry, Recipe
from pipeline.steps.run import Run

Engines = dict[str, Engine]  # by their names in the recipe, and in its order


def engine_class(entry: EngineEntry) -> type[Engine]:
    """Your own server reads GGUF if its command names that file, or all its candidates are GGUF."""
    names_file = any(f"{{model}}/{GGUF}" in word for word in entry.command or ())
    lists_only_gguf = bool(entry.candidates) and set(entry.candidates or ()) <= set(GGUF_SCHEMES)
    return engine_named(entry.name, names_file or lists_only_gguf)


def entries(recipe: Recipe) -> Iterator[tuple[EngineEntry, type[Engine]]]:
    """Each engine of the recipe with its settings, whether `engine` or `engines` holds them."""
    for listed in recipe.engines:
        (entry,) = recipe.on_engine(listed.name).engines
        yield entry, engine_class(entry)


def settings_key(recipe: Recipe, name: str) -> str:
    """Where the recipe holds this engine's settings, for messages."""
    entry = next(one for one in recipe.engines if one.name == name)
    is_bare = name == DEFAULT_ENGINE.name and entry == EngineEntry(name=name)
    return "engine" if is_bare else f"engines[{name}]"


def pinned_engine(run: Run, entry: EngineEntry) -> Engine:
    """The release that tuneship would install, only to plan with."""
    kind = engine_class(entry)
    version = kind.target_release(None, run.target.device.is_cpu)
    return kind(command=(), version=version, origin="installed")


def pinned_engines(run: Run) -> Engines:
    return {entry.name: pinned_engine(run, entry) for entry, _ in entries(run.recipe)}


def would_install(run: Run) -> list[str]:
    """The names of the engines that must be installed first, which takes minutes."""
    return [
        entry.name
        for entry, kind in entries(run.recipe)
        if kind.would_install(entry.command, run.target.machine)
    ]


def find_engine(run: Run, entry: EngineEntry) -> Engine:
    """The installation on this machine, once it is known to take the entry's flags."""
    kind = engine_class(entry)
    engine = kind.find(entry.command, run.target.machine, entry.env, entry.flags)
    engine.refuse_invalid_flags(entry.flags, f"{settings_key(run.recipe, entry.name)}.flags")
    return engine.model_copy(update={"version": entry.version}) if entry.version else engine


def find_engines(run: Run) -> Engines:
    """Where the race is for another machine, they are the pinned releases.

    Those that need no installing come first, so that a fault in one of them shows at once.
    """
    if not run.target.is_here:
        return pinned_engines(run)
    found, slow = {}, would_install(run)
    for entry, kind in sorted(entries(run.recipe), key=lambda pair: pair[0].name in slow):
        with run.timed(f"find {kind.title}"):
            found[entry.name] = find_engine(run, entry)
    engines = {entry.name: found[entry.name] for entry in run.recipe.engines}
    run.record(engine=", ".join(map(str, engines.values())), machine=run.target.machine)
    return engines


def release_for_checks(run: Run, engines: Engines) -> str:
    """The release of vLLM whose rules a model's files are checked by. It needs no installation."""
    if found := engines.get(DEFAULT_ENGINE.name):
        return found.release
    return DEFAULT_ENGINE.target_release(None, run.target.device.is_cpu)


def context_lengths(run: Run, engines: Engines, config: Config) -> dict[str, int]:
    """The longest request that each engine takes with the recipe's settings for it."""
    asked = run.recipe.context_length
    return {
        name: engine.context_length(config, run.recipe.on_engine(name).engine.flags, asked)
        for name, engine in engines.items()
    }


def shortest_context(run: Run, engines: Engines, config: Config) -> int:
    """All engines get the same requests, so each must fit all of them."""
    return min(context_lengths(run, engines, config).values())
