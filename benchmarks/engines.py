"""Output tokens a second in vLLM, SGLang and llama.cpp, on the same requests.

    python -m benchmarks.engines MODEL ROWS [--fp8 DIR [--draft DIR]] [--gguf DIR ...]

vLLM and SGLang each serve MODEL, the FP8 artifact, and that artifact with the draft. llama.cpp
serves each GGUF folder. Every server has the flags that a race starts it with, before any tuning.
They start together, share the GPU and take turns, and one that fails is left out. Requests are the
rows' prompts, answered greedily to their natural end. Each server then gets the fairness checks.
"""

import argparse
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from pipeline.bench.measure import Benchmarker
from pipeline.bench.requests import Request, build_requests, lengths_of
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import finish
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.held_out import rows_of
from pipeline.engines.launch import DRAFT, MODEL, LaunchSpec
from pipeline.engines.lookup import engine_named
from pipeline.engines.protocol import Engine
from pipeline.engines.server import Server, server_log, start_servers
from pipeline.engines.speculation import Drafter
from pipeline.engines.tuning import Deployment
from pipeline.evaluate.fairness import FairnessEvaluator
from pipeline.recipe import Recipe, Tuning, Workload, load_recipe
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import GIB, Device, free_bytes, this_machine
from pipeline.search.sharing import ample_pool

# Greedy requests use no sampler, so SGLang needn't compile one as it starts.
FLAGS = ["sglang:sampling-backend=pytorch"]
CONTEXT = 2048


@dataclass(frozen=True)
class Setup:
    engine: str
    label: str
    folder: Path
    draft: Path | None = None

    @property
    def name(self) -> str:
        return f"{self.label}@{self.engine}"


def setups_of(given: argparse.Namespace) -> Iterator[Setup]:
    for engine in ("vllm", "sglang"):
        yield Setup(engine, "bf16", given.model)
        if given.fp8:
            yield Setup(engine, "fp8", given.fp8)
        if given.draft:
            yield Setup(engine, "fp8+draft", given.fp8, given.draft)
    for folder in given.gguf:
        yield Setup("llama.cpp", folder.name, folder)


def recipe_of(given: argparse.Namespace, engines: Sequence[str]) -> Recipe:
    entries = {name: {"name": name, "flags": {}} for name in engines}
    for name, command in (one.split("=", 1) for one in given.command):
        if name in entries:
            entries[name]["command"] = shlex.split(command)
    for name, setting in (one.split(":", 1) for one in [*FLAGS, *given.flag]):
        flag, value = setting.split("=", 1)
        if name in entries:
            entries[name]["flags"][flag] = yaml.safe_load(value)
    sampling = {"temperature": 0, "repetition_penalty": 1, "max_tokens": given.max_tokens}
    workload = {"objective": "throughput", "concurrency": max(given.streams), "sampling": sampling}
    context = min(CONTEXT, context_length(Checkpoint(given.model).config))
    return load_recipe(
        {
            "name": "benchmark",
            "base": str(given.model),
            "context_length": context,
            "workload": workload,
            "engines": list(entries.values()),
        }
    )


@contextmanager
def failing_alone(name: str, step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{name} FAILED at {step}: {type(error).__name__}: {error}", flush=True)


def find_engines(recipe: Recipe) -> dict[str, Engine]:
    machine, found = this_machine(), {}
    with ThreadPoolExecutor() as pool:
        finding = {
            one.name: pool.submit(engine_named(one.name).find, one.command, machine, {}, one.flags)
            for one in recipe.engines
        }
    for name, future in finding.items():
        with failing_alone(name, "find"):
            found[name] = future.result()
    return found


def launch_of(
    setup: Setup,
    engine: Engine,
    recipe: Recipe,
    device: Device,
    requests: Sequence[Request],
    drafted: int,
    scratch: Path,
) -> LaunchSpec:
    model, lengths = Checkpoint(setup.folder), lengths_of(requests)
    streams = recipe.workload.concurrency
    deployment = Deployment(
        recipe.on_engine(setup.engine),
        device,
        model.config,
        streams,
        lengths.input_tokens,
        lengths.output_tokens,
        lengths.longest,
        weights_bytes=model.weights_bytes,
        folder=setup.folder,
    )
    artifacts, tuned, weights = {MODEL: setup.folder}, [], model.weights_bytes
    if setup.draft:
        artifacts[DRAFT] = setup.draft
        tuned = [engine.speculation_flag(Drafter(), drafted)]
        tuned += engine.propose_with_speculation(deployment)
        weights += Checkpoint(setup.draft).weights_bytes
        if engine.converts_drafts:
            artifacts[DRAFT] = Path(tempfile.mkdtemp(dir=scratch))
            engine.convert_draft(setup.draft, setup.folder, artifacts[DRAFT])
    flags = {flag.name: flag.value for flag in engine.launch_flags(deployment, tuned)}
    pool = None
    if deployment.shape:
        shape = deployment.shape.with_draft_layers(1 if setup.draft else 0)
        sizes = (streams, requests, recipe.context_length)
        pool = ample_pool(shape, recipe.workload, *sizes, device, flags, engine.planner)
        total = weights + pool + (engine.overhead_bytes(shape, device, flags) or 0)
        print(f"{setup.name} is predicted to take {total / GIB:.1f} GiB.", flush=True)
        if not device.is_cpu:
            flags = engine.sharing_flags(weights, pool, device) | flags
    return LaunchSpec(engine.name, "model", artifacts, flags, engine.launch_env(device, {}, pool))


def compare(
    servers: dict[str, Server],
    requests: Sequence[Request],
    workload: Workload,
    streams: int,
    given: argparse.Namespace,
) -> None:
    """Each server's speed is also given as a multiple of the first one's."""
    tuning, results = Tuning(probe_s=given.probe_s), {}
    benchmarkers = {
        name: Benchmarker(server.endpoint, requests, workload, tuning, streams, throttle=Throttle())
        for name, server in servers.items()
    }
    for rounds in range(given.rounds + 1):
        for name in list(benchmarkers):
            benchmarker = benchmarkers.pop(name)
            results.pop(name, None)
            with failing_alone(name, f"{streams} streams (log: {servers[name].process.log})"):
                if rounds:
                    results[name] = finish(benchmarker.measure(rounds))
                else:
                    benchmarker.warm_up()
                benchmarkers[name] = benchmarker
            servers[name].wait_idle()
    for name, result in results.items():
        first, seen = next(iter(results)), result.figures
        accepted = seen.server and seen.server.acceptance_length
        parts = [
            f"{result.score.value:,.0f} tokens/s",
            f"rounds {' '.join(f'{one:.0f}' for one in result.rounds)}",
            f"{result.score.value / results[first].score.value:.2f} times {first}",
            accepted and f"{accepted:.2f} tokens a step",
            seen.gpu_busy and f"GPU {seen.gpu_busy:.0%} busy",
            seen.ttft and f"first token {seen.ttft.p50.value:.0f} ms",
            seen.output_tokens and f"{seen.output_tokens:.0f} tokens an answer",
            seen.server and seen.server.preemptions and f"{seen.server.preemptions} preempted",
            f"{seen.requests} requests",
        ]
        print(f"{streams} streams, {name}: {', '.join(filter(None, parts))}", flush=True)


def main(given: argparse.Namespace) -> None:
    setups = [one for one in setups_of(given) if not {one.name, one.engine} & set(given.skip)]
    recipe = recipe_of(given, [one.engine for one in setups])
    workload, device = recipe.workload, this_machine().device
    rows, engines = rows_of(given.rows, load_tokenizer(given.model)), find_engines(recipe)
    config = Checkpoint(given.model).config
    contexts = [one.context_length(config, {}, recipe.context_length) for one in engines.values()]
    requests = build_requests(workload, rows, min([recipe.context_length, *contexts]))
    found = ", ".join(map(str, engines.values()))
    print(f"{found} on the {device.name}, with {free_bytes(device) / GIB:.0f} GiB free.")

    with tempfile.TemporaryDirectory() as scratch:
        launches = {}
        for setup in setups:
            if engine := engines.get(setup.engine):
                with failing_alone(setup.name, "its launch"):
                    settings = (recipe, device, requests, given.drafted, Path(scratch))
                    launch = launch_of(setup, engine, *settings)
                    launches[setup.name] = (engine, launch, server_log(setup.name))
        starting = start_servers(list(launches.values()), given.start_s, keep_going=True)
        with exclusive_use(device) as busy, starting as started:
            if busy:
                print(f"{busy}, which adds noise.")
            servers = {}
            for name, server in zip(launches, started, strict=True):
                if server.start_failure:
                    print(f"{name} FAILED at its start: {server.start_failure}", flush=True)
                else:
                    print(f"{name}: {server.launch.flags}; {server.startup!r}", flush=True)
                    servers[name] = server
            if not servers:
                raise SystemExit("No server started.")
            for streams in given.streams:
                compare(servers, requests, workload, streams, given)
            fairness = FairnessEvaluator(requests, given.model, workload.sampling)
            for name, server in servers.items():
                with failing_alone(name, "the fairness checks"):
                    checks = fairness.evaluate(server.endpoint).checks
                    said = [
                        f"{one.name} {one.outcome}"
                        + ("" if one.outcome == "passed" else f" ({one.detail})")
                        for one in checks
                    ]
                    print(f"fairness, {name}: {', '.join(said)}", flush=True)


def arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "rows", "--fp8", "--draft"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--command", action="append", default=[], metavar="ENGINE=COMMAND")
    parser.add_argument("--flag", action="append", default=[], metavar="ENGINE:NAME=VALUE")
    parser.add_argument("--skip", nargs="+", default=[], help="such as sglang, or bf16@sglang")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--drafted", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--probe-s", type=float, default=2)
    parser.add_argument("--start-s", type=float, default=300)
    given = parser.parse_args(words)
    if given.draft and not given.fp8:
        parser.error("--draft needs --fp8")
    return given


if __name__ == "__main__":
    main(arguments())
