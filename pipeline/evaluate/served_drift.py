"""Drift with the engine's real kernels and flags: a healthy server can still talk garbage."""

import math
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.tokenizer import load_tokenizer, stop_ids
from pipeline.data.corpus import Corpus, Tokens
from pipeline.engines.client import Endpoint
from pipeline.errors import EnvironmentFailure
from pipeline.evaluate.drift_results import NEVER_STOPS
from pipeline.findings import Finding
from pipeline.recipe import Quality
from pipeline.record import Record
from pipeline.runtime.files import digest_of

T = TypeVar("T")

SCORED_TOKENS = 512
LEAST_STOP_PROBABILITY = 0.005


class Scored(Record):
    tokens: Tokens
    logprobs: list[float]  # of each token after the first
    best: Tokens  # the model's first choice at those positions


class Answer(Record):
    prompt: Tokens
    tokens: Tokens
    stopped: bool

    @property
    def degenerate(self) -> bool:
        """Its end is one short phrase, over and over."""
        tail = self.tokens[-48:]
        triples = list(zip(tail, tail[1:], tail[2:], strict=False))
        return len(tail) >= 16 and len(set(triples)) < len(triples) / 3


class Reference(Record):
    """What the tuned model does in transformers."""

    scored: list[Scored]
    answers: list[Answer]
    answer_tokens: int
    findings: list[Finding] = []


class ServedDrift(Record):
    top1: float
    perplexity_ratio: float
    answers: int
    stopped: int
    reference_stopped: int
    degenerate: int
    reference_degenerate: int


def record_reference(model: Path, corpus: Corpus, quality: Quality, compute: Compute) -> Reference:
    import torch

    from pipeline.evaluate.generate import generate, load_writer
    from pipeline.evaluate.logits import row_logits

    checkpoint = Checkpoint(model)
    stops = stop_ids(checkpoint, load_tokenizer(model, compute.trust_remote_code))
    rows, scored, chances = corpus.held_out[: quality.generations], [], []
    longest = checkpoint.config.get("max_position_embeddings", 2048)
    limit = min(quality.generation_tokens, longest // 2)
    prompts = [row.prompt[-min(quality.length, longest - limit) :] for row in rows]
    loaded = load_writer(model, prompts, limit, compute)
    for row in rows:
        tokens = row.tokens[: quality.length]
        logprobs = next(row_logits(loaded, [tokens])).float().log_softmax(-1)
        actual = logprobs.gather(1, torch.tensor(tokens[1:], device=logprobs.device)[:, None])[:, 0]
        kept = min(SCORED_TOKENS, len(tokens) - 1)
        best = logprobs.argmax(-1)[: kept - 1].tolist()
        scored.append(Scored(tokens=tokens[:kept], logprobs=actual[: kept - 1].tolist(), best=best))
        ends = [at for at in range(row.prompt_length, len(tokens)) if tokens[at] in stops]
        if row.is_chat and ends:
            chances.append(float(logprobs[ends[-1] - 1, stops].exp().sum()))
    findings = []
    if chances and (chance := statistics.median(chances)) < LEAST_STOP_PROBABILITY:
        message = f"After a finished answer, the median chance of a stop token is {chance:.2g}."
        findings.append(NEVER_STOPS.found(message, probability=chance, answers=len(chances)))

    answers = [
        Answer(prompt=prompt, tokens=tokens, stopped=tokens[-1] in stops)
        for prompt, tokens in zip(
            prompts, generate(loaded, prompts, limit, compute, stops=stops), strict=True
        )
    ]
    return Reference(scored=scored, answers=answers, answer_tokens=limit, findings=findings)


def _required(answer: T | None) -> T:
    if answer is None:
        raise EnvironmentFailure("The server gives no token ids or log-probabilities of a prompt.")
    return answer


def measure_served(endpoint: Endpoint, reference: Reference) -> ServedDrift:
    agreed, extra_loss, count = 0, 0.0, 0
    for row in (row for row in reference.scored if row.best):
        served = _required(endpoint.dialect.prompt_logprobs(endpoint, row.tokens))
        for token, logprob, best, seen in zip(
            row.tokens[1:], row.logprobs, row.best, served, strict=True
        ):
            agreed += seen.get(best) == max(seen.values())
            extra_loss += logprob - seen[token]
            count += 1

    def answer(asked: Answer) -> Answer:
        generated = endpoint.dialect.generate_tokens(
            endpoint, asked.prompt, reference.answer_tokens
        )
        tokens, stopped = _required(generated)
        return Answer(prompt=asked.prompt, tokens=tokens, stopped=stopped)

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(answer, reference.answers))

    def counts(of: Sequence[Answer]) -> tuple[int, int]:
        return sum(one.stopped for one in of), sum(one.degenerate for one in of)

    (stopped, looping), (should_stop, may_loop) = counts(answers), counts(reference.answers)
    return ServedDrift(
        top1=agreed / max(count, 1),
        perplexity_ratio=math.exp(min(extra_loss / max(count, 1), 100)),
        answers=len(answers),
        stopped=stopped,
        reference_stopped=should_stop,
        degenerate=looping,
        reference_degenerate=may_loop,
    )


def objections(served: ServedDrift, quality: Quality) -> list[str]:
    """Fewer tokens are scored here than in transformers, so each limit has room for chance."""
    reasons = []
    if served.top1 < quality.min_top1 - 0.05:
        reasons.append(f"in the engine, top-1 agreement is {served.top1:.1%}")
    if not served.perplexity_ratio <= math.exp(2 * quality.max_kl + 0.05):
        reasons.append(
            f"in the engine, perplexity is {served.perplexity_ratio:.3g} times the reference's"
        )
    slack = max(1.0, math.sqrt(served.answers))
    if served.stopped < served.reference_stopped - slack:
        reasons.append(
            f"{served.stopped} of {served.answers} answers stop, against the reference's "
            f"{served.reference_stopped}"
        )
    if served.degenerate > served.reference_degenerate + slack:
        reasons.append(
            f"{served.degenerate} of {served.answers} answers repeat themselves, against the "
            f"reference's {served.reference_degenerate}"
        )
    return reasons


@dataclass(frozen=True)
class DriftEvaluator:
    """The Evaluator that compares a server's tokens with the tuned model's in transformers."""

    reference: Reference
    name = "served-drift"
    result_type = ServedDrift

    def cache_key(self) -> object:
        return digest_of(self.reference)

    def evaluate(self, endpoint: Endpoint) -> ServedDrift:
        return measure_served(endpoint, self.reference)
