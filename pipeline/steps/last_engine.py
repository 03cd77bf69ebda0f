"""Each engine as the last run found it, for a dry run, which may not start it to ask."""

import shutil
from pathlib import Path

from pydantic import ValidationError

from pipeline.engines.lookup import engine_named
from pipeline.engines.protocol import Engine
from pipeline.recipe import EngineEntry
from pipeline.runtime.files import digest_of, read_json, write_json
from pipeline.steps.find_engine import Engines, engine_class, entries
from pipeline.steps.run import Run


def own_command(entry: EngineEntry) -> list[str]:
    """The command that the recipe names or that is on PATH. Empty for the pinned engine."""
    if entry.command:
        return list(entry.command)
    on_path = shutil.which(engine_named(entry.name).serving.program[0])
    return [on_path] if on_path else []


def _record(run: Run, entry: EngineEntry) -> Path:
    pinned = engine_named(entry.name).target_release(None, run.target.device.is_cpu)
    key = digest_of([own_command(entry), pinned, run.target.machine])
    return run.out / "engines" / f"{key[:24]}.json"


def remember_engines(run: Run, engines: Engines) -> None:
    """A named command may hold a secret, so it is left out."""
    for entry, _ in entries(run.recipe) if run.target.is_here else ():
        (path := _record(run, entry)).parent.mkdir(exist_ok=True)
        left_out = {"command"} if entry.command else set()
        write_json(path, engines[entry.name].model_dump(mode="json", exclude=left_out))


def last_engine(run: Run, entry: EngineEntry) -> Engine | None:
    if not (path := _record(run, entry)).is_file():
        return None
    try:
        facts = {"command": own_command(entry)} | read_json(path)
        return engine_class(entry).model_validate(facts)
    except ValidationError:  # another version of tuneship wrote it
        return None
