"""Sampling general text from the base model, for calibration and drift."""

from pathlib import Path

from pipeline.evaluate.general_text import GeneralText, general_tokens_needed, sample_general_text
from pipeline.steps.check import memory_for
from pipeline.steps.read_inputs import Inputs
from pipeline.steps.run import Run


def general_text(run: Run, inputs: Inputs, quantizing: bool) -> GeneralText | None:
    settings, base = run.recipe.calibration, inputs.base_files
    if settings.general_data or (inputs.examples and not quantizing):
        return None
    tokens = general_tokens_needed(settings, run.recipe.quality, bool(inputs.examples))

    def make(_: Path) -> GeneralText:
        return run.run_in_subprocess(
            "general text", sample_general_text, base.folder, tokens, settings.seed, run.compute
        )

    return run.step(
        "sample general text",
        [inputs.base.digest, tokens, settings.seed],
        GeneralText,
        make,
        memory_for(base, 1),
    ).result
