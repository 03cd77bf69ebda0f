"""One adapter's settings and tensors, refused if they are damaged or can't be merged."""

import dataclasses
import pickle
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
from pipeline.merge import rules
from pipeline.merge.keys import Key, parse_key
from pipeline.merge.settings import is_set, lora_settings
from pipeline.merge.sources import ADAPTER_CONFIG, AdapterFiles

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
    if unknown := sorted(k for k, value in files.settings.items() if value and k not in known):
        yield rules.UNKNOWN_SETTING.found(f"{ADAPTER_CONFIG} sets {some(unknown)}.", keys=unknown)


def read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise BadInput(
            f"{path} is damaged, or holds more than tensors. Pickled code is never run; "
            "save it again as safetensors."
        )
    return tensors


def _read_parts(path: Path) -> list[Part]:
    if path.suffix == ".bin":
        return [Part(parse_key(k), tuple(t.shape), t.detach) for k, t in read_pickle(path).items()]
    slots = read_header(path)
    return [Part(parse_key(k), slot.shape, partial(values.read, slot)) for k, slot in slots.items()]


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
    adapter = LoadedAdapter(files, read_config(files), _read_parts(files.weights_file))
    _refuse_damage(adapter)
    return adapter
