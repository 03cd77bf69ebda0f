"""A rough prediction of how long each step takes."""

from collections import defaultdict
from contextlib import suppress
from statistics import median

from pydantic import ValidationError

from pipeline.quantize.job import Job
from pipeline.recipe import Calibration
from pipeline.report import RunReport
from pipeline.runtime.hardware import GIB
from pipeline.steps.dry_run.results import StepForecast
from pipeline.steps.run import Run

RECENT_RUNS = 20
START_SECONDS = 10  # of a child process that imports torch
# For a 7B on a large GPU, by the step's name or its first word. Rounded from docs/benchmarks.md.
SEVEN_B_BYTES = 14 * GIB
SECONDS_FOR_7B = {"merge": 8, "sample": 90, "verify": 60, "record": 50, "drift": 60}
SECONDS_FOR_7B |= {"quantize": 90, "quantize fp8": 20}
# The rest are guesses.
OTHER_SECONDS_FOR_7B = 20
CPU_SLOWDOWN = 30
CALIBRATING_CPU_SLOWDOWN = 500  # for the default amount of text, whose large batches suit a GPU
ON_THE_CPU_ANYWAY = {"merge", "check", "split", "publish", "copy"}
FIXED_SECONDS = {"install": 300, "race": 600, "second": 600, "answer": 120}
DOWNLOAD_BYTES_PER_S = 100e6


def earlier_seconds(run: Run) -> dict[str, float]:
    """The median time of each step in this recipe's recent runs for the same target."""
    times = defaultdict(list)
    for path in sorted((run.out / "runs").glob("*/report.json"))[-RECENT_RUNS:]:
        with suppress(ValidationError, OSError):
            report = RunReport.model_validate_json(path.read_bytes())
            is_alike = (report.name, report.target) == (run.report.name, run.report.target)
            if not is_alike or report.status == "failed":  # its last step was cut short
                continue
            rounds = [one for one in report.steps if one.name.startswith("race:")]
            if rounds and not any(one.cached for one in rounds):
                times["race"].append(sum(one.seconds for one in rounds))
            for one in report.steps:
                if not one.cached:
                    times[one.name].append(one.seconds)
    return {name: median(seconds) for name, seconds in times.items()}


def _cpu_slowdown(name: str, calibration: Calibration) -> float:
    kind, _, rest = name.partition(" ")
    if kind == "sample" or (kind == "quantize" and Job(scheme=rest).calibrates):
        usual = Calibration()
        share = calibration.samples * calibration.length / (usual.samples * usual.length)
        return max(CPU_SLOWDOWN, CALIBRATING_CPU_SLOWDOWN * share)
    return 1 if kind in ON_THE_CPU_ANYWAY else CPU_SLOWDOWN


def _estimate(run: Run, name: str, model_bytes: int, download_bytes: int) -> float:
    kind, recipe = name.split()[0], run.recipe
    fixed = FIXED_SECONDS | {
        "draft": recipe.speculation.budget_s,
        "recover": recipe.recovery.budget_s,
        "download": download_bytes / DOWNLOAD_BYTES_PER_S,
    }
    if kind in fixed:
        return fixed[kind]
    seconds: float = SECONDS_FOR_7B.get(name) or SECONDS_FOR_7B.get(kind, OTHER_SECONDS_FOR_7B)
    if not run.compute.gpu:
        seconds *= _cpu_slowdown(name, recipe.calibration)
    return START_SECONDS + seconds * model_bytes / SEVEN_B_BYTES


def with_times(
    run: Run, steps: list[StepForecast], model_bytes: int, download_bytes: int
) -> list[StepForecast]:
    earlier = earlier_seconds(run)

    def timed(step: StepForecast) -> StepForecast:
        if step.action in ("cached", "skip"):
            return step
        seconds, source = earlier.get(step.name), "earlier runs"
        if seconds is None:
            seconds, source = _estimate(run, step.name, model_bytes, download_bytes), "estimate"
        return step.model_copy(update={"seconds": round(seconds, 1), "seconds_from": source})

    return [*map(timed, steps)]
