"""Recording the tuned model's answers, with which each server's are compared."""

from functools import partial
from pathlib import Path

from pipeline.data.corpus import Corpus
from pipeline.evaluate.served_drift import Reference, record_reference
from pipeline.steps.check import CheckedModel, memory_for
from pipeline.steps.run import Run


def reference_answers(run: Run, model: CheckedModel, corpus: Corpus, context: int) -> Reference:
    """`context` is the length of the servers' context."""
    quality = run.recipe.quality

    def make(_: Path) -> Reference:
        return run.run_in_subprocess(
            "reference",
            partial(record_reference, context=context),
            model.folder,
            corpus,
            quality,
            run.compute,
        )

    key = [
        model.digest,
        corpus.held_out[: quality.generations],
        context,
        quality.length,
        quality.generation_tokens,
    ]
    reference = run.step(
        "record reference answers", key, Reference, make, memory_for(model.files, 1)
    ).result
    if not run.recipe.has_bare_base:  # which need not have learned to end its answers
        run.require(reference.findings, "The tuned model is faulty.")
    return reference
