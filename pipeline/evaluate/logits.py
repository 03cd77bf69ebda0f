"""Exact drift between two loaded models, in memory that doesn't grow with the tokens."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.loading import Model
from pipeline.checkpoint.tokenizer import Tokenizer
from pipeline.errors import BadInput
from pipeline.evaluate.drift_results import Drift, Drifts, WorstToken
from pipeline.evaluate.scored_rows import ScoredRow
from pipeline.runtime import progress

BATCH_TOKENS = 1024
CHUNK_TOKENS = 128
WORST_SHOWN = 5
# A token that the candidate rules out or garbles counts as this many nats, which keeps sums finite.
MAX_NATS = 100.0
BINS = np.geomspace(1e-9, MAX_NATS, 4096)  # 0.6% apart


def batches(rows: Sequence[ScoredRow]) -> list[list[ScoredRow]]:
    grouped: list[list[ScoredRow]] = []
    for row in sorted(rows, key=lambda row: len(row.tokens), reverse=True):
        if not grouped or (len(grouped[-1]) + 1) * len(grouped[-1][0].tokens) > BATCH_TOKENS:
            grouped.append([])
        grouped[-1].append(row)
    return grouped


def activation_bytes(model: Model, tokens: int) -> int:
    """GPU memory to leave free for a row of this length, beyond what a usual batch takes.

    The estimate is four 32-bit copies of an MLP's activations, as when they are quantized.
    """
    width = Config(model.config.to_dict()).get("intermediate_size", 0)
    return 16 * max(0, tokens - BATCH_TOKENS) * (width if isinstance(width, int) else max(width))


@torch.no_grad()
def row_logits(model: Model, batch: Sequence[ScoredRow]) -> Iterator[Tensor]:
    """Each row's predictions of its scored tokens. Padding comes last, so no token sees it."""
    width = max(len(row.tokens) for row in batch)
    padded = [row.tokens + row.tokens[-1:] * (width - len(row.tokens)) for row in batch]
    ids = torch.tensor(padded, device=model.get_input_embeddings().weight.device)
    unscored = min(row.first for row in batch) - 1
    options = {"logits_to_keep": width - unscored} if unscored else {}
    logits = model(input_ids=ids, use_cache=False, **options).logits
    return (
        logits[at, row.first - 1 - width : len(row.tokens) - 1 - width]
        for at, row in enumerate(batch)
    )


# For one token: the KL, the candidate's extra loss, and each model's first choice.
TOKEN_FIGURES = np.dtype([("kl", "f8"), ("extra_loss", "f8"), ("expected", "i8"), ("got", "i8")])


def _token_figures(tokens: list[int], reference: Tensor, candidate: Tensor) -> np.ndarray:
    figures = np.zeros(len(tokens), TOKEN_FIGURES)
    for start in range(0, len(tokens), CHUNK_TOKENS):
        chunk = slice(start, start + CHUNK_TOKENS)
        p = reference[chunk].float().log_softmax(-1)
        q = candidate[chunk].to(p).log_softmax(-1).nan_to_num_(-MAX_NATS, neginf=-MAX_NATS)
        actual = torch.tensor(tokens[chunk], device=p.device)[:, None]
        extra_loss = (p.gather(1, actual) - q.gather(1, actual))[:, 0]
        expected, got = p.argmax(-1), q.argmax(-1)
        kl = q.neg_().add_(p).mul_(p.exp_()).nan_to_num_(0.0).sum(-1).clamp(0, MAX_NATS)
        columns = {"kl": kl, "extra_loss": extra_loss, "expected": expected, "got": got}
        for name, column in columns.items():
            figures[name][chunk] = column.cpu().numpy()
    return figures


@dataclass
class _Tally:
    rows: list[tuple[float, int]] = field(default_factory=list)  # each row's KL sum and length
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(len(BINS), dtype=np.int64))
    agreed: int = 0
    extra_loss: float = 0.0
    worst: list[tuple[float, list[int], int, int]] = field(default_factory=list)

    def add(self, tokens: list[int], figures: np.ndarray) -> None:
        """`figures` are those of the last of `tokens`."""
        kl, first = figures["kl"], len(tokens) - len(figures)
        self.rows.append((float(kl.sum()), len(kl)))
        self.extra_loss += float(figures["extra_loss"].sum())
        self.agreed += int((figures["expected"] == figures["got"]).sum())
        np.add.at(self.histogram, np.searchsorted(BINS[:-1], kl), 1)
        for start in range(0, len(kl), CHUNK_TOKENS):
            at = start + int(kl[start : start + CHUNK_TOKENS].argmax())
            value, _, expected, got = figures[at].item()
            token = (value, tokens[: first + at][-12:], expected, got)
            distinct = {tuple(one[1]): one for one in [*self.worst, token]}  # rows share prompts
            self.worst = heapq.nlargest(WORST_SHOWN, distinct.values())

    def interval(self, mean: float) -> tuple[float, float] | None:
        """Tokens in a row are not independent, so the spread is taken over rows."""
        sums, lengths = np.array(self.rows).T
        if (count := len(sums)) < 2:
            return None
        error = np.std(sums - mean * lengths, ddof=1) / math.sqrt(count) / lengths.mean()
        reach = float(stats.t.ppf(0.975, count - 1) * error)
        return max(0.0, mean - reach), mean + reach

    def drift(self, tokenizer: Tokenizer | None) -> Drift:
        tokens = sum(length for _, length in self.rows)
        mean = sum(total for total, _ in self.rows) / tokens
        worst = [
            WorstToken(
                kl=kl,
                context=tokenizer.decode(context),
                expected=tokenizer.decode([expected]),
                got=tokenizer.decode([got]),
            )
            for kl, context, expected, got in self.worst
            if tokenizer is not None
        ]
        return Drift(
            kl_mean=mean,
            kl_interval=self.interval(mean),
            kl_p99=float(BINS[np.searchsorted(self.histogram.cumsum(), 0.99 * tokens)]),
            top1=self.agreed / tokens,
            perplexity_ratio=math.exp(min(self.extra_loss / tokens, MAX_NATS)),
            tokens=tokens,
            worst=worst,
        )


def compare_with_answers(
    reference: Model,
    candidate: Model,
    rows: Sequence[ScoredRow],
    label: str,
    tokenizer: Tokenizer | None = None,
) -> Drifts:
    """Drift on all scored tokens, and on the answers among them."""
    scored, answers = _Tally(), _Tally()
    for batch in progress.track(batches(rows), label):
        pairs = zip(batch, row_logits(reference, batch), row_logits(candidate, batch), strict=True)
        for row, ours, theirs in pairs:
            if ours.shape != theirs.shape:
                raise BadInput(
                    f"The vocabularies differ: {ours.shape[1]} tokens against {theirs.shape[1]}."
                )
            if ours.isnan().any():
                raise BadInput("The reference model's logits hold NaN. Run `tuneship check` on it.")
            figures = _token_figures(row.tokens[row.first :], ours, theirs)
            scored.add(row.tokens, figures)
            if row.answer_length:
                answers.add(row.tokens, figures[-row.answer_length :])
    return Drifts(
        held_out=scored.drift(tokenizer), answers=answers.drift(tokenizer) if answers.rows else None
    )


def compare(
    reference: Model,
    candidate: Model,
    rows: Sequence[ScoredRow | list[int]],
    label: str,
    tokenizer: Tokenizer | None = None,
) -> Drift:
    """Drift on all scored tokens. A plain list of tokens is scored whole."""
    scored = [row if isinstance(row, ScoredRow) else ScoredRow(tokens=row) for row in rows]
    return compare_with_answers(reference, candidate, scored, label, tokenizer).held_out
