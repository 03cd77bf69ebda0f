"""Recovery from start to end: the teacher's pass, the training, and the verdict on it."""

import time
from dataclasses import dataclass
from pathlib import Path

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import Model, device_for, load_model, place, room
from pipeline.checkpoint.tokenizer import load_tokenizer, stop_ids
from pipeline.evaluate.generate import generate
from pipeline.evaluate.scored_rows import readable_tokens
from pipeline.quantize.job import NOT_RECOVERED, RECOVERED, Artifact, Recovery
from pipeline.quantize.recovery.memory import LEAST_BATCH_TOKENS, MemoryPlan, plan_memory
from pipeline.quantize.recovery.settings import Settings
from pipeline.quantize.recovery.student import load_student
from pipeline.quantize.recovery.teacher import Batch, grouped, predictions
from pipeline.quantize.recovery.text import Passage, RecoveryText
from pipeline.quantize.recovery.train import held_out_kl, train
from pipeline.runtime import host

CPU_BATCH_TOKENS = 512
LEAST_BATCHES = 16  # little text is cut into smaller batches
SAVED_BYTES_PER_S = 5e8
WRITTEN_ROWS, WRITTEN_TOKENS = 64, 256  # at a time, on a GPU


@dataclass(frozen=True)
class Targets:
    """What the teacher predicted, in batches that the student's memory plan allows."""

    plan: MemoryPlan
    training: list[Batch]
    held_out: list[Batch]


def _written_answers(
    teacher: Model, source: Path, text: RecoveryText, seconds: float, compute: Compute
) -> list[Passage]:
    """The teacher's answers to prompts that have none. Decoding here is too slow for any more."""
    deadline, context = time.monotonic() + seconds, readable_tokens(source)
    answered = {tuple(passage.prompt) for passage in text.training if passage.answer}
    shrink = 1 if device_for(compute).type == "cuda" else 8
    rows, limit = WRITTEN_ROWS // shrink, min(WRITTEN_TOKENS // shrink, context // 2)
    prompts = [
        passage.prompt
        for passage in text.training
        if tuple(passage.prompt) not in answered and len(passage) + limit <= context
    ]
    is_offloaded = len({weight.device for weight in teacher.parameters()}) > 1
    if not prompts or is_offloaded:  # each token would then copy layers to the GPU
        return []
    stops = [*stop_ids(Checkpoint(source), load_tokenizer(source, compute.trust_remote_code))]
    written: list[Passage] = []
    while len(written) < len(prompts) and time.monotonic() < deadline:
        asked = prompts[len(written) : len(written) + rows]
        written += map(Passage, asked, generate(teacher, asked, limit, compute, stops=stops))
    return written


def teacher_targets(
    source: Path, text: RecoveryText, seconds: float, compute: Compute, settings: Settings
) -> Targets:
    """`seconds` is the whole recovery's time, of which the teacher takes its shares."""
    teacher, on_gpu = load_model(source, compute), device_for(compute).type == "cuda"
    wanted = min(
        settings.batch_tokens if on_gpu else CPU_BATCH_TOKENS,
        max(LEAST_BATCH_TOKENS, sum(map(len, text.training)) // LEAST_BATCHES),
    )
    free = room(compute) if on_gpu else host.free_memory() + teacher.get_memory_footprint()
    plan = plan_memory(teacher, free, wanted)
    logits_bytes = 4 * plan.batch_tokens * len(teacher.get_input_embeddings().weight)
    teacher = place(teacher, compute, reserve=logits_bytes)
    written = _written_answers(teacher, source, text, settings.writing_share * seconds, compute)
    training = grouped([*text.training, *written], plan.batch_tokens)
    held_out = grouped(text.held_out, plan.batch_tokens)
    allowed = settings.teacher_share * seconds
    # The student reads the held-out rows twice, so on a slow device there are fewer of them.
    judging = predictions(teacher, held_out, settings.top_k, allowed / 4)
    return Targets(plan, predictions(teacher, training, settings.top_k, allowed), judging)


def distil(
    source: Path,
    folder: Path,
    artifact: Artifact,
    text: RecoveryText,
    seconds: float,
    out: Path,
    compute: Compute,
    settings: Settings,
) -> Artifact:
    started = time.monotonic()
    targets = teacher_targets(source, text, seconds, compute, settings)
    if device_for(compute).type == "cuda":
        room(compute)  # frees what the teacher held
    student = load_student(folder, targets.plan, settings, compute)
    loaded, before = time.monotonic(), held_out_kl(student, targets.held_out)
    reserve = time.monotonic() - loaded + student.files.weights_bytes / SAVED_BYTES_PER_S
    # Loading a large model from a slow disk must not leave the training without time.
    left = max(seconds / 2, started + seconds - reserve - time.monotonic())
    steps = train(student, targets.training, left, settings)
    after = held_out_kl(student, targets.held_out)

    if is_kept := after.is_better_than(before):
        student.save(out)
    took = time.monotonic() - started
    recovery = Recovery(
        seconds=took, steps=steps, kl_before=before.all_tokens, kl_after=after.all_tokens
    )
    change = (
        f"In {took:.0f} s and {steps} steps, {artifact.scheme}'s KL on rows held out from the "
        f"training went from {before.all_tokens:.3g} to {after.all_tokens:.3g}, and on their "
        f"answers from {before.answers:.3g} to {after.answers:.3g}."
    )
    if is_kept:
        found = RECOVERED.found(change, **recovery.model_dump())
    else:
        found = NOT_RECOVERED.found(f"{change} The result was discarded.")
    return artifact.model_copy(
        update={
            "recovery": recovery if is_kept else None,
            "findings": [*artifact.findings, found],
            "seconds": artifact.seconds + took,
        }
    )
