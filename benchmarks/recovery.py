"""What recovery gains: trials of its settings, and its result beside llm-compressor's own.

    python -m benchmarks.recovery COMMAND MODEL TRAIN TEST WIKITEXT WORK [NAME]... [--seconds N]

answers  vLLM answers TRAIN's prompts. The other commands then train on those answers too.
make     Makes the named starting artifacts side by side, and prints their KL.
trials   Trains each named variant for --seconds, and prints its KL as soon as it is done.
recover  Quantizes and recovers each named variant within --seconds, into WORK/NAME-recovered.
score    Scores the named folders of WORK in vLLM on TEST, beside bf16.

A variant is a starting artifact with any settings, as in gptq,norm_rate=0,own_answers=0. WORK
keeps the text and the artifacts, and several processes can share it. KL is exact, on TEST's rows.
"""

import argparse
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.recovery_starts import STARTS, make_start
from benchmarks.servers import started
from pipeline.bench.requests import build_requests
from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import Model, load_model, place, room
from pipeline.checkpoint.rope import context_length
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.corpus import Row, Tokens
from pipeline.data.held_out import rows_of
from pipeline.data.reading import read_examples
from pipeline.data.rows import Example
from pipeline.data.splitting import without_overlap
from pipeline.draft.results import DraftText
from pipeline.draft.step import ANSWERING_SHARE, collect_answers
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.server import Server
from pipeline.evaluate import comparison, logits
from pipeline.evaluate.accuracy_results import Accuracy
from pipeline.evaluate.general_text import (
    GeneralText,
    build_corpus,
    general_tokens_needed,
    sample_general_text,
)
from pipeline.evaluate.scored_rows import scored_rows
from pipeline.evaluate.task import task_for
from pipeline.quantize import Artifact
from pipeline.quantize.recovery.memory import MemoryPlan
from pipeline.quantize.recovery.settings import Settings
from pipeline.quantize.recovery.step import recover_into
from pipeline.quantize.recovery.student import load_student
from pipeline.quantize.recovery.teacher import Batch, grouped, predictions
from pipeline.quantize.recovery.text import RecoveryText, learnable_general, recovery_text
from pipeline.quantize.recovery.train import train
from pipeline.recipe import Calibration, Evaluation, Quality, Workload
from pipeline.runtime.hardware import GIB, this_machine
from pipeline.runtime.subprocesses import TORCH_ENV

WIKITEXT_TOKENS = 512
SCORING_CACHE_BYTES = 6 * GIB


@dataclass(frozen=True)
class Variant:
    start: str
    settings: Settings
    own_answers: bool


def variant_named(name: str) -> Variant:
    start, *changes = name.split(",")
    if start not in STARTS:
        raise SystemExit(f"{start} is none of {', '.join(STARTS)}.")
    given: dict[str, Any] = dict(change.split("=") for change in changes)
    own_answers = given.pop("own_answers", "1") != "0"
    return Variant(start, Settings(**given), own_answers)


def say(name: str, **figures: Any) -> None:
    short = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps({"name": name} | short), flush=True)


@contextmanager
def failing_alone(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        say(name, error=f"{type(error).__name__}: {error}"[:300])


class Benchmark:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.model, self.work = given, Path(given.model), Path(given.work)
        self.calibration = Calibration(samples=given.samples, length=given.length)
        self.quality, self.compute = Quality(), Compute()
        self.own = without_overlap(read_examples(given.train), read_examples(given.test))[0]
        self._batches: dict[object, list[Batch]] = {}
        self.work.mkdir(parents=True, exist_ok=True)

    @cached_property
    def general(self) -> list[Example]:
        with FileLock(f"{(file := self.work / 'general.json')}.lock"):
            if not file.exists():
                tokens = general_tokens_needed(self.calibration, self.quality, True)
                sampled = sample_general_text(self.model, tokens, 0, self.compute)
                file.write_text(sampled.model_dump_json(), encoding="utf-8")
        return GeneralText.model_validate_json(file.read_bytes()).examples

    @cached_property
    def windows(self) -> list[Tokens]:
        settings = (self.own, self.general, self.calibration, self.quality)
        return build_corpus(self.model, *settings).calibration

    @cached_property
    def test_rows(self) -> list[Row]:
        return rows_of(self.given.test, load_tokenizer(self.model))

    @cached_property
    def wikitext(self) -> list[Tokens]:
        tokens = load_tokenizer(self.model).encode(self.given.wikitext.read_text(encoding="utf-8"))
        size = min(WIKITEXT_TOKENS, context_length(Checkpoint(self.model).config))
        return [tokens[at * size : (at + 1) * size] for at in range(max(1, self.given.rows // 8))]

    @cached_property
    def teacher(self) -> Model:
        return place(load_model(self.model, self.compute), self.compute)

    def text(self, own_answers: bool) -> RecoveryText:
        answers, file = [], self.work / "answers.json"
        if own_answers and file.exists():
            written = DraftText.model_validate_json(file.read_bytes())
            answers = [(row.prompt, row.answer) for row in written.training]
        general = learnable_general(self.general, self.calibration, self.quality)
        return recovery_text(self.model, self.own, general, answers)

    def kl(self, model: Model) -> dict[str, float]:
        rows = scored_rows(self.model, self.test_rows[: self.given.rows], self.quality.length)
        drifts = logits.compare_with_answers(self.teacher, model, rows, "")
        return {
            "answer_kl": (drifts.answers or drifts.held_out).kl_mean,
            "all_kl": drifts.held_out.kl_mean,
            "top1": drifts.held_out.top1,
            "wikitext_kl": logits.compare(self.teacher, model, self.wikitext, "").kl_mean,
        }

    def describe(self, name: str, artifact: Artifact) -> None:
        folder = self.work / name
        figures = self.kl(place(load_model(folder, self.compute), self.compute))
        size = Checkpoint(folder).weights_bytes / GIB
        say(name, seconds=artifact.seconds, weights_gib=size, **figures)

    @contextmanager
    def making(self, starts: Iterable[str]) -> Iterator[dict[str, Future[Artifact]]]:
        """Each start in a process of its own, so that a crash takes no other with it."""
        context = multiprocessing.get_context("spawn")
        pools = {name: ProcessPoolExecutor(1, context) for name in starts}
        arguments = (self.model, self.windows, self.work)
        futures = {name: pool.submit(make_start, name, *arguments) for name, pool in pools.items()}
        try:
            yield futures
        finally:
            for pool in pools.values():
                pool.shutdown()

    def answers(self) -> None:
        machine = this_machine()
        engine = DEFAULT_ENGINE.find(None, machine)
        launch = engine.standalone_launch(self.model, machine.device, {})
        budget, log = self.given.seconds / ANSWERING_SHARE, self.work / "answers.log"
        text = collect_answers(engine, launch, machine.device, self.own, {}, budget, log)
        (self.work / "answers.json").write_text(text.model_dump_json(), encoding="utf-8")
        tokens = sum(len(row.answer) for row in text.training)
        say("answers", seconds=text.seconds, answers=len(text.training), answer_tokens=tokens)

    def make(self) -> None:
        with self.making(variant_named(name).start for name in self.given.names) as starts:
            for name, start in starts.items():
                with failing_alone(name):
                    self.describe(name, start.result())

    def _predicted(self, variant: Variant) -> list[Batch]:
        settings = variant.settings
        if (
            key := (settings.batch_tokens, settings.top_k, variant.own_answers)
        ) not in self._batches:
            groups = grouped(self.text(variant.own_answers).training, settings.batch_tokens)
            # The teacher is several times as fast as the student, so this is about one epoch.
            seconds = self.given.seconds / 3
            self._batches[key] = predictions(self.teacher, groups, settings.top_k, seconds)
        return self._batches[key]

    def _trial(self, name: str, variant: Variant, start: Future[Artifact]) -> None:
        import torch

        settings, batches = variant.settings, self._predicted(variant)
        start.result()
        if on_gpu := torch.cuda.is_available():
            room(self.compute)
            torch.cuda.reset_peak_memory_stats()
        plan = MemoryPlan(settings.batch_tokens, False)
        began = time.monotonic()
        student = load_student(self.work / variant.start, plan, settings, self.compute)
        loaded = time.monotonic() - began
        steps = train(student, batches, self.given.seconds, settings)
        figures = {"epochs": steps / len(batches), "loading_seconds": loaded}
        if on_gpu:
            figures["peak_gpu_gib"] = torch.cuda.max_memory_reserved() / GIB
        say(name, **self.kl(student.model), steps=steps, **figures)

    def trials(self) -> None:
        variants = {name: variant_named(name) for name in self.given.names}
        with self.making(variant.start for variant in variants.values()) as starts:
            for name, variant in variants.items():
                with failing_alone(name):
                    self._trial(name, variant, starts[variant.start])

    def recover(self) -> None:
        """The time of quantizing counts, but not that of making the text."""
        for name in self.given.names:
            variant, out = variant_named(name), self.work / f"{name}-recovered"
            arguments = (self.model, self.windows, self.work)
            plain, text = make_start(variant.start, *arguments), self.text(variant.own_answers)
            seconds = max(self.given.seconds - plain.seconds, self.given.seconds / 4)
            places = (self.model, self.work / variant.start, plain)
            with failing_alone(name):
                done = recover_into(*places, text, seconds, out, self.compute, variant.settings)
                say(name, quantizing_seconds=plain.seconds, finding=done.findings[-1].message)
                if done.recovery:
                    self.describe(out.name, done)

    def score(self) -> None:
        folders = {"bf16": self.model} | {name: self.work / name for name in self.given.names}
        context = context_length(Checkpoint(self.model).config)
        workload = Workload(concurrency=256, sampling={"temperature": 0, "max_tokens": 400})
        requests = build_requests(workload, self.test_rows, context)
        evaluation = Evaluation(samples=self.given.scored_rows)
        task = task_for(self.test_rows, evaluation, context=context, cpu=False)
        # Eager servers start sooner, and with small caches they can all answer at once.
        flags = ["enforce-eager=true", f"kv-cache-memory-bytes={SCORING_CACHE_BYTES}"]
        setups = [(one, flags) for one in folders.values()]

        def scored(server: Server) -> Accuracy | None:
            if server.start_failure:
                raise server.start_failure
            return task.score(task.evaluator.evaluate(server.endpoint))

        with (
            started(setups, workload, requests, keep_going=True) as servers,
            ThreadPoolExecutor(len(servers)) as pool,
        ):
            scores = [pool.submit(scored, server) for server in servers]
            for name, server, scoring in zip(folders, servers, scores, strict=True):
                with failing_alone(name):
                    say(name, kernels=server.startup.kernels)
                    score = scoring.result()
                    paired = comparison.compare(score, scores[0].result(), evaluation.max_drop)
                    change = comparison.describe(paired)
                    say(name, accuracy=score.score, rows=score.samples, against_bf16=change)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=("answers", "make", "trials", "recover", "score"))
    for argument in ("model", "train", "test", "wikitext", "work"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(STARTS))
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rows", type=int, default=128, help="of TEST, for the KL")
    parser.add_argument("--scored-rows", type=int, help="of TEST, for accuracy. Default: 2,000")
    parser.add_argument("--samples", type=int, default=128, help="calibration windows")
    parser.add_argument("--length", type=int, default=2048, help="tokens in each")
    options = parser.parse_args()
    os.environ.update(TORCH_ENV)
    getattr(Benchmark(options), options.command)()
