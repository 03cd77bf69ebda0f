"""Comparing the merged model with the base and its unmerged adapters."""

from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.data.corpus import Corpus
from pipeline.evaluate.scored_rows import scored_rows
from pipeline.merge import Verification, verify_merge
from pipeline.merge.step import Merged
from pipeline.runtime.store import MODEL_FOLDER, Stored
from pipeline.steps.check import memory_for
from pipeline.steps.read_inputs import Inputs
from pipeline.steps.run import Run


def verify_merged(
    run: Run, inputs: Inputs, merge: Stored[Merged], corpus: Corpus
) -> Verification | None:
    if not inputs.adapters:
        return None
    folder = merge.folder / MODEL_FOLDER
    quality = run.recipe.quality
    rows = scored_rows(folder, corpus.held_out[: quality.samples], quality.length)

    def make(_: Path) -> Verification:
        return run.run_in_subprocess(
            "verify", verify_merge, inputs.merging, folder, rows, run.compute
        )

    result = run.step(
        "verify the merge",
        [merge.key, merge.digest, rows],
        Verification,
        make,
        memory_for(Checkpoint(folder), 2),
    ).result
    run.record(merge=result)
    run.require(result.findings, "The merged model differs from the base with its adapter.")
    return result
