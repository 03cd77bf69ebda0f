"""The tuned model: merged, corrected, verified, and the text to judge its artifacts on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checks import Checked, Options, extend_context, fix_folder
from pipeline.data.corpus import Corpus
from pipeline.evaluate.drift_results import NO_USER_DATA
from pipeline.evaluate.general_text import (
    GeneralText,
    build_corpus,
    general_tokens_needed,
    sample_general_text,
)
from pipeline.evaluate.served_drift import Reference, record_reference
from pipeline.merge import Verification, merge_into, verify_merge
from pipeline.merge.step import Merged
from pipeline.record import Record
from pipeline.runtime.files import FileDigest, digest_of, folder_digest, link_or_copy
from pipeline.runtime.hardware import GIB
from pipeline.runtime.resources import ResourceRequest
from pipeline.runtime.store import Stored
from pipeline.steps.inputs import Inputs
from pipeline.steps.run import Run

MODEL = "model"  # its folder inside a store entry


class Inspected(Record):
    checked: Checked
    files: dict[str, FileDigest]


@dataclass(frozen=True)
class Model:
    """A checked folder in the store. Later steps are keyed on its content."""

    folder: Path
    inspected: Inspected

    @property
    def digest(self) -> str:
        return folder_digest(self.inspected.files)

    @property
    def files(self) -> Checkpoint:
        return Checkpoint(self.folder)


def to_hold(model: Checkpoint, copies: int) -> ResourceRequest:
    size = copies * model.weights_bytes
    return ResourceRequest(gpu=int(1.1 * size) + 6 * GIB, host=size)


def merge_key(inputs: Inputs) -> object:
    return [inputs.base.digest, [(one.digest, one.weight) for one in inputs.adapters]]


def merged(run: Run, inputs: Inputs) -> Stored[Merged]:
    def prepare_check() -> None:
        with run.in_process:
            import_module("transformers.models.auto.tokenization_auto")

    def make(folder: Path) -> Merged:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(prepare_check)  # the import takes as long as a 7B's merge
            return run.run_in_subprocess("merge", merge_into, inputs.merging, folder / MODEL)

    stored = run.step(
        "merge",
        merge_key(inputs),
        Merged,
        make,
        ResourceRequest(disk=inputs.base_files.weights_bytes),
    )
    run.note(stored.result.findings)
    return stored


def inspect(
    run: Run,
    name: str,
    source: Path,
    key: object,
    base: Path | None,
    vllm: str,
    context: int | None = None,
) -> Model:
    """A corrected copy that shares the weights' files, and every value in it read once."""
    recipe = run.recipe
    ignored = {*recipe.ignore, *["rope-changed"] * bool(context)}
    options = Options(base, vllm, ignored, True, recipe.trust_remote_code)

    def make(entry: Path) -> Inspected:
        (folder := entry / MODEL).mkdir()
        for path in Checkpoint(source).files:
            link_or_copy(path, folder / path.name)
        if context:
            extend_context(folder, context)
        with run.in_process:
            checked = fix_folder(folder, options)
        return Inspected(checked=checked, files=run.store.digests(folder))

    stored = run.step(
        f"check {name}",
        [key, vllm, sorted(ignored), context, recipe.trust_remote_code],
        Inspected,
        make,
    )
    return Model(stored.folder / MODEL, stored.result)


def checked(run: Run, inputs: Inputs, merge: Stored[Merged], vllm: str) -> Model:
    base = inputs.merging.base.folder if inputs.adapters else None
    model = inspect(
        run,
        "the merged model",
        merge.folder / MODEL,
        [merge.key, merge.digest],
        base,
        vllm,
        run.recipe.context_length,
    )
    run.record(fixes=model.inspected.checked.fixed, diff=model.inspected.checked.diff)
    run.require(model.inspected.checked.findings, "The merged model is faulty.")
    return model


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
        to_hold(base, 1),
    ).result


def corpus_of(run: Run, inputs: Inputs, model: Model, sampled: GeneralText | None) -> Corpus:
    recipe, quality = run.recipe, run.recipe.quality
    general = sampled.examples if sampled else inputs.general
    if not inputs.examples:
        run.note([NO_USER_DATA.found("The recipe names no data.")])

    def make(_: Path) -> Corpus:
        with run.in_process:
            return build_corpus(
                model.folder,
                inputs.examples,
                general,
                recipe.calibration,
                quality,
                recipe.trust_remote_code,
            )

    settings = [
        recipe.calibration.model_copy(update={"general_data": None}),
        quality.samples,
        quality.length,
    ]
    texts = [inputs.data and inputs.data.digest, digest_of(sorted(map(repr, general)))]
    return run.step("split the data", [model.digest, texts, settings], Corpus, make).result


def verified(
    run: Run, inputs: Inputs, merge: Stored[Merged], corpus: Corpus
) -> Verification | None:
    if not inputs.adapters:
        return None
    folder, rows = (
        merge.folder / MODEL,
        corpus.drift_rows(run.recipe.quality.samples, run.recipe.quality.length),
    )

    def make(_: Path) -> Verification:
        return run.run_in_subprocess(
            "verify", verify_merge, inputs.merging, folder, rows, run.compute
        )

    result = run.step(
        "verify the merge",
        [merge.key, merge.digest, rows],
        Verification,
        make,
        to_hold(Checkpoint(folder), 2),
    ).result
    run.record(merge=result)
    run.require(result.findings, "The merged model differs from the base with its adapter.")
    return result


def reference_of(run: Run, model: Model, corpus: Corpus) -> Reference:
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
        "record reference answers", key, Reference, make, to_hold(model.files, 1)
    ).result
    run.require(reference.findings, "The tuned model is faulty.")
    return reference
