"""A task of lm-evaluation-harness, run by the user's own `lm_eval` against a chat endpoint."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.engines.client import Endpoint
from pipeline.engines.server import server_log
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.evaluate.comparison import TWO_SIDED, score_interval
from pipeline.record import Record
from pipeline.redaction import redact


class LmEvalScore(Record):
    """The task's first metric. `metrics` has all that lm-eval reported, for each subtask."""

    scorer: str
    score: float
    interval: tuple[float, float] | None
    samples: int
    metrics: dict[str, dict[str, Any]]


def find_lm_eval() -> str:
    if not (command := shutil.which("lm_eval")):
        raise EnvironmentFailure(
            "lm_eval is not on PATH. Install it in an environment of its own, for example with "
            "`uv tool install 'lm-eval[api]'`."
        )
    return command


def score_in(document: dict[str, Any], task: str) -> LmEvalScore:
    """Read lm-eval's results file."""
    results = document["results"]
    name = next(iter(results)) if len(results) == 1 else task
    figures = results.get(name, {})
    metrics = (key for key in figures if "," in key and "_stderr," not in key)
    if not (metric := next(metrics, None)):
        raise BadInput(f"{task} has no score of its own. Name one of {', '.join(results)}.")
    score, error = figures[metric], figures.get(metric.replace(",", "_stderr,", 1))
    samples = sum(counts["effective"] for counts in document["n-samples"].values())
    interval = None
    if isinstance(error, float) and error > 0:
        interval = (score - TWO_SIDED * error, score + TWO_SIDED * error)
    elif score in (0, 1):  # no variance, which doesn't make the score certain
        interval = score_interval([score] * samples)
    return LmEvalScore(
        scorer=f"lm-eval:{name}:{metric.removesuffix(',none')}",
        score=score,
        interval=interval,
        samples=samples,
        metrics=results,
    )


def run_lm_eval(
    endpoint: Endpoint,
    task: str,
    *,
    concurrency: int,
    samples: int | None = None,
    max_tokens: int | None = None,
    arguments: Sequence[str] = (),
) -> LmEvalScore:
    server = {
        "model": endpoint.model,
        "base_url": f"{endpoint.url}/v1/chat/completions",
        "num_concurrent": concurrency,
    }
    command = [find_lm_eval(), "--model", "local-chat-completions", "--apply_chat_template"]
    command += ["--model_args", json.dumps(server), "--tasks", task]
    if samples:
        command += ["--limit", str(samples)]
    if max_tokens:
        command += ["--gen_kwargs", f"max_gen_toks={max_tokens}"]
    # lm-eval sends this variable to the server, which must not get the user's key for OpenAI.
    env = os.environ | {"OPENAI_API_KEY": endpoint.api_key or ""}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, *arguments, "--output_path", folder],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        written = next(Path(folder).rglob("results_*.json"), None)
        if written and not done.returncode:
            return score_in(json.loads(written.read_bytes()), task)
    output, log = redact(done.stdout.decode(errors="replace")).strip(), server_log("lm-eval")
    log.write_text(output, encoding="utf-8")
    last_line = output.rpartition("\n")[2][:300]
    raise EnvironmentFailure(f"lm_eval gave no result for {task}: {last_line} (log: {log})")
