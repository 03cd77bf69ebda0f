"""Finding the engine that will serve the candidates."""

from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.protocol import Engine
from pipeline.steps.run import Run


def find_engine(run: Run) -> Engine:
    """Where the race is for another machine, it is the pinned release, only to plan with."""
    if not run.target.is_here:
        version = DEFAULT_ENGINE.target_release(None, run.target.device.is_cpu)
        return DEFAULT_ENGINE(command=(), version=version, origin="installed")
    settings = run.recipe.engine
    with run.timed(f"find {DEFAULT_ENGINE.title}"):
        engine = DEFAULT_ENGINE.find(
            settings.command, run.target.machine, env=settings.env, flags=settings.flags
        )
    engine.refuse_invalid_flags(settings.flags)
    run.record(engine=str(engine), machine=run.target.machine)
    return engine
