"""The commented recipe that `tuneship init` writes."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.recipe.load import load_recipe

TEMPLATE = """\
# Run it with `tuneship run {file}`. Paths start from this file's folder.
# `tuneship schema recipe` describes every key.
version: 1
name: {name}
base: {base}  # a hub id or a folder
adapters: {adapters}  # none: ship the base as it is
data: {data}  # split: some rows calibrate, and the rest judge accuracy, drift and speed

# Accuracy on your task. Name rows that the model was not trained on, or the score is too high.
# evaluation: {{data: test.jsonl, scorer: auto, max_drop: 0.03}}

# Default: what the plan finds worth trying on the target.
# candidates: [bf16, fp8, int8, awq, gptq]

# Limits on drift from the merged model, on held-out data.
quality: {{max_kl: 0.10, min_top1: 0.88}}

# Train a draft model for speculative decoding: on, off, or auto for where it should pay.
# speculation: auto

# What "fastest" means. Default: throughput with the lengths in the data, at 64 streams on a GPU
# and 4 on a CPU.
# workload: {{objective: goodput, slo: {{ttft_ms: 500, tpot_ms: 30}}}}

# Default: this machine. For another card, a run prepares the artifacts and stops.
# target: {{gpu: A10, count: 1}}

# Default: the folder `registry` in --out.
# publish: [artifacts/registry, "hf://OWNER/MODEL", "mlflow://MODEL", "oci://HOST/REPOSITORY"]
"""


def write_recipe(
    path: Path, name: str, base: str, adapters: Sequence[str], data: str | None
) -> None:
    def from_recipe(source: str) -> str:
        given = Path(source)
        return (
            os.path.relpath(given, path.parent)
            if given.exists() and not given.is_absolute()
            else source
        )

    if path.exists():
        raise BadInput(f"{path} already exists. Name another file with --out.")
    values = {
        "name": name,
        "base": from_recipe(base),
        "adapters": [*map(from_recipe, adapters)],
        "data": data and from_recipe(data),
    }
    load_recipe(values)
    quoted = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(TEMPLATE.format(file=" ".join(path.name.split()), **quoted), encoding="utf-8")
