"""Times tuneship's merge beside peft's and beside a plain copy.

python -m benchmarks.merge FOLDER [tuneship] [no-digests] [peft] [copy]

FOLDER comes from benchmarks.shape.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import measure

LIBRARIES = ["peft", "transformers.models.qwen2.modeling_qwen2"]


def with_tuneship(folder: Path, out: Path) -> None:
    from pipeline.merge import merge

    merge([folder / "adapter"], out, base=folder / "base")


def without_digests(folder: Path, out: Path) -> None:
    from pipeline.merge import merge_into
    from pipeline.merge.sources import fetch_inputs
    from pipeline.recipe import Adapter

    merge_into(fetch_inputs(folder / "base", [Adapter(path=str(folder / "adapter"))], False), out)


def with_peft(folder: Path, out: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype="auto")
    tuned = PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu")
    tuned.merge_and_unload().save_pretrained(out)


def copy(folder: Path, out: Path) -> None:
    shutil.copytree(folder / "base", out)


WAYS = {
    "tuneship": ([*LIBRARIES, "pipeline.merge.stream"], with_tuneship),
    "no-digests": ([*LIBRARIES, "pipeline.merge.stream"], without_digests),
    "peft": (LIBRARIES, with_peft),
    "copy": ([], copy),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or WAYS:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            measure(name, *WAYS[name], folder, Path(scratch, "out"))
