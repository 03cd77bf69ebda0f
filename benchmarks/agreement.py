"""Holds tuneship's load generator against `vllm bench serve`, in turns on one running server.

python -m benchmarks.agreement URL MODEL_FOLDER [--streams 64] [--input-tokens 1024]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from pipeline.bench.load import closed_loop
from pipeline.bench.measure import warm_up
from pipeline.bench.requests import build_requests, random_text
from pipeline.bench.stats import over_rounds, summarize
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engine.client import Endpoint
from pipeline.recipe import Slo, Workload
from pipeline.tune.single import UNKNOWN_CONTEXT

METRICS = ("output_throughput", "mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")


def theirs(given: argparse.Namespace, endpoint: Endpoint, seed: int) -> dict[str, float]:
    with tempfile.NamedTemporaryFile(suffix=".json") as result:
        options = {
            "base-url": endpoint.url,
            "model": given.model,
            "served-model-name": endpoint.model,
            "dataset-name": "random",
            "random-input-len": given.input_tokens,
            "random-output-len": given.output_tokens,
            "max-concurrency": given.streams,
            "num-prompts": given.streams * given.waves,
            "percentile-metrics": "ttft,tpot,e2el",
            "temperature": 0,
            "seed": seed,
            "result-filename": result.name,
        }
        command = [given.vllm, "bench", "serve", "--disable-tqdm", "--ignore-eos", "--save-result"]
        command += [f"--{name}={value}" for name, value in options.items()]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path(result.name).read_text())


def compare(given: argparse.Namespace) -> None:
    served = json.loads(Endpoint(given.url, "").request("/v1/models"))["data"][0]["id"]
    endpoint = Endpoint(given.url, served)
    workload = Workload(input_tokens=given.input_tokens, output_tokens=given.output_tokens)
    text = random_text(Checkpoint(given.model).config.get("vocab_size"))
    requests, pairs = build_requests(workload, text, UNKNOWN_CONTEXT), []
    warm_up(endpoint, requests, given.streams)
    for seed in range(given.rounds):
        other = theirs(given, endpoint, seed)
        # A probe ends with the wave that its time runs out in, so both send as many requests.
        seconds = other["duration"] * (1 - 0.5 / given.waves)
        own = summarize([closed_loop(endpoint, requests, given.streams, seconds)], Slo())
        latencies = [one.mean for one in (own.ttft, own.tpot, own.end_to_end) if one]
        pairs.append(([own.tokens_per_s.value, *latencies], [other[key] for key in METRICS]))
        print(f"{own.requests} requests against {other['completed']}", flush=True)
    for at, metric in enumerate(METRICS):
        ours, reference = (statistics.fmean(pair[side][at] for pair in pairs) for side in (0, 1))
        gap = over_rounds([mine[at] / other[at] - 1 for mine, other in pairs])
        interval = f" ({gap.low:+.1%} to {gap.high:+.1%})" if len(pairs) > 1 else ""
        print(f"{metric}: {ours:.4g} against {reference:.4g}, {gap.value:+.1%}{interval}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model", type=Path)
    parser.add_argument("--vllm", default="vllm", help="the command")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--input-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--waves", type=int, default=8, help="requests a stream, in each round")
    parser.add_argument("--rounds", type=int, default=6)
    compare(parser.parse_args())
