"""Commands on a running server, or one about to run."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from pipeline.cli.frame import Engine, Profile, Reply, Trust, given, words
from pipeline.cli.registries import Release
from pipeline.cli.steps import Vllm
from pipeline.errors import BadInput

if TYPE_CHECKING:
    from pipeline.tune.single import Benchmark

Rounds = Annotated[int, Option(min=2, help="Repeats of the probe. Intervals are over these.")]
ProbeSeconds = Annotated[float, Option(min=0.01, help="How long each probe sends requests.")]


def serve(
    manifest: Release,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    profile: Profile = None,
    engine: Engine = None,
    trust: Trust = False,
) -> Reply:
    """Launch exactly what was measured, verified and warmed up."""
    from pipeline.cli.tables import say
    from pipeline.manifest.serve import serve
    from pipeline.registry import release_of
    from pipeline.tune.single import server_log

    release, log, stack = release_of(manifest), server_log("serve"), ExitStack()
    server = stack.enter_context(
        serve(
            release, log, profile=profile, host=host, port=port, engine=words(engine), trust=trust
        )
    )
    url, name = f"{server.endpoint.url}/v1", release.manifest.name

    def stay() -> None:
        with stack:
            server.process.guard.wait()
            raise server.death("stopped")

    return Reply(
        {"url": url, "model": name, "log": str(log)},
        lambda: say(f"Serving {name} at {url}. vLLM logs to {log}. Ctrl-C stops it."),
        then=stay,
    )


def render(
    manifest: Release,
    to: Annotated[
        Literal["config", "shell", "compose", "kubernetes"],
        Option(help="config is for `vllm serve --config`."),
    ] = "config",
    profile: Annotated[
        str | None, Option(help="Which of the manifest's profiles. Default: the first.")
    ] = None,
    trust: Trust = False,
) -> Reply:
    """Print a manifest as a vLLM config, a script, or Compose or Kubernetes YAML."""
    from pipeline.manifest.render import render
    from pipeline.manifest.serve import require_consent
    from pipeline.registry import manifest_of, release_of

    release = release_of(manifest) if to != "kubernetes" else None
    document = release.manifest if release else manifest_of(manifest)
    require_consent(chosen := document.profile(profile), trust)
    text = render(document, chosen, to, release.folder if release else Path())
    return Reply({"text": text}, lambda: print(text, end=""))


def _show_benchmark(result: "Benchmark") -> None:
    from pipeline.cli import tables
    from pipeline.report.table import number

    measured, figures = result.measured, result.measured.figures
    load = f"{figures.rate:.3g} requests/s" if figures.rate else f"{figures.streams} streams"
    tables.say(
        f"{measured.objective}: {measured}" + ", outside the SLO" * (not measured.meets_slo), "bold"
    )
    tables.say(
        f"{figures.requests} requests at {load}, {result.lengths.input_tokens} tokens in and "
        f"{result.lengths.output_tokens} out: {number(figures.tokens_per_s.value)} tokens/s\n"
    )
    rows = []
    for name, seen in (
        ("TTFT", figures.ttft),
        ("TPOT", figures.tpot),
        ("ITL", figures.itl),
        ("end to end", figures.end_to_end),
    ):
        if seen:
            row = {"ms": name, "mean": number(seen.mean)}
            for rank, one in (("p50", seen.p50), ("p95", seen.p95), ("p99", seen.p99)):
                ends = " to ".join(
                    "?" if end is None else number(end) for end in (one.low, one.high)
                )
                row[f"{rank} (95% interval)"] = f"{number(one.value)} ({ends})"
            rows.append(row)
    tables.table(rows)
    tables.say(
        "\nThe first request, left out above, had a TTFT of "
        f"{number(measured.first_request_ms or 0)} ms."
    )
    if side := figures.server:
        tables.say(
            f"In the server: queue {number(side.queue_ms)}, prefill {number(side.prefill_ms)} and "
            f"decode {number(side.decode_ms)} ms; "
            f"{side.preemptions} preemptions"
            + (f"; KV cache {side.kv_use:.0%} full." if side.kv_use is not None else ".")
        )
    tables.findings(result.findings)


def bench(
    target: Annotated[str, Argument(help="A model, a manifest, a reference, or a server's URL.")],
    preset: Annotated[str | None, Option(help="chat, long-documents or batch.")] = None,
    objective: Annotated[str | None, Option(help="throughput, latency or goodput.")] = None,
    concurrency: Annotated[
        int | None, Option(help="Streams. Default: 64 on a GPU, 4 on a CPU.")
    ] = None,
    rate: Annotated[
        float | None, Option(help="Poisson arrivals a second, in place of streams.")
    ] = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    prefix_tokens: Annotated[
        int | None, Option(help="How many input tokens all prompts share.")
    ] = None,
    ttft_ms: Annotated[float | None, Option(help="The SLO's limit on the first token.")] = None,
    tpot_ms: Annotated[float | None, Option(help="The SLO's limit on later tokens.")] = None,
    data: Annotated[str | None, Option(help="Take the prompts from this file.")] = None,
    trace: Annotated[str | None, Option(help="Take the lengths from this file.")] = None,
    rounds: Rounds = 3,
    probe_s: ProbeSeconds = 3,
    model: Annotated[str | None, Option(help="For a URL: which of its models.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="For a URL with --data: the model's hub id or folder.")
    ] = None,
    profile: Profile = None,
    engine: Engine = None,
    trust: Trust = False,
) -> Reply:
    """Measure latency, throughput or goodput under a workload."""
    from pipeline.recipe import Tuning, Workload, validated
    from pipeline.registry.operations import names_a_release, release_of
    from pipeline.tune.single import bench_model, bench_release, bench_url

    settings = given(
        preset=preset,
        objective=objective or ("latency" if rate else None),
        concurrency=concurrency,
        rate=rate,
        trace=trace,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        prefix_tokens=prefix_tokens,
        slo=given(ttft_ms=ttft_ms, tpot_ms=tpot_ms) or None,
    )
    workload, tuning = (
        validated(Workload, settings, "The options"),
        Tuning(rounds=rounds, probe_s=probe_s),
    )
    if target.startswith(("http://", "https://")):
        result = bench_url(
            target,
            workload,
            tuning,
            data=data,
            tokenizer=tokenizer,
            model=model,
            api_key=os.environ.get("VLLM_API_KEY"),
        )
    elif names_a_release(target):
        result = bench_release(
            release_of(target),
            workload if settings else None,
            tuning,
            data=data,
            profile=profile,
            engine=words(engine),
            trust=trust,
        )
    else:
        result = bench_model(target, workload, tuning, data=data, engine=words(engine))
    return Reply(result, lambda: _show_benchmark(result), int(not result.measured.meets_slo))


def explain(
    launch: Annotated[list[str], Argument(help="After --, the command: vllm serve MODEL ...")],
    gpu: Annotated[str | None, Option(help="The card's name. Default: this machine's.")] = None,
    count: Annotated[int | None, Option(min=1, help="How many of them the machine has.")] = None,
    log: Annotated[Path | None, Option(help="The server's log.")] = None,
    vllm: Vllm = None,
    model: Annotated[
        str | None, Option(help="Where to read config.json, if not where the command says.")
    ] = None,
    input_tokens: Annotated[int, Option(min=1, help="A request's prompt length.")] = 1024,
    output_tokens: Annotated[int, Option(min=1, help="A request's answer length.")] = 128,
) -> Reply:
    """Say why a vLLM launch is slow or wrong, and what to change."""
    from pipeline.cli import tables
    from pipeline.explain import explain
    from pipeline.findings import errors_in

    found = explain(
        launch,
        gpu=gpu,
        count=count,
        log=log,
        vllm=vllm,
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
    return Reply({"findings": found}, lambda: tables.findings(found), int(bool(errors_in(found))))


def _limits(settings: list[str]) -> dict[str, float]:
    limits = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        try:
            limits[name.strip().lower()] = float(value)
        except ValueError:
            raise BadInput(
                f"--limit {setting}: expected METRIC=NUMBER, as in ttft.p95=500."
            ) from None
    return limits


def gate(
    manifest: Release,
    baseline: Annotated[
        str | None, Option(help="A manifest, or a reference such as support-bot@production.")
    ] = None,
    limit: Annotated[
        list[str] | None, Option(help="METRIC=NUMBER, as in ttft.p95=500, goodput=20 or kl=0.05.")
    ] = None,
    compare: Annotated[
        list[str] | None, Option(help="A metric to compare, beside the objective's.")
    ] = None,
    tolerance: Annotated[
        float, Option(help="How much worse than the baseline still passes.")
    ] = 0.05,
    measure: Annotated[
        bool, Option("--measure", help="Measure both again here, in turns.")
    ] = False,
    rounds: Annotated[
        int,
        Option(min=2, help="Rounds to measure. A close verdict takes up to four times as many."),
    ] = 8,
    probe_s: ProbeSeconds = 3,
    junit: Annotated[Path | None, Option(help="Write JUnit XML to this file.")] = None,
    summary: Annotated[Path | None, Option(help="Append a Markdown summary to this file.")] = None,
    promote: Annotated[
        str | None, Option(help="On a pass, point this alias at the manifest.")
    ] = None,
    profile: Annotated[
        str | None, Option(help="Gate one profile. Default: all, or with --measure this GPU's.")
    ] = None,
    engine: Engine = None,
    trust: Trust = False,
) -> Reply:
    """Pass or fail a build on latency and quality."""
    from pipeline.cli import tables
    from pipeline.gate import gate, outputs

    result = gate(
        manifest,
        baseline=baseline,
        limits=_limits(limit or []),
        compare=compare or (),
        tolerance=tolerance,
        measure=measure,
        rounds=rounds,
        probe_s=probe_s,
        profile=profile,
        promote_to=promote,
        engine=words(engine),
        trust=trust,
    )
    for path, mode, text in ((junit, "w", outputs.junit), (summary, "a", outputs.summary)):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as file:
                file.write(text(result))

    def show() -> None:
        tables.table(
            [
                {"check": one.name, "outcome": one.outcome, "figures": one.detail}
                for one in result.checks
            ]
        )
        for note in (*result.notes, *[f"{promote} is {result.promoted}"] * bool(result.promoted)):
            tables.say(note)
        tables.say(f"{result.outcome.capitalize()}, on {result.evidence} evidence.", "bold")

    return Reply(result, show, result.exit_code)


COMMANDS = [serve, render, bench, explain, gate]
