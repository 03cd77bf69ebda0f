"""Runs the 7B's benchmarks one after another, and prints their figures.

    python -m benchmarks.suite FOLDER ROWS TEXT --out results [PART]... [--set key=value]...

FOLDER comes from benchmarks.shape. The flows share a store and a compile cache in `--out`, so only
the first is cold. A part that fails doesn't stop the rest, and one that has finished is not run
again: delete its `.txt` for that. `agreement` serves what `throughput` published.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pipeline.errors import TuneshipError
from pipeline.manifest.serve import serve
from pipeline.registry import release_of
from pipeline.report import RunReport
from pipeline.report.page import reasons
from pipeline.report.table import legend, result_table
from pipeline.runtime.hardware import GIB, free_bytes, this_machine
from pipeline.runtime.polling import polling

RECIPE = Path(__file__).with_name("seven-b.yaml")
FLOWS = {
    "throughput": [],
    "latency": ["workload.objective=latency", "workload.concurrency=1"],
    "goodput": ["workload.objective=goodput", "workload.slo={ttft_ms: 500, tpot_ms: 30}"],
    "small-card": ["target.max_memory_gib=22"],
}

Part = Callable[[argparse.Namespace], Iterator[str]]


def printed(given: argparse.Namespace, *words: object, check: bool = True) -> Iterator[str]:
    """A module's output, as it comes. Its progress goes to progress.log."""
    command = [sys.executable, "-u", "-m", *map(str, words)]
    with (
        (given.out / "progress.log").open("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        assert process.stdout
        yield from (line.rstrip("\n") for line in process.stdout)
    if check and process.returncode:
        raise TuneshipError(f"{words[0]} ended with status {process.returncode}.")


def run_recipe(recipe: Path, settings: Sequence[str], given: argparse.Namespace) -> Iterator[str]:
    """A whole run, with its results and the time of each step."""
    words = ["pipeline", "run", recipe, "--json", "--out", given.out / "artifacts"]
    words += [f"--set={one}" for one in settings]
    device = this_machine().device
    with polling(partial(free_bytes, device), free := [free_bytes(device)], 1):
        document = "\n".join(printed(given, *words, check=False))
    yield f"Peak on the {device.name}: {(free[0] - min(free)) / GIB:.1f} GiB"
    if error := json.loads(document or '{"error": "See progress.log."}').get("error"):
        raise TuneshipError(error)
    report = RunReport.model_validate_json(document)
    yield from (" | ".join(row.values()) for row in result_table(report))
    yield from legend(report)
    for step in (one for one in report.steps if not one.cached):
        yield f"{step.name}: {step.seconds:.0f} s, from {step.start_s:.0f}"
    yield f"The whole run: {report.seconds:.0f} s"
    yield from (f"{found.rule}: {found.message}" for found in report.findings)
    if report.exit_code or not report.race or not report.race.winner:
        raise TuneshipError(report.why)
    yield from reasons(report)
    won, plain = report.race.winner.measured, report.race.baseline
    if won and plain and won.figures.tpot and plain.figures.tpot:
        decode = plain.figures.tpot.p50.value / won.figures.tpot.p50.value
        yield f"Decoding against bf16: {decode:.2f}"


def flow(name: str, given: argparse.Namespace) -> Iterator[str]:
    inputs = [
        f"base={given.folder}/base",
        f"adapters=[{given.folder}/adapter]",
        f"data={given.rows}",
    ]
    return run_recipe(RECIPE, [f"name={name}", *inputs, *FLOWS[name], *given.set], given)


def published(name: str, given: argparse.Namespace) -> str:
    return str(given.out / "artifacts" / "registry" / name)


def merge(given: argparse.Namespace) -> Iterator[str]:
    return printed(given, "benchmarks.merge", given.folder, "tuneship", "no-digests")


def gptq(given: argparse.Namespace) -> Iterator[str]:
    return printed(given, "benchmarks.quantize", given.folder / "base", given.text, "gptq")


def agreement(given: argparse.Namespace) -> Iterator[str]:
    release = release_of(published("throughput", given))
    lengths = release.manifest.profiles[0].lengths
    with serve(release, given.out / "agreement-vllm.log", port=0) as server:
        yield from printed(
            given,
            *("benchmarks.load_generator", server.endpoint.url, given.folder / "base", "--waves=5"),
            f"--input-tokens={lengths.input_tokens}",
            f"--output-tokens={lengths.output_tokens}",
        )


def gate(given: argparse.Namespace) -> Iterator[str]:
    """Prefill takes longer with each layer on any host. Decoding hides behind a slow CPU."""
    load = ("--input-tokens=8000", "--output-tokens=2", "--probe-s=0.1")
    return printed(given, "benchmarks.gate_verdicts", given.folder / "base", *load)


PARTS: dict[str, Part] = {name: partial(flow, name) for name in FLOWS} | {
    part.__name__: part for part in (merge, gptq, gate, agreement)
}


def run_part(name: str, given: argparse.Namespace) -> bool:
    result, started = given.out / f"{name}.txt", time.monotonic()
    print(f"\n== {name}", flush=True)
    if result.exists():
        print(result.read_text(), end="", flush=True)
        return True
    with (draft := result.with_suffix(".unfinished")).open("w", buffering=1) as kept:

        def say(line: str) -> None:
            for to in (kept, sys.stdout):
                print(line, file=to, flush=True)

        try:
            for line in PARTS[name](given):
                say(line)
        except TuneshipError as error:
            say(f"Failed: {error}")
            return False
        say(f"All: {time.monotonic() - started:.0f} s")
    draft.rename(result)
    return True


def absolute(path: str) -> Path:
    return Path(path).absolute()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "rows", "text"):
        parser.add_argument(name, type=absolute)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=absolute, required=True)
    parser.add_argument("--set", action="append", default=[], help="for each flow's recipe")
    given = parser.parse_intermixed_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"No part is named {min(unknown)}. Choose from {', '.join(PARTS)}.")
    given.out.mkdir(parents=True, exist_ok=True)
    os.environ["VLLM_CACHE_ROOT"] = str(given.out / "vllm")
    finished = [run_part(name, given) for name in given.parts or PARTS]
    sys.exit(not all(finished))
