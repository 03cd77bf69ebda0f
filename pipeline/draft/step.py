"""Making a draft: the model's answers, and then training. Importing this loads no torch."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.source import fetch_model
from pipeline.checkpoint.tokenizer import load_tokenizer, stop_ids
from pipeline.data.reading import read_examples
from pipeline.data.rows import Example
from pipeline.draft.answers import Answerer
from pipeline.draft.folder import refuse_unfit_start
from pipeline.draft.prompts import Prompts, draft_prompts
from pipeline.draft.results import DraftText, TrainedDraft
from pipeline.engines.container import is_container
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.protocol import Engine
from pipeline.engines.server import server_log, start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.recipe import Columns, Speculation, Workload, validated
from pipeline.runtime import progress
from pipeline.runtime.device_lock import exclusive_use
from pipeline.runtime.files import new_folder
from pipeline.runtime.hardware import Device, this_machine

ANSWERING_SHARE = 0.15  # of the budget, once the server is up
GPU_CONCURRENCY, CPU_CONCURRENCY = 768, 16  # below the usual limit of 1,024 open files
LONGEST_PROMPT = 4096
LEAST_LAYERS, LEAST_PROMPTS = 3, 4


def refuse_shallow_model(model: Checkpoint) -> None:
    if (depth := model.config.get("num_hidden_layers", 0)) < LEAST_LAYERS:
        raise BadInput(f"A draft reads {LEAST_LAYERS} layers of the model, and it has {depth}.")


def refuse_too_few_prompts(examples: Sequence[Example], tokenizer: Any) -> None:
    chats = sum(bool(example.messages) for example in examples)
    if chats < LEAST_PROMPTS or not tokenizer.chat_template:
        raise BadInput(
            "A draft learns from answers to chat requests. It needs a model with a chat template "
            f"and at least {LEAST_PROMPTS} requests that are not held out, and there are {chats}."
        )


def collect_answers(
    engine: Engine,
    launch: LaunchSpec,
    device: Device,
    examples: Sequence[Example],
    sampling: Mapping[str, Any],
    budget_s: float,
    log: Path,
    trust_remote_code: bool = False,
) -> DraftText:
    """Start the model in the engine, and have it answer for its share of `budget_s`."""
    started, model = time.monotonic(), Checkpoint(launch.model)
    context = engine.context_length(model.config, launch.flags, None)

    def render_prompts() -> tuple[Prompts, set[int]]:
        tokenizer = load_tokenizer(launch.model, trust_remote_code)
        prompts = draft_prompts(examples, tokenizer, min(LONGEST_PROMPT, context * 3 // 4))
        return prompts, {*stop_ids(model, tokenizer), *tokenizer.all_special_ids}

    quick = launch.with_flags(engine.batch_job_flags(trust_remote_code))
    with ThreadPoolExecutor(1) as pool:
        rendering = pool.submit(render_prompts)
        with start_servers([(engine, quick, log)]) as (server,):
            prompts, special = rendering.result()
            concurrency = CPU_CONCURRENCY if device.is_cpu else GPU_CONCURRENCY
            served = server.startup.context or context
            answerer = Answerer(server.endpoint, served, sampling, special, concurrency)
            try:
                text = answerer.answer(prompts, ANSWERING_SHARE * budget_s)
            except EnvironmentFailure as error:
                raise server.explain(error) from None
            # A server waits for the requests that were left behind. A container's client must wait
            # with it, or the container would keep its GPU memory.
            server.process.stop(hurry=not is_container(engine.command))
    return text.model_copy(update={"seconds": time.monotonic() - started})


def train_into(
    model: Path, text: DraftText, budget_s: float, out: Path, compute: Compute, start: Path | None
) -> TrainedDraft:
    """Train for what the answers left of `budget_s`, and at least for a third of it."""
    started = time.monotonic()
    from pipeline.draft.train import train_draft

    text = text.model_copy(update={"seconds": text.seconds + time.monotonic() - started})
    seconds = max(budget_s - text.seconds, budget_s / 3)
    return train_draft(model, text, seconds, out, compute, start)


def draft(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    budget_s: float = Speculation().budget_s,
    start_from: str | Path | None = None,
    sampling: Mapping[str, float] | None = None,
    columns: Columns | None = None,
    engine: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> TrainedDraft:
    """Train an EAGLE-3 draft for `model` on its own answers to the prompts in `data`."""
    validated(Speculation, {"budget_s": budget_s}, "The budget")
    sampling = validated(Workload, {"sampling": dict(sampling or {})}, "The sampling").sampling
    examples, folder = read_examples(data, columns), fetch_model(model).folder
    start = fetch_model(start_from).folder if start_from else None
    if start:
        refuse_unfit_start(start, Checkpoint(folder).config)
    refuse_shallow_model(Checkpoint(folder))
    refuse_too_few_prompts(examples, load_tokenizer(folder, trust_remote_code))
    with new_folder(Path(out)) as written:
        machine = this_machine()
        found = DEFAULT_ENGINE.find(engine, machine)
        launch = found.standalone_launch(folder, machine.device)
        with exclusive_use(machine.device), progress.stage("answer the prompts"):
            text = collect_answers(
                found,
                launch,
                machine.device,
                examples,
                sampling,
                budget_s,
                server_log("draft"),
                trust_remote_code,
            )
        with progress.stage("train the draft"):
            compute = Compute(trust_remote_code=trust_remote_code)
            return train_into(folder, text, budget_s, written, compute, start)
