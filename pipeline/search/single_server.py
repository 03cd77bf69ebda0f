"""One server under a workload, with no rivals: a model, a release or a running endpoint."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pipeline.bench.measure import Benchmarker, Measurement, streams_for
from pipeline.bench.requests import (
    Lengths,
    Request,
    build_requests,
    lengths_of,
    random_text,
    synthetic_requests,
)
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import finish
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.source import fetch_model
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.corpus import BENCH_PROMPTS, rendered, split
from pipeline.data.reading import read_examples
from pipeline.engines.client import Endpoint
from pipeline.engines.launch import MODEL, LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE, engine_named
from pipeline.engines.protocol import Engine
from pipeline.engines.server import server_log, start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.findings import Finding
from pipeline.manifest import Release
from pipeline.manifest.serve import launch_of
from pipeline.recipe import Tuning, Workload
from pipeline.record import Record
from pipeline.redaction import private_parts_of_urls, remember
from pipeline.runtime import progress
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.hardware import this_machine
from pipeline.search.rules import BUSY, bottleneck_findings

USUAL_INPUT_TOKENS = 512
UNKNOWN_CONTEXT = 2**21


class Benchmark(Record):
    lengths: Lengths
    measured: Measurement
    findings: list[Finding]


def _requests(
    workload: Workload, data: str | None, model: Path | None, context: int
) -> list[Request]:
    if not data:
        vocabulary = Checkpoint(model).config.get("vocab_size") if model else None
        if not workload.trace and not workload.input_tokens:
            workload = workload.model_copy(
                update={"input_tokens": min(USUAL_INPUT_TOKENS, context // 4)}
            )
        return build_requests(workload, random_text(vocabulary), context)
    if not model:
        raise BadInput(
            "To send prompts from data to a URL, name the model's tokenizer with --tokenizer."
        )
    held_out = split(read_examples(data), BENCH_PROMPTS, 0)[1]
    return build_requests(workload, [*rendered(held_out, load_tokenizer(model))], context)


def _measure(
    endpoint: Endpoint,
    requests: list[Request],
    workload: Workload,
    tuning: Tuning,
    cpu: bool,
    busy: str | None = None,
    throttle: Throttle | None = None,
) -> Benchmark:
    streams = streams_for(workload, cpu)
    with progress.stage("measure"):
        benchmarker = Benchmarker(endpoint, requests, workload, tuning, streams, throttle=throttle)
        benchmarker.warm_up()
        measured = finish(benchmarker.measure(tuning.rounds))
    findings = [BUSY.found(f"{busy} as the server starts.")] if busy else []
    findings += throttle.findings if throttle else []
    findings += bottleneck_findings("the server", measured)
    return Benchmark(
        lengths=lengths_of(requests, workload.prefix_tokens), measured=measured, findings=findings
    )


def bench_url(
    url: str,
    workload: Workload,
    tuning: Tuning,
    *,
    data: str | None = None,
    tokenizer: str | None = None,
    model: str | None = None,
    api_key: str | None = None,
) -> Benchmark:
    remember("URL", url)
    if api_key:
        remember("VLLM_API_KEY", api_key)
    if any(kind != "path" for kind, _ in private_parts_of_urls(url)):
        raise BadInput(
            "Leave the login and the query out of the URL, and give the key in VLLM_API_KEY."
        )
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    try:
        served = {
            one["id"]: one
            for one in json.loads(Endpoint(root, "", api_key).request("/v1/models", timeout=30))[
                "data"
            ]
        }
    except (ValueError, KeyError, TypeError):
        raise BadInput(
            f"{root}/v1/models does not answer as an OpenAI-compatible server."
        ) from None
    if (name := model or next(iter(served), "")) not in served:
        raise BadInput(f"{root} serves {', '.join(served) or 'nothing'}, and not {name!r}.")
    folder = fetch_model(tokenizer, weights=False).folder if tokenizer else None
    requests = _requests(
        workload, data, folder, served[name].get("max_model_len") or UNKNOWN_CONTEXT
    )
    return _measure(
        Endpoint(root, name, api_key, DEFAULT_ENGINE.dialect), requests, workload, tuning, cpu=False
    )


def _launched(
    engine: Engine,
    launch: LaunchSpec,
    requests: list[Request],
    workload: Workload,
    tuning: Tuning,
) -> Benchmark:
    machine = this_machine()
    with exclusive_use(machine.device) as busy, ExitStack() as stack:
        with progress.stage(f"start {engine.title}"):
            (server,) = stack.enter_context(start_servers([(engine, launch, server_log("bench"))]))
        try:
            cpu = machine.device.is_cpu
            return _measure(server.endpoint, requests, workload, tuning, cpu, busy, Throttle())
        except EnvironmentFailure as error:
            raise server.explain(error) from None


def bench_model(
    model: str | Path,
    workload: Workload,
    tuning: Tuning,
    *,
    data: str | None = None,
    flags: Mapping[str, Any] | None = None,
    engine: Sequence[str] | None = None,
) -> Benchmark:
    folder, machine, flags = fetch_model(model).folder, this_machine(), dict(flags or {})
    found = DEFAULT_ENGINE.find(engine, machine, None, flags)
    context = found.context_length(Checkpoint(folder).config, flags, None)
    requests = _requests(workload, data, folder, context)
    needed = {flag.name: flag.value for flag in found.default_flags(machine.device)}
    env = found.launch_env(machine.device, {}, None)
    launch = LaunchSpec(found.name, "model", {MODEL: folder}, needed | flags, env)
    return _launched(found, launch, requests, workload, tuning)


def bench_release(
    release: Release,
    workload: Workload | None,
    tuning: Tuning,
    *,
    data: str | None = None,
    profile: str | None = None,
    engine: Sequence[str] | None = None,
    trust: bool = False,
) -> Benchmark:
    """With no workload, the one that the profile was measured under."""
    chosen = release.manifest.profile(profile, this_machine().device.name)
    launch = launch_of(release, chosen, trust)
    if workload or data:
        own = workload or chosen.workload.model_copy(update={"trace": None})
        requests = _requests(own, data, launch.model, chosen.startup.context or UNKNOWN_CONTEXT)
    else:
        requests = synthetic_requests(
            chosen.lengths, Checkpoint(launch.model).config.get("vocab_size")
        )
    found = engine_named(launch.engine).find(engine, this_machine(), launch.env, launch.flags)
    return _launched(found, launch, requests, workload or chosen.workload, tuning)
