"""Recording the tuned model's answers, with which each server's are compared."""

from pathlib import Path

from pipeline.data.corpus import Corpus
from pipeline.evaluate.served_drift import Reference, record_reference
from pipeline.steps.check import CheckedModel, memory_for
from pipeline.steps.run import Run


def reference_answers(run: Run, model: CheckedModel, corpus: Corpus) -> Reference:
    quality = run.recipe.quality

    def make(_: Path) -> Reference:
        return run.run_in_subprocess(
            "reference", record_reference, model.folder, corpus, quality, run.compute
        )

    key = [
        model.digest,
        corpus.held_out[: quality.generations],
        quality.length,
        quality.generation_tokens,
    ]
    reference = run.step(
        "record reference answers", key, Reference, make, memory_for(model.files, 1)
    ).result
    run.require(reference.findings, "The tuned model is faulty.")
    return reference
