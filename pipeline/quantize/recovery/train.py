"""Training the student on the teacher's stored predictions, until its time is spent."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.quantize.recovery.settings import Settings
from pipeline.quantize.recovery.student import Student
from pipeline.quantize.recovery.teacher import ANSWER, PROMPT, Batch, chunks, divergence, logits_of
from pipeline.runtime import progress

WARM_UP_STEPS = 10
LEAST_STEPS = 2


@dataclass(frozen=True)
class HeldOutKl:
    all_tokens: float
    answers: float  # all tokens again, where no row has an answer

    def is_better_than(self, other: "HeldOutKl") -> bool:
        return self.all_tokens < other.all_tokens and self.answers < other.answers


@torch.no_grad()
def held_out_kl(student: Student, batches: Sequence[Batch]) -> HeldOutKl:
    figures = []
    for stored in batches:
        batch = stored.to(student.device)
        logits = logits_of(student.model, batch.tokens)
        figures += [divergence(logits[chunk], batch, chunk) for chunk in chunks(logits)]
    kl, kinds = torch.cat(figures).cpu(), torch.cat([batch.kinds for batch in batches])
    every, answers = kl[kinds >= PROMPT], kl[kinds == ANSWER]
    return HeldOutKl(float(every.mean()), float((answers if len(answers) else every).mean()))


def _backward(student: Student, batch: Batch, weights: Tensor) -> None:
    """The loss is taken a chunk at a time, since a batch's logits are large in 32 bits."""
    logits = logits_of(student.model, batch.tokens)
    gradient, by_position = torch.empty_like(logits), weights[batch.kinds.long()]
    for chunk in chunks(logits):
        part = logits[chunk].detach().requires_grad_()
        loss = (divergence(part, batch, chunk) * by_position[chunk]).sum()
        gradient[chunk] = torch.autograd.grad(loss, part)[0]
    logits.backward(gradient)


def _epochs(batches: Sequence[Batch]) -> Iterator[Batch]:
    chance = random.Random(0)
    while True:
        yield from chance.sample(batches, len(batches))


def _parameter_groups(student: Student, settings: Settings) -> list[dict[str, object]]:
    """Each with its peak rate."""
    groups = [
        ([one.log_factors for one in student.matrices.values()], settings.scale_rate),
        ([one.changes for one in student.norms.values()], settings.norm_rate),
    ]
    return [{"params": own, "peak": peak} for own, peak in groups if own]


def train(student: Student, batches: Sequence[Batch], seconds: float, settings: Settings) -> int:
    """The rates fall with the time or the epochs that are left. Gives the number of steps."""
    device, started, steps = student.device, time.monotonic(), 0
    optimizer = torch.optim.AdamW(
        _parameter_groups(student, settings),
        betas=(0.9, 0.95),
        eps=1e-12,  # the gradient of one group's scale can be below the usual 1e-8
        weight_decay=0.0,
        fused=True,
    )
    # Gradients this small vanish in float16, unless the loss is scaled up.
    scaler = torch.amp.GradScaler(device.type, enabled=student.model.dtype == torch.float16)
    by_kind = torch.tensor([0, settings.prompt_weight, 1, settings.general_weight], device=device)
    weights = by_kind / max(len(batch.kinds) for batch in batches)
    seconds, most_steps = max(seconds, 1e-3), settings.most_epochs * len(batches)

    for batch in _epochs(batches):
        spent = max((time.monotonic() - started) / seconds, steps / most_steps)
        if spent >= 1 and steps >= LEAST_STEPS:
            break
        steps += 1
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(steps / WARM_UP_STEPS, max(0.01, 1 - spent))
        _backward(student, batch.to(device), scaler.scale(weights))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        progress.advance(f"step {steps}, percent", round(100 * min(spent, 1)), 100)
    return steps
