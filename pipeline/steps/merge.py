"""Merging the adapters into the base."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from pipeline.merge import merge_into
from pipeline.merge.step import Merged
from pipeline.runtime.resources import ResourceRequest
from pipeline.runtime.store import MODEL_FOLDER, Stored
from pipeline.steps.read_inputs import Inputs
from pipeline.steps.run import Run


def _key(inputs: Inputs) -> object:
    return [inputs.base.digest, [(one.digest, one.weight) for one in inputs.adapters]]


def _merger(run: Run, inputs: Inputs) -> Callable[[Path], Merged]:
    def prepare_check() -> None:
        with run.in_process:
            import_module("transformers.models.auto.tokenization_auto")

    def make(folder: Path) -> Merged:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(prepare_check)  # the import takes as long as a 7B's merge
            return run.run_in_subprocess("merge", merge_into, inputs.merging, folder / MODEL_FOLDER)

    return make


def is_merged(run: Run, inputs: Inputs) -> bool:
    return run.store.find("merge", _key(inputs), Merged, _merger(run, inputs)) is not None


def merge_adapters(run: Run, inputs: Inputs) -> Stored[Merged]:
    request = ResourceRequest(disk=inputs.base_files.weights_bytes)
    stored = run.step("merge", _key(inputs), Merged, _merger(run, inputs), request)
    run.note(stored.result.findings)
    return stored
