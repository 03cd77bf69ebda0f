"""Gives a small Llama the size and cost of a larger one, without changing what it computes.

    python -m benchmarks.widen MODEL OUT [--times 2]

Random weights can't show what depends on a model's answers, such as the gain from a draft. This
repeats every unit of the residual stream, every query head and every MLP unit, and divides each
weight that reads a repeated unit by the number of repeats. The KV cache keeps its size.
SmolLM2-1.7B at twice the width has 6.4B parameters.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from pipeline.checkpoint import values
from pipeline.checkpoint.folder import CONFIG, SINGLE, Checkpoint, copy_into
from pipeline.runtime.files import write_json

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def widen(source: Path, out: Path, times: int) -> None:
    model = Checkpoint(source)
    config, head_size = model.json(CONFIG), model.config.head_dim
    assert config["model_type"] == "llama" and head_size, "Only a Llama can be widened."
    heads = torch.arange(config["num_attention_heads"] * head_size).view(-1, head_size)
    # For each unit of the wide model, the small model's unit that it repeats.
    stream = torch.arange(config["hidden_size"]).repeat(times)
    mlp = torch.arange(config["intermediate_size"]).repeat(times)
    queries = heads.repeat_interleave(times, 0).flatten()  # so each still reads its own KV head
    everything = slice(None)
    outputs_and_inputs = {
        "q_proj": (queries, stream),
        "k_proj": (everything, stream),
        "v_proj": (everything, stream),
        "o_proj": (stream, queries),
        "gate_proj": (mlp, stream),
        "up_proj": (mlp, stream),
        "down_proj": (stream, mlp),
        "lm_head": (everything, stream),
    }

    def wide(name: str, weight: Tensor) -> Tensor:
        if not (units := outputs_and_inputs.get(name.split(".")[-2])):
            return weight[..., stream]  # the embeddings, or a norm
        return (weight[units[0]] / times).index_select(1, units[1])

    slots = {HEAD: model.tensors[EMBEDDINGS]} | model.tensors
    out.mkdir(parents=True)
    copy_into(out, [path for path in model.side_files if path.name != CONFIG])
    tensors = {name: wide(name, values.read(slot)).contiguous() for name, slot in slots.items()}
    save_file(tensors, out / SINGLE, {"format": "pt"})
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads")
    config |= {name: times * config[name] for name in sizes}
    write_json(out / CONFIG, config | {"head_dim": head_size, "tie_word_embeddings": False})
    print(f"{sum(one.numel() for one in tensors.values()) / 1e9:.2f}B parameters")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--times", type=int, default=2)
    given = parser.parse_args()
    widen(given.model, given.out, given.times)
