"""Shows what limits throughput under each set of flags: the GPU, the engine or the API server.

    python -m benchmarks.bottlenecks MODEL "MODEL stream-interval=4 kv-cache-dtype=fp8" ...

The servers start together on one GPU, and take turns under load.
"""

import argparse
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.servers import started
from pipeline.bench.load import closed_loop
from pipeline.bench.measure import warm_up
from pipeline.bench.requests import Request, build_requests, random_text
from pipeline.bench.stats import summarize
from pipeline.engines.metrics import read_metrics
from pipeline.engines.server import Server
from pipeline.recipe import Slo, Workload
from pipeline.runtime.hardware import gpu_busy_share
from pipeline.runtime.polling import polling
from pipeline.search.single_server import UNKNOWN_CONTEXT

STREAMS = 64
WORKLOAD = Workload(concurrency=STREAMS, input_tokens=1024, output_tokens=128)
REQUESTS = build_requests(WORKLOAD, random_text(32_000), UNKNOWN_CONTEXT)


def _cpu_seconds(server: Server) -> tuple[float, float]:
    """The API server's, and those of the processes that it started."""
    front, *engine = psutil.Process(server.process.guard.pid).children(recursive=True)
    return sum(front.cpu_times()[:2]), sum(sum(one.cpu_times()[:2]) for one in engine)


def probe(server: Server, requests: Sequence[Request], seconds: float) -> str:
    before, counters, busy = _cpu_seconds(server), read_metrics(server.endpoint), list[float]()
    with polling(gpu_busy_share, busy, 0.2):
        result = closed_loop(server.endpoint, requests, STREAMS, seconds)
    name = "vllm:iteration_tokens_total_count"
    front, engine = (
        (b - a) / result.seconds for a, b in zip(before, _cpu_seconds(server), strict=True)
    )
    steps = read_metrics(server.endpoint).get(name, 0) - counters.get(name, 0)
    figures = summarize([result], Slo())
    assert figures.itl and figures.ttft and figures.tpot, figures.first_failure
    chunks = sum(len(sample.chunks) for sample in result.samples)
    return (
        f"{figures.tokens_per_s.value:,.0f} tokens/s, TTFT {figures.ttft.p50.value:.0f} ms, "
        f"TPOT {figures.tpot.p50.value:.2f} ms, {steps * STREAMS / figures.requests:.0f} steps a "
        f"wave, {sum(sample.tokens for sample in result.samples) / chunks:.2f} tokens a chunk "
        f"every {figures.itl.p50.value:.2f} ms. Busy: GPU {statistics.fmean(busy or [0]):.0%}, "
        f"engine {engine:.0%}, API server {front:.0%}, client {result.client_load:.0%}"
    )


def compare(servers: dict[str, Server], rounds: int, seconds: float) -> None:
    for server in servers.values():
        warm_up(server.endpoint, REQUESTS, STREAMS)
    for _ in range(rounds):
        for setup, server in servers.items():
            print(f"{setup}\n    {probe(server, REQUESTS, seconds)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="+")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--probe-s", type=float, default=3)
    given = parser.parse_args()
    setups = [(Path(folder), settings) for folder, *settings in map(shlex.split, given.setups)]
    with started(setups, WORKLOAD, REQUESTS) as running:
        compare(dict(zip(given.setups, running, strict=True)), given.rounds, given.probe_s)
