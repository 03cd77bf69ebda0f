"""Adapters in mlx-lm's layout give the weights that its fuse formulas give."""

import json

import pytest
import torch
from safetensors.torch import save_file

from pipeline.errors import BadInput
from pipeline.merge import merge
from tests import families, tiny
from tests.adapters import logits
from tests.merge.merged import assert_merges_to

SCALE = 3.0
Q = "model.layers.1.self_attn.q_proj"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save(folder, base, tensors, **changes):
    folder.mkdir()
    settings = {"model": str(base), "fine_tune_type": "lora", "num_layers": 1, "iters": 100}
    settings["lora_parameters"] = {"rank": 4, "scale": SCALE, "dropout": 0.0}
    (folder / "adapter_config.json").write_text(json.dumps(settings | changes))
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        save_file(tensors, folder / name)
    return folder


def train(name, matrix):
    """Update `matrix`, given as [inputs, outputs], and return the factors."""
    a, b = 0.05 * torch.randn(len(matrix), 4), 0.05 * torch.randn(4, matrix.shape[1])
    matrix += SCALE * a @ b
    return {f"{name}.lora_a": a, f"{name}.lora_b": b}


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_linear_layers(kind, llama, tmp_path):
    model, tensors = tiny.load(llama).requires_grad_(False), {}
    for name in (Q, "model.layers.1.mlp.up_proj"):
        weight = model.get_submodule(name).weight
        tensors |= train(name, weight.T)
        if kind == "dora":
            tensors[f"{name}.m"] = magnitude = 0.2 + 0.1 * torch.rand(len(weight))
            weight *= (magnitude / weight.norm(dim=1))[:, None]
    adapter = save(tmp_path / "adapter", llama, tensors, fine_tune_type=kind)
    assert not assert_merges_to(logits(model), adapter, None)


def test_a_tied_embedding_adapts_the_head_too(tmp_path):
    base = tiny.make(tmp_path / "base", tie_word_embeddings=True)
    model = tiny.load(base).requires_grad_(False)
    tensors = train("model.embed_tokens", model.get_input_embeddings().weight)
    assert not assert_merges_to(logits(model), save(tmp_path / "adapter", base, tensors), base)


@pytest.mark.parametrize(
    ("family", "layer", "mlp"),
    [
        ("mixtral", "model.layers.1", "block_sparse_moe"),
        ("qwen3_5_moe", "language_model.model.layers.1", "mlp"),
    ],
)
def test_stacked_experts(family, layer, mlp, tmp_path):
    maker = families if family in families.FAMILIES else tiny
    base = maker.make(tmp_path / "base", family, dtype=torch.float32)
    model = tiny.load(base).requires_grad_(False)
    block = model.get_decoder().layers[1]
    tensors = train(f"{layer}.self_attn.q_proj", block.self_attn.q_proj.weight.T)
    tensors |= train(f"{layer}.{mlp}.gate", block.mlp.gate.weight.T)
    up = block.mlp.experts.gate_up_proj.chunk(2, dim=1)[1]
    for name, stack in (("up_proj", up), ("down_proj", block.mlp.experts.down_proj)):
        experts, outputs, inputs = stack.shape
        a, b = 0.05 * torch.randn(experts, 4, inputs), 0.05 * torch.randn(experts, outputs, 4)
        stack += SCALE * b @ a
        prefix = f"{layer}.{mlp}.switch_mlp.{name}"
        tensors |= {f"{prefix}.lora_a": a, f"{prefix}.lora_b": b}
    assert_merges_to(logits(model), save(tmp_path / "adapter", base, tensors), base)


@pytest.mark.parametrize(
    ("changes", "extra", "cause"),
    [
        ({"fine_tune_type": "full"}, {}, "mlx_lm.fuse"),
        ({"lora_parameters": {"rank": 4}}, {}, "rank and scale"),
        ({"lora_parameters": {"rank": 8, "scale": 2}}, {}, "rank 4 in the file"),
        ({"model": "mlx-community/Qwen3-8B-4bit"}, {}, "16-bit"),
        ({}, {"model.norm.weight": torch.ones(128)}, "model.norm.weight is not a LoRA factor"),
    ],
)
def test_refusals(changes, extra, cause, llama, tmp_path):
    adapter = save(tmp_path / "adapter", llama, train(Q, torch.zeros(128, 128)) | extra, **changes)
    with pytest.raises(BadInput, match=cause):
        merge([adapter], tmp_path / "out")
