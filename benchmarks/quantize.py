"""Times quantizing on 128 windows of 2048 tokens.

python -m benchmarks.quantize MODEL TEXT gptq awq fp8 [--defaults] [--together] [--drift]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from benchmarks.timing import measure
from pipeline.checkpoint.compute import Compute
from pipeline.runtime.subprocesses import TORCH_ENV

IMPORTS = ["pipeline.quantize.compress", "pipeline.quantize.export"]
HELD_OUT = 32


def quantize(given: argparse.Namespace, scheme: str, out: Path) -> dict[str, float]:
    import torch

    from pipeline.checkpoint.loading import load_model, place
    from pipeline.checkpoint.tokenizer import load_tokenizer
    from pipeline.evaluate.logits import compare
    from pipeline.quantize import Job, quantize_into

    tokens = load_tokenizer(given.model, False).encode(given.text.read_text(encoding="utf-8"))
    held, rest = tokens[: HELD_OUT * 512], cycle(tokens[HELD_OUT * 512 :])
    windows = [list(islice(rest, given.length)) for _ in range(given.samples)]
    compute = Compute(max_bytes=given.max_memory_gib and int(given.max_memory_gib * 2**30))
    job = Job(scheme=scheme, group_size=given.group_size, fast=not given.defaults)
    figures = {"seconds": quantize_into(given.model, job, windows, out, compute).seconds}
    if given.drift:
        pair = (place(load_model(folder, compute), compute, 0.5) for folder in (given.model, out))
        rows = [held[at : at + 512] for at in range(0, len(held), 512)]
        figures["kl"] = compare(*pair, rows, "drift").kl_mean
    if torch.cuda.is_available():
        figures["peak_gpu_gib"] = torch.cuda.max_memory_reserved() / 2**30
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("schemes", nargs="+")
    parser.add_argument("--defaults", action="store_true", help="llm-compressor's own settings")
    parser.add_argument("--together", action="store_true", help="side by side, as a run does")
    parser.add_argument("--drift", action="store_true", help="add the KL on held-out text")
    parser.add_argument("--max-memory-gib", type=float)
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    given, started = parser.parse_args(), time.monotonic()
    os.environ.update(TORCH_ENV)

    def one(scheme: str) -> None:
        with tempfile.TemporaryDirectory() as out:
            measure(
                scheme + " defaults" * given.defaults, IMPORTS, quantize, given, scheme, Path(out)
            )

    with ThreadPoolExecutor(len(given.schemes) if given.together else 1) as pool:
        list(pool.map(one, given.schemes))
    print(f"All: {time.monotonic() - started:.0f} s, imports included.")
