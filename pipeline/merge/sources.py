"""Finding an adapter's files, and the base that it names."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.source import HUB_ID, Origin, Source, fetch, fetch_model
from pipeline.errors import BadInput
from pipeline.merge.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MLX_WEIGHTS,
    TRAINED_WHOLE,
    WeightFiles,
    weight_files,
)
from pipeline.recipe import Adapter
from pipeline.runtime.files import read_json

QUANTIZED_NAME = re.compile(r"((-unsloth)?-bnb|-mlx)?-[2-8]bit(-dwq|-mlx)?$", re.I)
HUB_CACHE_FOLDER = re.compile(
    r"(?:^|[/\\])models--(?P<repo>[\w.-]+)[/\\]snapshots[/\\](?P<commit>\w+)[/\\]?$"
)
MAX_NAME_LENGTH = 255


class AdapterOrigin(Origin):
    weight: float = 1.0


@dataclass(frozen=True)
class AdapterFiles:
    source: Source
    folder: Path  # the source's own folder, or a checkpoint inside it
    weight: float

    @property
    def settings(self) -> dict[str, Any]:
        return read_json(self.folder / ADAPTER_CONFIG)

    @property
    def weights_file(self) -> Path:
        for name in ADAPTER_WEIGHTS:
            if (self.folder / name).is_file():
                return self.folder / name
        raise BadInput(f"{self.folder} has no {' or '.join(ADAPTER_WEIGHTS)}.")

    @property
    def is_mlx(self) -> bool:
        return self.weights_file.name == MLX_WEIGHTS

    @property
    def recorded_base(self) -> str:
        """The model that it was trained on, as peft or mlx-lm recorded it."""
        return str(self.settings.get("base_model_name_or_path") or self.settings.get("model") or "")

    @property
    def base_name(self) -> str:
        """The recorded base, or its hub id if that is a folder in the hub's cache."""
        cached = HUB_CACHE_FOLDER.search(self.recorded_base)
        return cached["repo"].replace("--", "/") if cached else self.recorded_base

    @property
    def other_weights(self) -> WeightFiles:
        is_checkpoint = _step_of(self.folder) is not None
        return weight_files(self.folder, self.folder.parent if is_checkpoint else None)

    @property
    def homes(self) -> list[Checkpoint]:
        """Where training may have left a tokenizer. Trainers keep it above the checkpoints."""
        above = [self.folder.parent] if _step_of(self.folder) is not None else []
        return [Checkpoint(folder) for folder in (self.folder, *above)]

    def origin(self) -> AdapterOrigin:
        sides = [path for home in self.homes for path in home.side_files]
        others = [*self.other_weights.trained_whole, *self.other_weights.unknown]
        files = [self.folder / ADAPTER_CONFIG, self.weights_file, *others, *sides]
        return AdapterOrigin(**dict(self.source.origin(files)), weight=self.weight)


def _step_of(folder: Path) -> int | None:
    numbered = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(numbered[1]) if numbered else None


def _adapter_folder(folder: Path) -> Path:
    if (folder / ADAPTER_CONFIG).is_file():
        return folder
    inside = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}"))
    steps = {step: path for path in inside if (step := _step_of(path)) is not None}
    if len(inside) == 1:
        return inside[0]
    if inside and len(steps) == len(inside):
        latest = steps[max(steps)]
        best = Checkpoint(latest).json("trainer_state.json").get("best_model_checkpoint")
        return steps.get(_step_of(Path(str(best).replace("\\", "/"))) or -1, latest)
    if inside:
        names = ", ".join(path.name for path in inside)
        raise BadInput(f"{folder} holds several adapters ({names}). Name the one to merge.")
    whole = Checkpoint(folder).has("config.json")
    hint = " It holds a whole model: give it as the base, with no adapter." if whole else ""
    raise BadInput(f"{folder} has no {ADAPTER_CONFIG}.{hint}")


def fetch_adapter(adapter: Adapter) -> AdapterFiles:
    source = fetch(adapter.path, *([name] for name in ADAPTER_WEIGHTS))
    if source.commit:
        fetch(f"{source.name}@{source.commit}", TRAINED_WHOLE)
    return AdapterFiles(source, _adapter_folder(source.folder), adapter.weight)


def own_base(adapter: AdapterFiles) -> str:
    name = adapter.base_name
    if QUANTIZED_NAME.search(name):
        raise BadInput(
            f"{adapter.folder} was trained on {name}, and a sum can't be stored in its quantized "
            f"weights. Name the 16-bit model as the base, probably {QUANTIZED_NAME.sub('', name)}."
        )
    recorded = adapter.recorded_base
    if os.path.isdir(recorded):  # noqa: PTH112  Path.is_dir raises on a very long name
        return recorded
    if len(name) > MAX_NAME_LENGTH or not HUB_ID.fullmatch(name):
        raise BadInput(
            f"{adapter.folder / ADAPTER_CONFIG} names the base {name!r:.200}, which is not on this "
            "machine. Name the base yourself."
        )
    cached = HUB_CACHE_FOLDER.search(recorded)
    revision = cached["commit"] if cached else adapter.settings.get("revision")
    return f"{name}@{revision}" if revision else name


@dataclass(frozen=True)
class MergeInputs:
    base: Source
    adapters: tuple[AdapterFiles, ...]
    trust_remote_code: bool = False

    def base_origin(self) -> Origin:
        return self.base.origin(Checkpoint(self.base.folder).files)


def fetch_inputs(base: str | Path | None, adapters: Sequence[Adapter], trust: bool) -> MergeInputs:
    found = tuple(map(fetch_adapter, adapters))
    if base is None and not found:
        raise BadInput("Name a base or an adapter.")
    return MergeInputs(fetch_model(base or own_base(found[0])), found, trust)
