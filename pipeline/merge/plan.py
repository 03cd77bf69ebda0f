"""All adapters' edits together: what the merged checkpoint will hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import torch

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import skeleton
from pipeline.checkpoint.tensors import Shape
from pipeline.errors import BadInput
from pipeline.findings import Finding
from pipeline.merge import rules
from pipeline.merge.adapter import load_adapter, notes_on
from pipeline.merge.base import Base
from pipeline.merge.edits import Binding, Edit, bind, completeness, edits_of
from pipeline.merge.keys import Renaming
from pipeline.merge.sources import QUANTIZED_NAME, MergeInputs


@dataclass(frozen=True)
class MergePlan:
    base: Base
    bindings: list[Binding]
    edits: dict[str, Edit]
    vocabulary: int
    untie: bool
    findings: list[Finding]

    def shapes(self) -> dict[str, Shape]:
        base = self.base
        names = list(base.checkpoint.tensors)
        if self.untie:
            names.append(base.head)
        pair = (base.embedding, base.head, base.head.removesuffix("weight") + "bias")
        return {
            name: (self.vocabulary, *base.shape(name)[1:]) if name in pair else base.shape(name)
            for name in names
        }


def _combine(name: str, into: Edit, edit: Edit, binding: Binding) -> None:
    alone = "Merge one of them, or train one on top of the other's merged model."
    if into.whole and edit.whole and not into.whole.equals(edit.whole):
        raise binding.adapter.refuse(f"an earlier adapter replaces {name} too. {alone}")
    taken = {row for rows, _ in into.rows for row in rows}
    if clash := sorted(taken.intersection(row for rows, _ in edit.rows for row in rows)):
        raise binding.adapter.refuse(f"an earlier adapter trains token {clash[0]} too. {alone}")
    into.whole = into.whole or edit.whole
    into.rows += edit.rows
    into.loras += edit.loras
    if len(into.loras) > 1 and any(lora.magnitude for lora in into.loras):
        raise binding.adapter.refuse(
            f"DoRA sets the magnitudes of {name}, so it can't be summed with another adapter. "
            f"{alone}"
        )


def _vocabulary(base: Base, edits: dict[str, Edit]) -> int:
    """The rows that the embedding and the head had in training."""
    stored, seen = base.shape(base.embedding)[0], dict[int, str]()
    for name in (base.embedding, base.head):
        edit = edits.get(name, Edit())
        if edit.whole:
            seen[edit.whole.shape[0]] = edit.whole.key.text
        for lora in edit.loras:
            part = lora.a if name == base.embedding else lora.b
            seen[part.shape[1 if name == base.embedding else 0]] = part.key.text
    if len(seen) > 1:
        sizes = ", ".join(f"{size} in {key}" for size, key in seen.items())
        raise BadInput(f"The adapters disagree on the vocabulary's size: {sizes}.")
    size = next(iter(seen), stored)
    for name in (base.embedding, base.head):
        edit = edits.get(name, Edit())
        needed = max([size, *(row + 1 for rows, _ in edit.rows for row in rows)])
        if needed > (size if edit.whole else min(size, stored)):
            raise BadInput(
                f"The vocabulary grew from {stored} to {needed} in training, but the adapter "
                f"doesn't hold the new rows of {name}. Save it with save_embedding_layers=True, "
                "or train with the embedding and the head in modules_to_save."
            )
    return size


def _still_tied(embedding: Edit, head: Edit) -> bool:
    if len(embedding.rows) != len(head.rows) or len(embedding.loras) != len(head.loras):
        return False
    if embedding.whole and head.whole:
        same_start = embedding.whole.equals(head.whole)
    else:
        same_start = embedding.whole is head.whole
    return (
        same_start
        and all(
            ours[0] == theirs[0] and ours[1].equals(theirs[1])
            for ours, theirs in zip(embedding.rows, head.rows, strict=True)
        )
        and all(
            ours.scale == theirs.scale
            and not ours.magnitude
            and torch.equal(ours.a.load().T, theirs.b.load())
            and torch.equal(ours.b.load().T, theirs.a.load())
            for ours, theirs in zip(embedding.loras, head.loras, strict=True)
        )
    )


def _notes(inputs: MergeInputs, binding: Binding, edits: dict[str, Edit]) -> Iterator[Finding]:
    files = binding.adapter.files
    yield from notes_on(files)
    if binding.renaming != Renaming():
        yield rules.KEYS_RENAMED.found(f"Renamed {binding.renaming}.")
    named = files.base_name
    trained_on = PurePosixPath(named.replace("\\", "/")).name
    if QUANTIZED_NAME.search(named) or any(
        "quantization_config" in home.json("config.json") for home in files.homes
    ):
        yield rules.QLORA.found(f"{files.folder.name} was trained on a quantized {trained_on}.")
    plain, given = QUANTIZED_NAME.sub("", trained_on).lower(), inputs.base.name.lower()
    if inputs.base.commit and plain and plain != PurePosixPath(given).name:
        yield rules.OTHER_BASE.found(
            f"{files.folder.name} was trained on {trained_on}, and the base is {inputs.base.name}."
        )
    if files.weight != 1 and any(edit.whole or edit.rows for edit in edits.values()):
        yield rules.WHOLE_UNWEIGHTED.found(f"{files.folder.name} has weight {files.weight:g}.")


def plan_merge(inputs: MergeInputs, checkpoint: Checkpoint) -> MergePlan:
    adapters = [load_adapter(files) for files in inputs.adapters]
    base = Base(checkpoint, skeleton(checkpoint, inputs.trust_remote_code))
    bindings = [bind(base, adapter) for adapter in adapters]
    edits: dict[str, Edit] = {}
    findings: list[Finding] = []
    for binding in bindings:
        own = edits_of(base, binding)
        findings += [*_notes(inputs, binding, own), *completeness(base, binding)]
        for name, edit in own.items():
            _combine(name, edits.setdefault(name, Edit()), edit, binding)
    pair = (edits.get(name, Edit()) for name in (base.embedding, base.head))
    untie = base.tied and not _still_tied(*pair)
    if untie:
        findings.append(rules.UNTIED.found(f"Wrote {base.head} apart from {base.embedding}."))
    edits = {name: edit for name, edit in edits.items() if edit != Edit()}
    return MergePlan(base, bindings, edits, _vocabulary(base, edits), untie, findings)
