"""Holds tuneship's load generator against `vllm bench serve`, in turns on one server.

python -m benchmarks.agreement RELEASE [--streams 64] [--input-tokens 1024] [--output-tokens 128]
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
from pipeline.bench.stats import summarize
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engine.client import Endpoint
from pipeline.engine.find import Engine, find_engine
from pipeline.hardware import this_machine
from pipeline.manifest.serve import serve
from pipeline.recipe import Slo, Workload
from pipeline.registry import release_of
from pipeline.tune.single import UNKNOWN_CONTEXT, server_log

METRICS = ("output_throughput", "mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")


def theirs(
    given: argparse.Namespace, engine: Engine, endpoint: Endpoint, model: Path, seed: int
) -> dict[str, float]:
    with tempfile.NamedTemporaryFile(suffix=".json") as result:
        options = {
            "base-url": endpoint.url,
            "model": model,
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
        command = [*engine.argv(model), "bench", "serve", "--disable-tqdm"]
        command += ["--ignore-eos", "--save-result", *(f"--{k}={v}" for k, v in options.items())]
        subprocess.run(command, env=engine.environment(), stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path(result.name).read_text())


def compare(given: argparse.Namespace) -> None:
    release, engine = release_of(given.release), find_engine(None, this_machine())
    model = release.folder / release.manifest.profile(None, this_machine().device.name).weights
    workload = Workload(input_tokens=given.input_tokens, output_tokens=given.output_tokens)
    text = random_text(Checkpoint(model).config.get("vocab_size"))
    requests, pairs = build_requests(workload, text, UNKNOWN_CONTEXT), []
    with serve(release, server_log("agreement"), port=0) as server:
        warm_up(server.endpoint, requests, given.streams)
        for seed in range(given.rounds):
            other = theirs(given, engine, server.endpoint, model, seed)
            # Streams stop sending half a wave early, so that both send as many requests.
            seconds = other["duration"] * (1 - 0.5 / given.waves)
            own = summarize([closed_loop(server.endpoint, requests, given.streams, seconds)], Slo())
            latencies = [one.mean for one in (own.ttft, own.tpot, own.end_to_end) if one]
            pairs.append(([own.tokens_per_s.value, *latencies], [other[key] for key in METRICS]))
    for at, metric in enumerate(METRICS):
        ours, reference = (statistics.fmean(pair[side][at] for pair in pairs) for side in (0, 1))
        print(f"{metric}: {ours:.4g} against {reference:.4g}, {ours / reference - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--input-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--waves", type=int, default=8, help="requests a stream, in each round")
    parser.add_argument("--rounds", type=int, default=2)
    compare(parser.parse_args())
