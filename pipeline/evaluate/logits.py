"""Exact drift between two loaded models, in memory that doesn't grow with the tokens."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from pipeline.checkpoint.loading import Model
from pipeline.checkpoint.tokenizer import Tokenizer
from pipeline.errors import BadInput
from pipeline.evaluate.drift_results import Drift, WorstToken
from pipeline.runtime import progress

BATCH_TOKENS = 1024
CHUNK_TOKENS = 128
WORST_SHOWN = 5
# A token that the candidate rules out or garbles counts as this many nats, which keeps sums finite.
MAX_NATS = 100.0
BINS = np.geomspace(1e-9, MAX_NATS, 4096)  # 0.6% apart


def batches(rows: list[list[int]]) -> list[list[list[int]]]:
    grouped: list[list[list[int]]] = []
    for row in sorted(rows, key=len, reverse=True):
        if not grouped or (len(grouped[-1]) + 1) * len(grouped[-1][0]) > BATCH_TOKENS:
            grouped.append([])
        grouped[-1].append(row)
    return grouped


@torch.no_grad()
def row_logits(model: Model, batch: list[list[int]]) -> Iterator[Tensor]:
    """Each row's predictions of its own next tokens. Padding comes last, so no token sees it."""
    width = max(map(len, batch))
    padded = [row + row[-1:] * (width - len(row)) for row in batch]
    ids = torch.tensor(padded, device=model.get_input_embeddings().weight.device)
    logits = model(input_ids=ids, use_cache=False).logits
    return (logits[at, : len(row) - 1] for at, row in enumerate(batch))


@dataclass
class _Tally:
    rows: list[tuple[float, int]] = field(default_factory=list)  # each row's KL sum and length
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(len(BINS), dtype=np.int64))
    agreed: int = 0
    extra_loss: float = 0.0
    worst: list[tuple[float, list[int], int, int]] = field(default_factory=list)

    def add(self, row: list[int], reference: Tensor, candidate: Tensor) -> None:
        total = 0.0
        for start in range(0, len(reference), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            p = reference[chunk].float().log_softmax(-1)
            q = candidate[chunk].to(p).log_softmax(-1).nan_to_num_(-MAX_NATS, neginf=-MAX_NATS)
            actual = torch.tensor(row[1:][chunk], device=p.device)[:, None]
            self.extra_loss += float((p.gather(1, actual) - q.gather(1, actual)).sum())
            ours, theirs = p.argmax(-1), q.argmax(-1)
            self.agreed += int((ours == theirs).sum())
            terms = q.neg_().add_(p).mul_(p.exp_()).nan_to_num_(0.0)
            kl = terms.sum(-1).clamp(0, MAX_NATS).cpu().numpy()
            total += float(kl.sum())
            np.add.at(self.histogram, np.searchsorted(BINS[:-1], kl), 1)
            at = int(kl.argmax())
            context = row[: start + at + 1][-12:]
            entry = (float(kl[at]), context, int(ours[at]), int(theirs[at]))
            distinct = {tuple(one[1]): one for one in [*self.worst, entry]}  # rows share prompts
            self.worst = heapq.nlargest(WORST_SHOWN, distinct.values())
        self.rows.append((total, len(reference)))

    def interval(self, mean: float) -> tuple[float, float] | None:
        """Tokens in a row are not independent, so the spread is taken over rows."""
        sums, lengths = np.array(self.rows).T
        if (count := len(sums)) < 2:
            return None
        error = np.std(sums - mean * lengths, ddof=1) / math.sqrt(count) / lengths.mean()
        reach = float(stats.t.ppf(0.975, count - 1) * error)
        return max(0.0, mean - reach), mean + reach


def compare(
    reference: Model,
    candidate: Model,
    rows: list[list[int]],
    label: str,
    tokenizer: Tokenizer | None = None,
) -> Drift:
    tally = _Tally()
    for batch in progress.track(batches(rows), label):
        pairs = zip(batch, row_logits(reference, batch), row_logits(candidate, batch), strict=True)
        for row, ours, theirs in pairs:
            if ours.shape != theirs.shape:
                raise BadInput(
                    f"The vocabularies differ: {ours.shape[1]} tokens against {theirs.shape[1]}."
                )
            if ours.isnan().any():
                raise BadInput("The reference model's logits hold NaN. Run `tuneship check` on it.")
            tally.add(row, ours, theirs)
    tokens = sum(length for _, length in tally.rows)
    mean = sum(total for total, _ in tally.rows) / tokens
    worst = [
        WorstToken(
            kl=kl,
            context=tokenizer.decode(context),
            expected=tokenizer.decode([ours]),
            got=tokenizer.decode([theirs]),
        )
        for kl, context, ours, theirs in tally.worst
        if tokenizer is not None
    ]
    return Drift(
        kl_mean=mean,
        kl_interval=tally.interval(mean),
        kl_p99=float(BINS[np.searchsorted(tally.histogram.cumsum(), 0.99 * tokens)]),
        top1=tally.agreed / tokens,
        perplexity_ratio=math.exp(min(tally.extra_loss / tokens, MAX_NATS)),
        tokens=tokens,
        worst=worst,
    )
