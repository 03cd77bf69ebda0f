"""The artifacts that benchmarks.recovery starts from. Some need options that tuneship lacks."""

import shutil
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from filelock import FileLock

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.layout import SCHEMES, Layout
from pipeline.data.corpus import Tokens
from pipeline.quantize import Artifact, Job, quantize_into

STARTS = {
    "awq": Job(scheme="awq"),
    "gptq": Job(scheme="gptq"),
    "awq-g64": Job(scheme="awq", group_size=64),
    "awq-g32": Job(scheme="awq", group_size=32),
    "gptq-asymmetric": Job(scheme="gptq"),
    "awq-mse": Job(scheme="awq"),  # the clipping range is searched
    "gptq-mse": Job(scheme="gptq"),
    "gptq-asymmetric-mse": Job(scheme="gptq"),
    "awq-hessian": Job(scheme="awq"),  # AWQ's smoothing, and then GPTQ's rounding
    "awq-hessian-mse": Job(scheme="awq"),
    "awq-down16": Job(scheme="awq"),  # down_proj keeps 16 bits, the most that 8 could gain
    "autoround": Job(scheme="autoround"),
    "autoround-g64": Job(scheme="autoround", group_size=64),
    "gptq-g64": Job(scheme="gptq", group_size=64),
    "nvfp4": Job(scheme="nvfp4"),
    "stock-awq": Job(scheme="awq", fast=False),
    "stock-gptq": Job(scheme="gptq", fast=False),
}


def _changes(name: str) -> list[Any]:
    from pipeline.quantize import compress, modifiers

    plain_group, plain_modifiers = modifiers._group, modifiers.modifiers

    def searched_group(layout: Layout) -> dict[str, Any]:
        group = plain_group(layout)
        return group | {"weights": group["weights"] | {"observer": "memoryless_mse"}}

    def without_down(model: Any, wiring: Any, *rest: Any, **options: Any) -> list[Any]:
        pairs = [pair for pair in wiring.pairs if "down_proj" not in pair.readers[0]]
        wiring = replace(wiring, pairs=pairs, unreached=[*wiring.unreached, "re:.*down_proj$"])
        return plain_modifiers(model, wiring, *rest, **options)

    def smoothed_gptq(model: Any, wiring: Any, job: Job, *rest: Any, **options: Any) -> list[Any]:
        smoothing, _ = plain_modifiers(model, wiring, job, *rest, **options)
        with patch.dict(SCHEMES, gptq=job.layout):
            return [smoothing, *plain_modifiers(model, wiring, STARTS["gptq"], *rest, **options)]

    changes = {
        "asymmetric": [patch.dict(SCHEMES, gptq=replace(SCHEMES["gptq"], symmetric=False))],
        "mse": [patch.object(modifiers, "_group", searched_group)],
        "down16": [patch.object(compress, "modifiers", without_down)],
        "hessian": [
            patch.object(compress, "modifiers", smoothed_gptq),
            patch.object(Job, "uses_gptq", True),
            patch("pipeline.quantize.job.AWQ_WINDOWS", 192),  # GPTQ needs more text than AWQ
        ],
    }
    return [change for word in name.split("-") for change in changes.get(word, ())]


def make_start(name: str, model: Path, windows: list[Tokens], work: Path) -> Artifact:
    """The artifact in `work`, which is made unless it is there. Its `seconds` leave out imports."""
    out = work / name
    record = out / "artifact.json"
    with FileLock(f"{out}.lock"), ExitStack() as stack:
        if not record.exists():
            stack.enter_context(redirect_stdout(sys.stderr))  # llm-compressor logs to stdout
            shutil.rmtree(out, ignore_errors=True)
            for change in _changes(name):
                stack.enter_context(change)
            artifact = quantize_into(model, STARTS[name], windows, out, Compute())
            record.write_text(artifact.model_dump_json(), encoding="utf-8")
    return Artifact.model_validate_json(record.read_bytes())
