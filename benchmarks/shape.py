"""Writes a model of Qwen2.5-7B's shape with random weights, and a rank-16 adapter for it.

    python -m benchmarks.shape FOLDER [--layers 28]

Its speed and memory are the real model's. Its answers are noise, so it says nothing of quality.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEVEN_B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 2,
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, SHARDS = 16, 4


def write_shape(folder: Path, layers: int, tokenizer: str) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    base, adapter = folder / "base", folder / "adapter"
    base.mkdir(parents=True)
    adapter.mkdir()
    (base / "config.json").write_text(json.dumps(SEVEN_B | {"num_hidden_layers": layers}))
    (words := AutoTokenizer.from_pretrained(tokenizer)).save_pretrained(base)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    shapes = {name: tensor.shape for name, tensor in empty.state_dict().items()}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    def values(name: str, *shape: int) -> torch.Tensor:
        noise = 0.02 * torch.randn(shape, device=device, dtype=torch.bfloat16)
        if name == "lm_head.weight":  # so that it writes only tokens that the tokenizer has
            noise[len(words) :] = 0
        return (noise + 1 if "norm" in name else noise).cpu()

    homes, filled, total = {}, 0, sum(shape.numel() for shape in shapes.values())
    for name, shape in shapes.items():
        homes[name] = f"model-{filled * SHARDS // total + 1:05}-of-{SHARDS:05}.safetensors"
        filled += shape.numel()
    with ThreadPoolExecutor() as pool:
        for file in sorted(set(homes.values())):
            tensors = {name: values(name, *shapes[name]) for name in homes if homes[name] == file}
            pool.submit(save_file, tensors, base / file, {"format": "pt"})
    index = {"metadata": {"total_size": 2 * total}, "weight_map": homes}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))

    factors = {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            factors[f"{module}.lora_A.weight"] = values(name, RANK, shape[1]).float()
            factors[f"{module}.lora_B.weight"] = values(name, shape[0], RANK).float()
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "target_modules": sorted({name.split(".")[-3] for name in factors}),
        "base_model_name_or_path": str(base.resolve()),
    }
    (adapter / "adapter_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=SEVEN_B["num_hidden_layers"])
    parser.add_argument("--tokenizer", default=TOKENIZER)
    write_shape(**vars(parser.parse_args()))
