"""Drafting several tokens from every position of a batch's answers at once.

It computes what speculators' own forward pass does, as a test checks. That one puts all rows in one
sequence and drafts from prompt tokens too. A draft has one layer, so a prompt is only needed for
its keys and values, and skipping the rest saves most of the work.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from pipeline.draft.batches import Batch
from pipeline.draft.model import DRAFTED_TOKENS, Draft, token_ids
from pipeline.draft.results import Acceptance

STEP_WEIGHT = 0.9  # a later token counts only if the earlier ones were accepted


def _ahead(values: Tensor, columns: int) -> Tensor:
    """Each column's value from that many columns later, and zero past the end."""
    return torch.cat([values[:, columns:], torch.zeros_like(values[:, :columns])], 1)


def _prompt_cache(draft: Draft, tokens: Tensor, hidden: Tensor, positions: Tensor) -> DynamicCache:
    layer, cache = draft.layers[0], DynamicCache()
    attention = layer.self_attn
    embedded = layer.input_layernorm(draft.embed_tokens(tokens))
    inputs = torch.cat([embedded, layer.hidden_norm(hidden)], -1)
    keys, values = (
        project(inputs).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for project in (attention.k_proj, attention.v_proj)
    )
    _, keys = apply_rotary_pos_emb(keys[:, :1], keys, *draft.rotary_emb(keys, positions))
    cache.update(keys, values, 0)
    return cache


def unrolled_logits(draft: Draft, batch: Batch) -> Iterator[Tensor]:
    """For each drafted token, the logits in every answer column.

    From column i, drafted token number n (from 0) is the guess for the token in column i + n + 2.
    """
    start, columns, device = batch.answer_start, batch.tokens.shape[1], batch.tokens.device
    features = draft.input_norm(batch.features) if draft.input_norm else batch.features
    hidden, positions = draft.fc(features), torch.arange(columns, device=device)[None]
    prompt = slice(0, start)
    cache = _prompt_cache(
        draft, batch.tokens[:, 1 : start + 1], hidden[:, prompt], positions[:, prompt]
    )
    hidden, own = hidden[:, start:], positions[:, start:]
    visible = (positions <= own.T) & batch.is_real[:, None, None]
    itself = torch.eye(columns - start, dtype=torch.bool, device=device).expand(
        len(visible), 1, -1, -1
    )
    for step in range(DRAFTED_TOKENS):
        embedded = draft.embed_tokens(_ahead(batch.tokens[:, start:], step + 1))
        hidden = draft.layers[0](
            torch.cat([embedded, hidden], -1),
            attention_mask=visible,
            past_key_values=cache,
            position_embeddings=draft.rotary_emb(embedded, own + step),
        )
        normed = draft.norm(hidden)
        yield draft.lm_head(normed)
        hidden = normed if draft.config.norm_output else hidden
        visible = torch.cat([visible, itself], -1)  # a drafted token sees its own predecessors


def distillation_loss(draft: Draft, batch: Batch) -> Tensor:
    """Cross-entropy against the served model's predictions, as far as the draft has the tokens."""
    ids = token_ids(draft)
    columns = torch.searchsorted(ids, batch.likeliest).clamp(max=len(ids) - 1)
    # The prediction after an answer's last token is never drafted.
    counted = _ahead(batch.is_real[:, batch.answer_start :], 1)
    weights = batch.probabilities * (ids[columns] == batch.likeliest) * counted[..., None]
    losses = []
    for step, logits in enumerate(unrolled_logits(draft, batch)):
        guessed = logits.log_softmax(-1, dtype=torch.float32).gather(-1, _ahead(columns, step + 1))
        losses.append(-(STEP_WEIGHT**step) * (guessed * _ahead(weights, step + 1)).sum())
    return torch.stack(losses).sum() / counted.sum()


@torch.no_grad()
def accepted_runs(draft: Draft, batch: Batch) -> Iterator[int]:
    """How many drafted tokens are accepted in each step, as a server walks through each answer."""
    ids, start = token_ids(draft), batch.answer_start
    tokens, is_real = batch.tokens[:, start:], batch.is_real[:, start:]
    right = [
        (ids[logits.argmax(-1)] == _ahead(tokens, step + 2)) & _ahead(is_real, step + 2)
        for step, logits in enumerate(unrolled_logits(draft, batch))
    ]
    runs = torch.stack(right).long().cumprod(0).sum(0).tolist()
    for row, length in zip(runs, is_real.sum(1).tolist(), strict=True):
        at = 0
        while at + 2 < length:
            yield row[at]
            at += row[at] + 1


def acceptance_of(runs: Sequence[int]) -> Acceptance:
    shares = [sum(run > at for run in runs) / max(len(runs), 1) for at in range(DRAFTED_TOKENS)]
    return Acceptance(length=1 + sum(shares), by_position=shares)
