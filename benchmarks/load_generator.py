"""Compares tuneship's load generator with `vllm bench serve`, in turns on one running server.

python -m benchmarks.load_generator URL MODEL_FOLDER [--streams 64] [--input-tokens 1024]
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pipeline.bench.load import closed_loop
from pipeline.bench.measure import warm_up
from pipeline.bench.requests import Request, build_requests, random_text
from pipeline.bench.stats import over_rounds, summarize
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.client import Endpoint
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.metrics import read_metrics
from pipeline.recipe import Slo, Workload
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import this_machine
from pipeline.search.single_server import UNKNOWN_CONTEXT

CLIENTS_OWN = ("output_throughput", "mean_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")
METRICS = (*CLIENTS_OWN, "server_ttft_ms", "server_prompt_tokens")

Turn = dict[str, float]


def prepared(
    given: argparse.Namespace, endpoint: Endpoint, stack: ExitStack, seed: int
) -> Callable[[], Turn]:
    """Their client, held still after its imports, so that the GPU doesn't cool before its turn."""
    result = Path(stack.enter_context(tempfile.TemporaryDirectory()), "result.json")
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
        "result-filename": result,
    }
    command = [given.vllm, "bench", "serve", "--disable-tqdm", "--ignore-eos", "--save-result"]
    command += [f"--{name}={value}" for name, value in options.items()]
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    if not any(line.startswith(b"Namespace(") for line in process.stdout or ()):
        raise SystemExit("`vllm bench serve` ended before it printed its arguments.")
    process.send_signal(signal.SIGSTOP)

    def finish() -> Turn:
        process.send_signal(signal.SIGCONT)
        process.communicate()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return dict(json.loads(result.read_text()))

    return finish


def ours(endpoint: Endpoint, requests: list[Request], streams: int, seconds: float) -> Turn:
    own = summarize([closed_loop(endpoint, requests, streams, seconds)], Slo())
    if own.failures:
        raise SystemExit(f"{own.failures} requests failed: {own.first_failure}")
    latencies = [one.mean for one in (own.ttft, own.tpot, own.end_to_end) if one]
    figures = zip(CLIENTS_OWN, [own.tokens_per_s.value, *latencies], strict=True)
    return dict(figures) | {"completed": own.requests}


def watched(endpoint: Endpoint, client: Callable[[], Turn]) -> Turn:
    """With the server's own view, which tells a difference of clocks from one of load."""
    before, figures, after = read_metrics(endpoint), client(), read_metrics(endpoint)

    def grew(name: str) -> float:
        return after[f"vllm:{name}"] - before[f"vllm:{name}"]

    requests = grew("time_to_first_token_seconds_count")
    return figures | {
        "server_ttft_ms": 1000 * grew("time_to_first_token_seconds_sum") / requests,
        "server_prompt_tokens": grew("prompt_tokens_total") / requests,
    }


def rounds(given: argparse.Namespace, endpoint: Endpoint) -> Iterator[tuple[Turn, Turn]]:
    """Ours and theirs. The order reverses each round."""
    workload = Workload(input_tokens=given.input_tokens, output_tokens=given.output_tokens)
    text = random_text(Checkpoint(given.model).config.get("vocab_size"))
    requests, seconds = build_requests(workload, text, UNKNOWN_CONTEXT), 0.0
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        clients = list(pool.map(partial(prepared, given, endpoint, stack), range(given.rounds)))
        stack.enter_context(exclusive_use(this_machine().device))
        warm_up(endpoint, requests, given.streams)
        for at, theirs in enumerate(clients):
            if at % 2:
                own = watched(endpoint, partial(ours, endpoint, requests, given.streams, seconds))
            other = watched(endpoint, theirs)
            # A probe ends with the wave that its time runs out in, so both send as many requests.
            seconds = other["duration"] * (1 - 0.5 / given.waves)
            if not at % 2:
                own = watched(endpoint, partial(ours, endpoint, requests, given.streams, seconds))
            yield own, other


def compare(given: argparse.Namespace) -> None:
    served = json.loads(Endpoint(given.url, "").request("/v1/models"))["data"][0]["id"]
    pairs = []
    for own, other in rounds(given, Endpoint(given.url, served, dialect=DEFAULT_ENGINE.dialect)):
        pairs.append((own, other))
        both = (f"{name} {own[name]:.4g}/{other[name]:.4g}" for name in ("completed", *METRICS))
        print(f"Round {len(pairs)}:", ", ".join(both), flush=True)
    for metric in METRICS:
        mean, reference = (statistics.fmean(pair[at][metric] for pair in pairs) for at in (0, 1))
        gap = over_rounds([own[metric] / other[metric] - 1 for own, other in pairs])
        interval = f" ({gap.low:+.1%} to {gap.high:+.1%})" if len(pairs) > 1 else ""
        print(f"{metric}: {mean:.4g} against {reference:.4g}, {gap.value:+.1%}{interval}")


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
