"""The demo's recipe, and a question for the model that it publishes."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from pipeline.demo.data import BASE, write_data
from pipeline.manifest import open_release
from pipeline.manifest.serve import serve
from pipeline.runtime.files import write_text
from pipeline.runtime.hardware import this_machine

QUESTION = "Can I take my bicycle to Fogholm on Sunday? I leave from Dunmere."
ANSWER_TOKENS = 80
GENERAL_TEXT = Path(__file__).with_name("general.txt")


def write_demo(out: Path) -> Path:
    """Write the data and the recipe, and return the recipe's path."""
    candidates = ["bf16", "fp8", "gptq"]
    if not this_machine().device.is_cpu:  # AWQ takes a quarter of an hour on two cores
        candidates.append("awq")
    recipe: dict[str, Any] = {
        "name": "harbour-desk",
        "base": BASE,
        "adapters": [str(Path(__file__).with_name("adapter"))],
        "data": "harbour-desk.jsonl",
        "candidates": candidates,
        # Sampling general text from the base model is slow on a CPU, so the demo brings its own.
        "calibration": {"samples": 8, "length": 256, "general_data": GENERAL_TEXT.name},
        # A model this small drifts far more than a 7B, so the limits are looser than the defaults.
        "quality": {
            "max_kl": 0.75,
            "min_top1": 0.7,
            "repair": False,
            "samples": 8,
            "length": 128,
            "generations": 2,
            "generation_tokens": 48,
        },
        "evaluation": {"samples": 8, "sampling": {"max_tokens": 48}},
        "speculation": "off",
        "workload": {"objective": "throughput", "output_tokens": 8},
        # The shortest race there is. It shows the steps, and can prove only a large gain.
        "tuning": {"flags": False, "starts": 1, "rounds": 2, "probe_s": 1},
    }
    (folder := out / "demo").mkdir(parents=True, exist_ok=True)
    write_data(folder / recipe["data"])
    shutil.copyfile(GENERAL_TEXT, folder / GENERAL_TEXT.name)
    write_text(folder / "recipe.yaml", yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))
    return folder / "recipe.yaml"


def ask(manifest: str, log: Path) -> str:
    """Serve the published release, and return its answer to QUESTION."""
    with serve(open_release(manifest), log, port=0) as server:
        return server.endpoint.chat(QUESTION, ANSWER_TOKENS)
