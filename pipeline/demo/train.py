"""Trains the demo's adapter: `python -m pipeline.demo.train FOLDER`."""

import random
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from pipeline.data.corpus import render
from pipeline.data.rows import Example
from pipeline.demo.data import BASE, conversations

STEPS, BATCH, RATE = 80, 4, 3e-3
UNSCORED = -100


def train(out: Path) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], RATE)
    chosen = random.Random(0).sample(conversations(), STEPS * BATCH)
    rows = [render(Example(tuple(turns)), tokenizer) for turns in chosen]
    for step in range(STEPS):
        batch = rows[step * BATCH : (step + 1) * BATCH]
        ids = torch.zeros(BATCH, max(len(row.tokens) for row in batch), dtype=torch.long)
        labels = torch.full_like(ids, UNSCORED)
        for at, row in enumerate(batch):
            answer = slice(row.prompt_length, len(row.tokens))
            ids[at, : len(row.tokens)] = torch.tensor(row.tokens)
            labels[at, answer] = ids[at, answer]
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 5, 1 - step / STEPS)
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1} of {STEPS}: loss {loss.item():.3f}")
    model.to(torch.bfloat16).save_pretrained(out)
    (out / "README.md").unlink(missing_ok=True)  # peft's empty model card


if __name__ == "__main__":
    train(Path(sys.argv[1]))
