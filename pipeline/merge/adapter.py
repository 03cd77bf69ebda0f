"""One adapter's settings and tensors, refused if they are damaged or can't be merged."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor

from pipeline.checkpoint import values
from pipeline.checkpoint.tensors import Shape, read_header
from pipeline.errors import BadInput
from pipeline.findings import Finding, some
from pipeline.merge import mlx, rules
from pipeline.merge.keys import Key, parse_key
from pipeline.merge.settings import is_set, lora_settings
from pipeline.merge.sources import AdapterFiles
from pipeline.merge.weight_files import ADAPTER_CONFIG

RETIRED = {"merge_weights", "enable_lora", "unsloth_fixed", "use_moslora", "runtime_config"}
UNMERGEABLE = {
    "alora_invocation_tokens": "it acts only after its invocation tokens",
    "arrow_config": "it routes between adapters for each token",
    "layer_replication": "it adds layers to the model",
    "use_qalora": "it is tied to a GPTQ base's groups",
    "use_bdlora": "its block-diagonal factors are not supported",
    "kasa_config": "it rewrites the base's weights",
    "enable_lora": "its factors cover parts of a fused matrix, as only peft 0.2 reads them",
    "use_moslora": "its mixer matrices are not supported",
}
LEAVE_BASE_ALONE = {"true", "1", "0", "none", "gaussian", "eva", "orthogonal", "mica", "nora"}


@dataclass(frozen=True)
class Part:
    """One of the adapter's tensors, not yet read."""

    key: Key
    shape: Shape
    load: Callable[[], Tensor]

    def equals(self, other: "Part") -> bool:
        return self is other or (
            self.shape == other.shape and torch.equal(self.load().float(), other.load().float())
        )


@dataclass(frozen=True)
class LoadedAdapter:
    files: AdapterFiles
    config: Any  # peft.LoraConfig
    parts: list[Part]

    def refuse(self, problem: str) -> BadInput:
        return BadInput(f"{self.files.folder}: {problem}")


def read_config(files: AdapterFiles) -> Any:
    written, path = files.settings, files.folder / ADAPTER_CONFIG
    if files.is_mlx:
        written = mlx.peft_settings(written, path)
    settings = {name: value for name, value in written.items() if is_set(value)}
    if (kind := str(settings.get("peft_type", "LORA")).upper()) != "LORA":
        raise BadInput(
            f"{path}: peft_type is {kind}, and tuneship merges LORA. If peft can merge it, do so "
            "with merge_and_unload and give the result as the base."
        )
    if settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise BadInput(f"{path}: a {settings['task_type']} adapter doesn't generate text.")
    for name, why in UNMERGEABLE.items():
        if settings.get(name):
            raise BadInput(
                f"{path}: {name} is set, and {why}. Serve it with the tool that trained it, or "
                "export a whole model there and give that as the base."
            )
    if (init := str(settings.get("init_lora_weights")).lower()) not in LEAVE_BASE_ALONE:
        raise BadInput(
            f"{path}: init_lora_weights is {init}, which rewrites the base before training, so the "
            "update doesn't fit the original. Save it as plain LoRA with peft's "
            "path_initial_model_for_weight_conversion, or merge into the rewritten base after "
            "setting init_lora_weights to true."
        )
    try:
        return LoraConfig(**lora_settings(written, path))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path}: {error}") from None


def notes_on(files: AdapterFiles) -> Iterator[Finding]:
    if files.folder != files.source.folder:
        yield rules.CHECKPOINT_CHOSEN.found(f"Took {files.folder.name} from {files.source.name}.")
    known = {field.name for field in dataclasses.fields(LoraConfig)} | RETIRED
    settings = files.settings
    if files.is_mlx:  # the rest of its config is the training run's arguments
        settings, known = settings["lora_parameters"], {"rank", "scale", "dropout", "keys"}
    if unknown := sorted(k for k, value in settings.items() if value and k not in known):
        yield rules.UNKNOWN_SETTING.found(f"{ADAPTER_CONFIG} sets {some(unknown)}.", keys=unknown)
    others = files.other_weights
    for rule, verb, paths in (
        (rules.SIDE_WEIGHTS_MERGED, "Merged", others.trained_whole),
        (rules.WEIGHTS_LEFT_OUT, "Did not merge", [*others.left_out, *others.unknown]),
    ):
        if names := [os.path.relpath(path, files.folder) for path in paths]:
            yield rule.found(
                f"{verb} {some(names)}, beside {files.weights_file.name}.", files=names
            )


def read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # the unpickler raises almost anything on bytes that are no pickle
        tensors = None
    if not isinstance(tensors, dict) or not all(
        isinstance(k, str) and isinstance(t, Tensor) for k, t in tensors.items()
    ):
        raise BadInput(
            f"{path} is damaged, or holds more than tensors. Pickled code is never run; "
            "save it again as safetensors."
        )
    return tensors


def _read_parts(path: Path) -> list[Part]:
    if path.suffix.lower() != ".safetensors":
        return [Part(parse_key(k), tuple(t.shape), t.detach) for k, t in read_pickle(path).items()]
    slots = read_header(path)
    return [Part(parse_key(k), slot.shape, partial(values.read, slot)) for k, slot in slots.items()]


def _mlx_parts(path: Path) -> list[Part]:
    return [
        Part(dataclasses.replace(parse_key(renamed), text=name), shape, load)
        for name, renamed, shape, load in mlx.read_tensors(path)
    ]


def _parts_trained_whole(files: AdapterFiles) -> Iterator[Part]:
    for path in files.other_weights.trained_whole:
        for part in _read_parts(path):
            key = dataclasses.replace(part.key, text=f"{part.key.text} in {path.name}")
            yield dataclasses.replace(part, key=key)


def _refuse_unknown_weights(files: AdapterFiles) -> None:
    """Refuse a file of whole tensors under an unknown name: it may be part of the fine-tune."""
    for path in files.other_weights.unknown:
        try:
            keys = [part.key for part in _read_parts(path)]
        except BadInput:
            continue  # not a state dict; notes_on reports it
        if keys and not any("lora_" in key.text for key in keys):
            raise BadInput(
                f"{path} holds tensors that are not in {files.weights_file.name} "
                f"({some([key.text for key in keys])}). If they were trained with the adapter, "
                f"rename the file to non_lora_{path.name} to merge them. If not, move it out of "
                "the folder."
            )


def _refuse_damage(adapter: LoadedAdapter) -> None:
    gather = "Save it again with the shards gathered (ZeRO-3 or FSDP full state dict)."
    if not adapter.parts:
        raise adapter.refuse(f"{adapter.files.weights_file.name} holds no tensors. {gather}")
    zero_shares = []
    for part in adapter.parts:
        if 0 in part.shape or (part.key.role in ("A", "B") and len(part.shape) < 2):
            raise adapter.refuse(f"{part.key.text} has the shape {list(part.shape)}. {gather}")
        tensor = part.load()
        if not tensor.is_floating_point():
            raise adapter.refuse(f"{part.key.text} is {tensor.dtype}; expected floating point.")
        if not all(bound.isfinite() for bound in torch.aminmax(tensor)):
            raise adapter.refuse(
                f"{part.key.text} holds NaN or infinity: training diverged. "
                "Take an earlier checkpoint."
            )
        if part.key.role == "B":
            zero_shares.append(float((tensor.flatten(1) == 0).all(1).float().mean()))
    if zero_shares and min(zero_shares) == 1:
        raise adapter.refuse(
            "every lora_B is zero, so the adapter does nothing. It was saved before training, "
            "or its shards were not gathered."
        )
    if zero_shares and min(zero_shares) >= 0.49:
        raise adapter.refuse(
            f"{min(zero_shares):.0%} or more of the rows of every lora_B are exactly zero, as when "
            f"only one rank's slice is written. {gather}"
        )


def load_adapter(files: AdapterFiles) -> LoadedAdapter:
    config, read = read_config(files), _mlx_parts if files.is_mlx else _read_parts
    own = read(files.weights_file)
    adapter = LoadedAdapter(files, config, [*own, *_parts_trained_whole(files)] if own else [])
    _refuse_damage(adapter)
    _refuse_unknown_weights(files)
    return adapter
