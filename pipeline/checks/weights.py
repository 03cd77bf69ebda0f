"""Are the weight files whole, and their values usable?"""

import math
from pathlib import Path

from pipeline.checkpoint.families import NEEDS_BFLOAT16
from pipeline.checkpoint.folder import INDEX, Checkpoint, matching, write_index
from pipeline.checks.check_context import CheckContext
from pipeline.checks.rule import Problem, Problems, configuring, rule
from pipeline.findings import some

FLOAT16_MAX = 65504
WEIGHT_LIKE = (
    "*.safetensors",
    "pytorch_model*.bin*",
    "consolidated*",
    "adapter_model.bin",
    "adapter_config.json",
    "params.json",
)


@rule(
    "weights-not-read",
    "info",
    "The rules on weights need safetensors files. Past 4 GiB they read evenly spaced parts of "
    "each tensor, so that a check takes seconds.",
    "Use --full to read every value. A run always does.",
)
def weights_not_read(model: CheckContext) -> Problems:
    if not model.has_weights:
        yield Problem(
            "There are no weights, so only the other files were checked.",
            fix="To check the weights too, name a folder that holds them.",
        )
    elif not model.files.shards and not model.files.gguf:
        yield Problem(
            "The weights are pickles, which are not opened.",
            fix="Save them as safetensors. `tuneship merge` converts them.",
        )
    elif model.scan.share < 1:
        yield Problem(f"Read {model.scan.share:.0%} of the values.", {"share": model.scan.share})


@rule(
    "shard-missing",
    "error",
    "The index lists a file that is not there.",
    "Copy or download the model again.",
)
def shard_missing(model: CheckContext) -> Problems:
    if not model.has_weights:
        return
    names = {shard.name for shard in model.files.shards}
    for name in list(names):
        head, numbered, total = name.removesuffix(".safetensors").rpartition("-of-")
        if numbered and total.isdigit() and not model.files.weight_map and int(total) < 10_000:
            stem = head.rstrip("0123456789")
            names |= {
                f"{stem}{at:0{len(head) - len(stem)}}-of-{total}.safetensors"
                for at in range(1, int(total) + 1)
            }
    if missing := sorted(name for name in names if not model.files.has(name)):
        yield Problem(f"{some(missing)} of {len(names)} shards is missing.", {"missing": missing})


@rule(
    "shard-damaged",
    "error",
    "An interrupted copy or a full disk leaves a shard shorter than its header says.",
    "Copy or download the file again.",
)
def shard_damaged(model: CheckContext) -> Problems:
    for message in model.damage:
        yield Problem(message)


def _reindex(folder: Path) -> None:
    tensors = Checkpoint(folder).tensors
    (folder / INDEX).unlink(missing_ok=True)
    write_index(folder, tensors)


@rule(
    "index-mismatch",
    "error",
    "transformers finds tensors by the index and vLLM by the shards, so the two must agree.",
    "Write the index again from the shards, or export again if tensors are gone.",
    fixable=True,
)
def index_mismatch(model: CheckContext) -> Problems:
    listed, stored = model.files.weight_map, model.tensors
    if not stored or (not listed and len(model.files.shards) == 1):
        return
    if gone := sorted(set(listed) - set(stored)):
        yield Problem(f"The index lists {some(gone)}, which no shard holds.", {"gone": gone[:50]})
    elif wrong := sorted(
        name for name, slot in stored.items() if listed.get(name) != slot.file.name
    ):
        message = (
            f"The index doesn't say where {some(wrong)} lies."
            if listed
            else "The shards have no index."
        )
        yield Problem(message, {"tensors": len(wrong)}, _reindex)


@rule(
    "stray-weights",
    "warning",
    "Files left beside the shards can change which weights get loaded: vLLM prefers Mistral's "
    "consolidated files, and transformers a lone model.safetensors or an adapter.",
    "Keep only the index's shards in the folder.",
    fixable=True,
)
def stray_weights(model: CheckContext) -> Problems:
    if not model.tensors:
        return
    stray = [
        p.name for p in matching(model.files.folder, WEIGHT_LIKE) if p not in model.files.shards
    ]

    def remove(folder: Path) -> None:
        for name in stray:
            (folder / name).unlink()

    if stray:
        yield Problem(
            f"{some(stray)} lies beside the model's own weights.", {"files": stray}, remove
        )


@rule(
    "weights-non-finite",
    "error",
    "One NaN or infinity spreads to every output.",
    "Take an earlier checkpoint, or export again in bfloat16.",
)
def weights_non_finite(model: CheckContext) -> Problems:
    if bad := sorted(name for name, peak in model.scan.peaks.items() if math.isinf(peak)):
        yield Problem(f"{some(bad)} holds NaN or infinity.", {"tensors": bad[:50]})


@rule(
    "fp16-overflow",
    "error",
    "float16 ends at 65504. Past it, in the weights or in the activations of Gemma 2, Gemma 3 and "
    "GLM-4, the model writes nothing or only exclamation marks. It is a warning for weights that "
    "would overflow only on a GPU without bfloat16.",
    "Set the config's dtype to bfloat16, and serve on a GPU that has it.",
    fixable=True,
)
def fp16_overflow(model: CheckContext) -> Problems:
    config, half = model.config, model.config.dtype == "float16"
    keys = [key for key in ("dtype", "torch_dtype") if key in config.raw or key in config.text]
    repair = configuring(dict.fromkeys(keys, "bfloat16")) if half else None
    large = {
        name: peak
        for name, peak in model.scan.peaks.items()
        if FLOAT16_MAX < peak < math.inf and not name.endswith("masked_bias")
    }
    if half and config.family in NEEDS_BFLOAT16:
        yield Problem(
            f"The dtype is float16, which {config.family} overflows.", {"dtype": "float16"}, repair
        )
    elif large:
        name = max(large, key=lambda name: large[name])
        message = f"{name} reaches {large[name]:.3g}, and the dtype is {config.dtype}."
        yield Problem(
            message, {"tensor": name, "peak": large[name]}, repair, None if half else "warning"
        )


CHECKS = [
    shard_missing,
    shard_damaged,
    index_mismatch,
    stray_weights,
    weights_non_finite,
    fp16_overflow,
    weights_not_read,
]
