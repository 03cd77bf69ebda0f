"""A draft that already exists: what it is, and whether it suits a model."""

from pathlib import Path
from typing import Any

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import CONFIG, SINGLE, Checkpoint, copy_into
from pipeline.draft.results import METHOD
from pipeline.errors import BadInput
from pipeline.runtime.files import read_json, write_json


def draft_method(folder: Path, served: Config) -> str:
    """Its method of speculation. Raises BadInput if it can't draft for the `served` model."""
    config = read_json(folder / CONFIG)
    architecture = " ".join(map(str, config.get("architectures") or ())).lower()
    method = config.get("speculators_model_type") or (METHOD if METHOD in architecture else None)
    if not isinstance(method, str):
        raise BadInput(
            f"{folder / CONFIG} is not a draft model's. Expected the format of the speculators "
            "library, as `tuneship draft` writes it, or an EAGLE-3 architecture."
        )
    layer = config.get("transformer_layer_config") or config
    found = {
        "hidden_size": config.get("target_hidden_size") or layer.get("hidden_size"),
        "vocab_size": layer.get("vocab_size"),
    }
    for name, value in found.items():
        if value != served.get(name):
            raise BadInput(
                f"The draft in {folder} is for a model whose {name} is {value}, and this one's is "
                f"{served.get(name)}."
            )
    return method


def refuse_unfit_start(folder: Path, served: Config) -> None:
    """Training goes on only from a draft of the kind that it makes itself."""
    config = read_json(folder / CONFIG)
    draft_method(folder, served)
    layer = config.get("transformer_layer_config") or {}
    layers = config.get("eagle_aux_hidden_state_layer_ids") or [0, 0, 0]
    if (
        config.get("speculators_model_type") != METHOD
        or (layer.get("model_type"), layer.get("num_hidden_layers")) != ("llama", 1)
        or config.get("fc_norm")
        or len(layers) != 3
        or max(layers) >= served.get("num_hidden_layers")
        or not (folder / SINGLE).is_file()
    ):
        raise BadInput(
            f"Training can't start from {folder}. It takes a one-layer EAGLE-3 draft for a model "
            f"of this depth, in speculators' format, with its weights in {SINGLE}."
        )


def copy_draft(source: Path, target: Path) -> None:
    """Only its weights and its config."""
    if not (weights := Checkpoint(source).weight_files):
        raise BadInput(f"{source} holds no weights.")
    target.mkdir()
    copy_into(target, [*weights, *source.glob("*.index.json")])
    write_draft_config(read_json(source / CONFIG), target)


def write_draft_config(given: dict[str, Any], folder: Path) -> None:
    """Without a reference to code, or a path of the machine that trained it."""
    config = {key: one for key, one in given.items() if key not in ("auto_map", "_name_or_path")}
    config.get("transformer_layer_config", {}).pop("_name_or_path", None)
    config.get("speculators_config", {}).get("verifier", {})["name_or_path"] = None
    write_json(folder / CONFIG, config)
