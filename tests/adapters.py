"""Adapters made by peft itself, with the logits that each gives unmerged."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests import tiny

TOKENS = torch.arange(4, 304, 5).reshape(2, 30)
WEIGHTS = "adapter_model.safetensors"


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def disturb(model, seed=1):
    """Stands for training: every trainable tensor moves."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.03 * torch.randn_like(parameter))
    return model


def adapt(base, folder, vocabulary=None, seed=1, save=None, **settings):
    """Save an adapter for `base`, and return the live peft model."""
    model = tiny.load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    tuned = disturb(get_peft_model(model, config), seed)
    tuned.save_pretrained(folder, **(save or {}))
    return tuned


def rewrite(folder, change):
    """Replace the adapter's tensors with `change(tensors)`."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file({k: t.contiguous() for k, t in change(tensors).items()}, folder / WEIGHTS)


def rename(folder, old, new):
    rewrite(folder, lambda tensors: {k.replace(old, new, 1): t for k, t in tensors.items()})
