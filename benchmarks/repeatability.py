"""Compares a model's accuracy with that of other starts of itself.

    python -m benchmarks.repeatability MODEL ROWS [FLAG=VALUE]... [--others 5]

Rounding depends on the batch, so greedy answers differ between starts. The comparison that rejects
a candidate must not mistake that for a loss.
"""

import argparse
from pathlib import Path

from benchmarks.servers import started
from pipeline.bench.requests import build_requests
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.held_out import rows_of
from pipeline.evaluate.comparison import compare, describe
from pipeline.evaluate.task import task_for
from pipeline.recipe import Evaluation, Workload
from pipeline.runtime.hardware import this_machine

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("flags", nargs="*", metavar="FLAG=VALUE")
    parser.add_argument("--others", type=int, default=5)
    given, evaluation = parser.parse_intermixed_args(), Evaluation()
    rows = rows_of(given.rows, load_tokenizer(given.model))
    context = context_length(Checkpoint(given.model).config)
    task = task_for(rows, evaluation, context=context, cpu=this_machine().device.is_cpu)
    assert task and task.scorer, "The rows have no answers to score."
    requests, scores = build_requests(Workload(), rows, context), []
    with started(
        [(given.model, given.flags)] * (1 + given.others), Workload(), requests
    ) as servers:
        for server in servers:
            answers = task.evaluator.evaluate(server.endpoint)
            scores.append(own := task.score(answers))
            print(f"{own.score:.1%} of {own.samples} rows, in {answers.seconds:.1f} s", flush=True)
    for other in scores[1:]:
        comparison = compare(other, scores[0], evaluation.max_drop)
        print(f"{comparison.outcome}: {describe(comparison)}")
