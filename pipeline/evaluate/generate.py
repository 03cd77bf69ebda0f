"""Batched decoding that ignores the model's own generation config."""

from collections.abc import Sequence
from pathlib import Path

import torch

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.config import Config
from pipeline.checkpoint.loading import WORKSPACE_BYTES, Model, load_model, place, room
from pipeline.evaluate.logits import activation_bytes
from pipeline.runtime import progress
from pipeline.runtime.hardware import GIB

BATCH_ROWS = 512
PROMPT_TOKENS = 2**13  # in one batch, which bounds the first step's activations
CPU_CACHE_BYTES, GPU_CACHE_BYTES = 2 * GIB, 6 * GIB


def _token_bytes(model: Model) -> int:
    """Bytes of KV cache for one token, which vary tenfold among models of the same size."""
    config = Config(model.config.to_dict())
    heads = config.get("num_hidden_layers", 32) * (config.kv_heads or 32)
    return int(2 * heads * (config.head_dim or 128) * model.dtype.itemsize)


def load_writer(folder: Path, prompts: list[list[int]], limit: int, compute: Compute) -> Model:
    """Load a model for `generate`, leaving room on the GPU for the KV cache.

    Offloaded layers are copied in at every step of every batch. So on a small GPU it is quicker to
    offload more of them, and run fewer and larger batches.
    """
    model, width = load_model(folder, compute), max(map(len, prompts))
    cache = min(GPU_CACHE_BYTES, len(prompts) * (width + limit) * _token_bytes(model))
    return place(model, compute, reserve=cache + activation_bytes(model, width) + GIB // 4)


@torch.no_grad()
def _decode(
    model: Model,
    prompts: list[list[int]],
    limit: int,
    sample: bool,
    stops: Sequence[int],
    banned: Sequence[int],
    known: int | None,
) -> list[list[int]]:
    device, width = model.get_input_embeddings().weight.device, max(map(len, prompts))
    ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
    answers: list[list[int]] = [[] for _ in prompts]
    cache = None
    for _ in progress.track(range(limit), "writing"):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        cache, logits = output.past_key_values, output.logits[:, -1, :known].float()
        logits[:, [token for token in banned if token < logits.shape[1]]] = -torch.inf
        ids = torch.multinomial(logits.softmax(-1), 1) if sample else logits.argmax(-1, True)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        for answer, token in zip(answers, ids[:, 0].tolist(), strict=True):
            if not answer or answer[-1] not in stops:
                answer.append(token)
        if all(answer[-1] in stops for answer in answers):
            break
    return answers


def generate(
    model: Model,
    prompts: list[list[int]],
    limit: int,
    compute: Compute,
    *,
    sample: bool = False,
    stops: Sequence[int] = (),
    banned: Sequence[int] = (),
    known: int | None = None,
) -> list[list[int]]:
    """Up to `limit` new tokens for each prompt, ending with a stop token if one was reached.

    No id in `banned` is generated, nor any from `known` upwards.
    """
    on_gpu = model.get_input_embeddings().weight.is_cuda
    spare = min(GPU_CACHE_BYTES, room(compute) - WORKSPACE_BYTES) if on_gpu else CPU_CACHE_BYTES
    width = max(map(len, prompts))
    fitting = spare // (_token_bytes(model) * (width + limit))
    size = max(1, min(fitting, BATCH_ROWS, PROMPT_TOKENS // width))
    return [
        answer
        for at in range(0, len(prompts), size)
        for answer in _decode(model, prompts[at : at + size], limit, sample, stops, banned, known)
    ]
