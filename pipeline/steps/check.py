"""Checking a model's files, and correcting what can be corrected."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checks import Checked, Options, extend_context, fix_folder
from pipeline.engines.lookup import DEFAULT_ENGINE, engine_named
from pipeline.merge.step import Merged
from pipeline.record import Record
from pipeline.runtime.files import FileDigest, folder_digest, link_or_copy
from pipeline.runtime.hardware import GIB
from pipeline.runtime.resources import ResourceRequest
from pipeline.runtime.store import MODEL_FOLDER, Stored
from pipeline.steps.read_inputs import Inputs
from pipeline.steps.run import Run


class Inspected(Record):
    checked: Checked
    files: dict[str, FileDigest]


@dataclass(frozen=True)
class CheckedModel:
    """A checked folder in the store. Later steps are keyed on its content."""

    folder: Path
    inspected: Inspected

    @property
    def digest(self) -> str:
        return folder_digest(self.inspected.files)

    @property
    def files(self) -> Checkpoint:
        return Checkpoint(self.folder)


def memory_for(model: Checkpoint, copies: int) -> ResourceRequest:
    """What a step takes that loads so many copies of the model."""
    size = copies * model.weights_bytes
    return ResourceRequest(gpu=int(1.1 * size) + 6 * GIB, host=size)


def check_folder(
    run: Run,
    name: str,
    source: Path,
    key: object,
    base: Path | None,
    engine_release: str,
    served_by: Sequence[str],
    context: int | None = None,
) -> CheckedModel:
    """A corrected copy that shares the weights' files, and every value in it read once.

    The rules about vLLM, at `engine_release`, apply only if it is among the engines `served_by`.
    """
    recipe = run.recipe
    ignored = {*recipe.ignore, "rope-changed"} if context else set(recipe.ignore)
    engine = DEFAULT_ENGINE if DEFAULT_ENGINE.name in served_by else engine_named(served_by[0])
    options = Options(base, engine_release, ignored, True, recipe.trust_remote_code, engine)

    def make(entry: Path) -> Inspected:
        (folder := entry / MODEL_FOLDER).mkdir()
        for path in Checkpoint(source).files:
            link_or_copy(path, folder / path.name)
        if context:
            extend_context(folder, context)
        with run.in_process:
            checked = fix_folder(folder, options)
        return Inspected(checked=checked, files=run.store.digests(folder))

    stored = run.step(
        f"check {name}",
        [key, engine.name, engine_release, sorted(ignored), context, recipe.trust_remote_code],
        Inspected,
        make,
    )
    return CheckedModel(stored.folder / MODEL_FOLDER, stored.result)


def check_merged(
    run: Run, inputs: Inputs, merge: Stored[Merged], engine_release: str
) -> CheckedModel:
    base = inputs.merging.base.folder if inputs.adapters else None
    model = check_folder(
        run,
        "the merged model",
        merge.folder / MODEL_FOLDER,
        [merge.key, merge.digest],
        base,
        engine_release,
        [entry.name for entry in run.recipe.engines],  # every candidate is made from it
        run.recipe.context_length,
    )
    run.record(fixes=model.inspected.checked.fixed, diff=model.inspected.checked.diff)
    run.require(model.inspected.checked.findings, "The merged model is faulty.")
    return model
