"""Counts the measuring gate's verdicts on a model against itself, and against a slower one.

    python -m benchmarks.gate_verdicts MODEL [FLAG=VALUE]... [--added-layers 4]

Only MODEL's config and tokenizer are read: vLLM makes up the weights. The slower model has more
layers. Two starts of one model differ a little, so several copies run, and the next pair of them
stands for each fresh start. The slower model starts only once, so its own luck never averages out.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import cycle, permutations
from pathlib import Path

from benchmarks.servers import started
from pipeline.bench.measure import Measurement
from pipeline.bench.requests import build_requests, random_text
from pipeline.bench.throttle import Throttle
from pipeline.checkpoint.folder import CONFIG, Checkpoint, copy_into
from pipeline.engines.server import Server
from pipeline.gate.judge import OBJECTIVES, Check, against_baseline
from pipeline.gate.remeasure import Comparison, until_decided
from pipeline.gate.step import PROBE_SECONDS, ROUNDS, TOLERANCE
from pipeline.recipe import Tuning, Workload
from pipeline.runtime.files import write_json
from pipeline.search.single_server import UNKNOWN_CONTEXT

SCHEDULE = ("itself", "slower", "itself") * 10


def deepened(model: Checkpoint, layers: int, folder: Path) -> Path:
    config = model.json(CONFIG)
    config["num_hidden_layers"] += layers
    config.pop("layer_types", None)
    copy_into(folder, model.side_files)
    write_json(folder / CONFIG, config)
    return folder


def judge(results: list[Measurement], _probes: object) -> list[Check]:
    new, old = results
    return [against_baseline(OBJECTIVES[new.objective], new, old, TOLERANCE, paired=True)]


def count(given: argparse.Namespace, scratch: Path) -> None:
    model, tuning = Checkpoint(given.model), Tuning(rounds=given.rounds, probe_s=given.probe_s)
    workload = Workload(
        objective="latency", input_tokens=given.input_tokens, output_tokens=given.output_tokens
    )
    text = random_text(model.config.get("vocab_size"))
    requests = build_requests(workload, text, UNKNOWN_CONTEXT)
    folders = [deepened(model, given.added_layers, scratch), *[given.model] * given.copies]
    setups = [(folder, ["load-format=dummy", *given.flags]) for folder in folders]
    verdicts: dict[str, list[tuple[str, float]]] = {name: [] for name in SCHEDULE}

    def compare(name: str, pairs: Iterator[tuple[Server, ...]]) -> None:
        comparison = Comparison(requests, workload, tuning, 1, throttle=Throttle())
        (check,), (new, old) = until_decided(lambda: nullcontext(next(pairs)), comparison, judge)
        print(f"{name}: {check.outcome}, {check.detail}, {len(new.starts)} starts", flush=True)
        verdicts[name].append((check.outcome, old.merit / new.merit - 1))

    with started(setups, workload, requests) as (slower, *copies):
        pairs = {
            "itself": cycle(permutations(copies, 2)),
            "slower": cycle((slower, copy) for copy in copies),
        }
        for name in SCHEDULE:
            compare(name, pairs[name])
        for name, results in verdicts.items():
            outcomes, slowdowns = zip(*results, strict=True)
            print(f"All of {name}: {dict(Counter(outcomes))}, {statistics.fmean(slowdowns):+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", metavar="FLAG=VALUE")
    parser.add_argument("--added-layers", type=int, default=4)
    parser.add_argument("--copies", type=int, default=3)
    parser.add_argument("--input-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--probe-s", type=float, default=PROBE_SECONDS)
    with tempfile.TemporaryDirectory() as name:
        count(parser.parse_intermixed_args(), Path(name))
