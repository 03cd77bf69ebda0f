"""Training batches: the served model's hidden states and predictions for a few answers.

They take 24 KiB a token for a 7B, so they are computed as training goes, and only a buffer of
fixed size is kept.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor

from pipeline.checkpoint.loading import Model, decoder_layers
from pipeline.draft.results import AnsweredPrompt

KEPT_PREDICTIONS = 32  # the likeliest tokens at a position, which hold nearly all its probability
SORTED_TOGETHER, SIMILAR_ANSWERS = 2048, 128
REPEATS = 3  # a batch costs the served model about twice what a training step costs the draft


@dataclass(frozen=True)
class Batch:
    """Prompts are padded on the left and answers on the right, so all answers start together.

    The last prompt token counts as the answer's first column, since it predicts the first token.
    """

    tokens: Tensor  # [rows, columns]
    is_real: Tensor  # False for padding
    features: Tensor  # [rows, columns, 3 * hidden]: the inputs of three decoder layers
    likeliest: Tensor  # [rows, answer columns, KEPT_PREDICTIONS]: token ids
    probabilities: Tensor

    @property
    def answer_start(self) -> int:
        return self.tokens.shape[1] - self.likeliest.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: one.to(device) for name, one in self.tensors.items()})


def similar_groups(
    rows: Sequence[AnsweredPrompt], max_tokens: int
) -> Iterator[list[AnsweredPrompt]]:
    """Groups of at most `max_tokens`, padding included, with rows of similar lengths."""
    by_answer = sorted(rows, key=lambda row: len(row.answer))
    for at in range(0, len(by_answer), SIMILAR_ANSWERS):
        similar = by_answer[at : at + SIMILAR_ANSWERS]
        group: list[AnsweredPrompt] = []
        for row in sorted(similar, key=lambda row: len(row.prompt)):
            width = len(row.prompt) + max(len(one.answer) for one in (*group, row))
            if group and (len(group) + 1) * width > max_tokens:
                yield group
                group = []
            group.append(row)
        yield group


def shuffled_groups(
    rows: Sequence[AnsweredPrompt], max_tokens: int, chance: random.Random
) -> Iterator[list[AnsweredPrompt]]:
    """Passes over the rows, without end."""
    while True:
        order = chance.sample(rows, len(rows))
        for at in range(0, len(order), SORTED_TOGETHER):
            groups = list(similar_groups(order[at : at + SORTED_TOGETHER], max_tokens))
            yield from chance.sample(groups, len(groups))


@torch.no_grad()
def make_batch(model: Model, layer_ids: Sequence[int], rows: Sequence[AnsweredPrompt]) -> Batch:
    asked, answered = max(len(row.prompt) for row in rows), max(len(row.answer) for row in rows)
    padded = [
        [-1] * (asked - len(row.prompt))
        + row.prompt
        + row.answer
        + [-1] * (answered - len(row.answer))
        for row in rows
    ]
    tokens = torch.tensor(padded, device=model.get_input_embeddings().weight.device)
    is_real, tokens, inputs = tokens >= 0, tokens.clamp(min=0), list[Tensor]()

    def keep_input(_: object, args: Any, kwargs: Any) -> None:
        inputs.append(args[0] if args else kwargs["hidden_states"])

    layers = decoder_layers(model)
    hooks = [layers[at].register_forward_pre_hook(keep_input, with_kwargs=True) for at in layer_ids]
    try:
        logits = model(
            input_ids=tokens,
            attention_mask=is_real.long(),
            position_ids=(is_real.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=answered + 1,
            use_cache=False,
        ).logits[:, -answered - 1 :]
    finally:
        for hook in hooks:
            hook.remove()
    top, likeliest = logits.topk(min(KEPT_PREDICTIONS, logits.shape[-1]))
    features = torch.cat(inputs, -1).masked_fill_(~is_real[..., None], 0)
    return Batch(tokens, is_real, features, likeliest, top.float().softmax(-1).nan_to_num(0))


def replayed(
    batches: Iterator[Batch], max_bytes: int, home: torch.device, chance: random.Random
) -> Iterator[Batch]:
    """Each new batch, with others from a buffer on `home` between, so that each serves REPEATS."""
    buffer: list[Batch] = []
    for step in count():
        if step % REPEATS == 0:
            yield (batch := next(batches))
            buffer.append(batch.to(home))
            while sum(one.features.nbytes for one in buffer) > max_bytes and len(buffer) > 1:
                buffer.pop(0)
        else:
            yield chance.choice(buffer).to(batch.tokens.device)
