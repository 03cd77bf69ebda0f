"""Gives a small Llama the size and cost of a larger one, without changing what it computes.

    python -m benchmarks.widen MODEL OUT [--times 2] [--adapter ADAPTER ADAPTER_OUT]

Random weights can't show what depends on a model's answers, such as the gain from a draft. This
repeats every unit of the residual stream, every query head and every MLP unit, and divides each
weight that reads a repeated unit by the number of repeats. The KV cache keeps its size.
SmolLM2-1.7B at twice the width has 6.4B parameters. A LoRA adapter of MODEL is widened to match.
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from pipeline.checkpoint import values
from pipeline.checkpoint.folder import CONFIG, SINGLE, Checkpoint, copy_into
from pipeline.checkpoint.source import fetch_model
from pipeline.checkpoint.tensors import create_shard
from pipeline.runtime.files import write_json

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _wide_outputs(module: str, weight: Tensor, times: int, head_size: int) -> Tensor:
    if module == "q_proj":  # each head beside its copies, so that it still reads its own KV head
        return weight.unflatten(0, (-1, head_size)).repeat_interleave(times, 0).flatten(0, 1)
    return weight if module in ("k_proj", "v_proj", "lm_head") else torch.cat([weight] * times)


def _wide_inputs(module: str, weight: Tensor, times: int, head_size: int) -> Tensor:
    copies = (weight / times).unflatten(
        1, (-1, head_size if module == "o_proj" else weight.shape[1])
    )
    return torch.cat([copies] * times, 2).flatten(1)


def widen(source: Path, out: Path, times: int) -> None:
    model = Checkpoint(source)
    config, head_size = model.json(CONFIG), model.config.head_dim
    assert config["model_type"] == "llama" and head_size, "Only a Llama can be widened."

    def wide(name: str, weight: Tensor) -> Tensor:
        if name == EMBEDDINGS or weight.ndim == 1:
            return torch.cat([weight] * times, -1)
        module = name.split(".")[-2]
        return _wide_outputs(
            module, _wide_inputs(module, weight, times, head_size), times, head_size
        )

    slots = {HEAD: model.tensors[EMBEDDINGS]} | model.tensors
    kinds = {
        name: (slot.dtype, tuple(wide(name, torch.empty(slot.shape, device="meta")).shape))
        for name, slot in slots.items()
    }
    out.mkdir(parents=True)
    copy_into(out, [path for path in model.side_files if path.name != CONFIG])
    written = create_shard(out / SINGLE, kinds)

    def write(name: str) -> None:
        values.write(written[name], wide(name, values.read(slots[name])))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, slots))
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads")
    config |= {name: times * config[name] for name in sizes}
    write_json(out / CONFIG, config | {"head_dim": head_size, "tie_word_embeddings": False})
    print(f"{sum(math.prod(shape) for _, shape in kinds.values()) / 1e9:.2f}B parameters")


def widen_adapter(model: Path, adapter: Path, out: Path, times: int) -> None:
    """For a plain LoRA adapter on the linear layers of `model`."""
    head_size, factors = Checkpoint(model).config.head_dim, {}
    assert head_size
    for name, weight in load_file(adapter / ADAPTER_WEIGHTS).items():
        *_, module, factor, _ = name.split(".")
        wide = {"lora_A": _wide_inputs, "lora_B": _wide_outputs}[factor]
        factors[name] = wide(module, weight, times, head_size)
    out.mkdir(parents=True)
    copy_into(out, [adapter / ADAPTER_CONFIG])
    values.write_shard(out / ADAPTER_WEIGHTS, factors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hub")
    parser.add_argument("out", type=Path)
    parser.add_argument("--times", type=int, default=2)
    parser.add_argument("--adapter", type=Path, nargs=2, metavar=("ADAPTER", "ADAPTER_OUT"))
    given = parser.parse_args()
    folder = fetch_model(given.model).folder
    widen(folder, given.out, given.times)
    if given.adapter:
        widen_adapter(folder, *given.adapter, given.times)
