"""Output tokens a second with and without a draft, at 1, 8 and 64 streams.

    python -m benchmarks.speculation MODEL ARTIFACT DRAFT ROWS [OTHER_ROWS] [--drafted 3 5]

The baseline is MODEL with default flags. ARTIFACT runs with the draft, for each number of drafted
tokens. A number may have flags after it, as in `3,stream-interval=8`, and a flag that begins with
`draft.` goes into the speculative config. With 0, there is no draft. The servers share the GPU and
take turns. Requests are the rows' prompts, answered greedily to their natural end. The baseline,
and each launch that leads at some load, is then scored on ROWS and timed on OTHER_ROWS. Those are
prompts of another kind, which the draft never saw.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.servers import started
from pipeline.bench.measure import Benchmarker
from pipeline.bench.requests import Request, build_requests
from pipeline.bench.throttle import Throttle
from pipeline.bench.turns import take_turns
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.held_out import rows_of
from pipeline.engines.server import Server
from pipeline.engines.vllm.speculation import MIXED_GRAPH
from pipeline.evaluate.comparison import compare, describe
from pipeline.evaluate.task import task_for
from pipeline.recipe import Evaluation, Tuning, Workload

STREAMS = (1, 8, 64)
WORKLOAD = Workload(objective="throughput", sampling={"temperature": 0, "max_tokens": 400})


def drafting_flags(draft: Path, drafted: str) -> list[str]:
    tokens, *settings = drafted.split(",")
    own = [one.removeprefix("draft.").split("=") for one in settings if one.startswith("draft.")]
    config = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": int(tokens)}
    others = [one for one in settings if not one.startswith("draft.")]
    if not int(tokens):
        return others
    # As in a race, the CUDA graphs cover every stream's drafted tokens and as many of prompts.
    graphs = min(2 * max(STREAMS) * (int(tokens) + 1), MIXED_GRAPH)
    usual = ["max-num-seqs=128", f"max-cudagraph-capture-size={graphs}"]
    return [f"speculative-config={json.dumps(config | dict(own))}", *usual, *others]


def fastest(
    servers: dict[str, Server], requests: Sequence[Request], streams: int, tuning: Tuning
) -> str:
    """Prints each server's speed, also as a multiple of the first one's."""
    benchmarkers = [
        Benchmarker(server.endpoint, requests, WORKLOAD, tuning, streams, throttle=Throttle())
        for server in servers.values()
    ]
    results = take_turns([*servers.values()], [one.measure(tuning.rounds) for one in benchmarkers])
    speeds = dict(zip(servers, results, strict=True))
    for name, measured in speeds.items():
        seen = measured.figures
        accepted = seen.server and seen.server.acceptance_length
        print(
            f"{streams} streams, {name}: {measured.merit:,.0f} tokens/s "
            f"(rounds {', '.join(f'{one:,.0f}' for one in measured.rounds)}), "
            f"{measured.merit / results[0].merit:.2f} times, {accepted or 1:.2f} tokens a step, "
            f"GPU {seen.gpu_busy or 0:.0%} busy, "
            f"first token {seen.ttft.p50.value if seen.ttft else 0:.0f} ms, "
            f"{seen.itl.p50.value if seen.itl else 0:.1f} ms between chunks, "
            f"{seen.requests} requests",
            flush=True,
        )
    return max(speeds, key=lambda name: speeds[name].merit)


def main(given: argparse.Namespace) -> None:
    tokenizer, context = load_tokenizer(given.model), context_length(Checkpoint(given.model).config)
    rows = {path.name: rows_of(path, tokenizer) for path in given.rows}
    requests = {name: build_requests(WORKLOAD, own, context) for name, own in rows.items()}
    setups = {"baseline": (given.model, [])}
    for drafted in given.drafted:
        setups[f"drafting {drafted}"] = (given.artifact, drafting_flags(given.draft, drafted))
    (own, *others), tuning = requests, Tuning(probe_s=given.probe_s, rounds=given.rounds)

    with started(list(setups.values()), WORKLOAD, requests[own], keep_going=True) as running:
        servers = {}
        for name, server in zip(setups, running, strict=True):
            if server.start_failure:
                print(f"{name}: {server.start_failure}", flush=True)
                continue
            servers[name] = server
            Benchmarker(server.endpoint, requests[own], WORKLOAD, tuning, max(STREAMS)).warm_up()
        leaders = [fastest(servers, requests[own], streams, tuning) for streams in STREAMS]
        for name in servers.keys() - {"baseline", *leaders}:
            servers.pop(name).stop()
        for file in others:
            print(f"On {file}:")
            for streams in (min(STREAMS), max(STREAMS)):
                fastest(servers, requests[file], streams, tuning)
        if given.no_accuracy:
            return
        task, scores = task_for(rows[own], Evaluation(), context=context, cpu=False), []
        for name, server in servers.items():
            scores.append(score := task.score(task.evaluator.evaluate(server.endpoint)))
            print(f"{name}: {score.score:.1%}; {describe(compare(score, scores[0], 0.03))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "artifact", "draft"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("rows", type=Path, nargs="+")
    parser.add_argument("--drafted", nargs="+", default=["3", "5"])
    parser.add_argument("--probe-s", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no-accuracy", action="store_true")
    main(parser.parse_args())
