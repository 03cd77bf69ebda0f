"""The weight files beside an adapter, sorted by what a merge does with them.

Some trainers save the parts that they train whole, such as a vision projector, in a second file.
A merge that overlooks it gives a model that loads and is wrong.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
MLX_WEIGHTS = "adapters.safetensors"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", MLX_WEIGHTS)
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".gguf")
TRAINED_WHOLE = ("non_lora_*", "mm_projector.*", "trainable_params.*")
TRAINING_STATE = (
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*", "sampler*"),
    *("*_optim_states.*", "*_model_states.*", "pytorch_model_fsdp*", "global_step*"),
    *("checkpoint-*", "[0-9]*_adapters.safetensors", ".*"),
)
NOT_FOR_MERGING = (
    "model.*",
    "model-*",
    "pytorch_model*",
    "consolidated*",
    "value_head.*",
    "*.gguf",
)


@dataclass(frozen=True)
class WeightFiles:
    """Every weight file but the adapter's own and the trainer's state."""

    trained_whole: list[Path] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    unknown: list[Path] = field(default_factory=list)


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)


def _weights_in(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in found if path.is_file() and not _matches(path, TRAINING_STATE))


def weight_files(folder: Path, run_folder: Path | None) -> WeightFiles:
    """`run_folder` is the trainer's output folder, if `folder` is one of its checkpoints."""
    files = WeightFiles()
    for path in _weights_in(folder):
        if _matches(path, TRAINED_WHOLE):
            files.trained_whole.append(path)
        elif _matches(path, NOT_FOR_MERGING):
            files.left_out.append(path)
        elif path.name not in ADAPTER_WEIGHTS:
            files.unknown.append(path)
    for inner in sorted(folder.glob("*/")):
        if not _matches(inner, TRAINING_STATE) and not (inner / ADAPTER_CONFIG).is_file():
            files.left_out.extend(_weights_in(inner))
    if run_folder and not files.trained_whole:  # those above belong to the last step
        files.left_out.extend(p for p in _weights_in(run_folder) if _matches(p, TRAINED_WHOLE))
    return files
