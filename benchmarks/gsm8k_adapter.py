"""Trains the LoRA adapter that the benchmarks on a real model use.

    python -m benchmarks.gsm8k_adapter BASE ROWS OUT

It is one epoch over ROWS, at rank 16 on every linear layer, with the loss on the answers.
"""

import argparse
import random
from pathlib import Path

import peft
import torch
from transformers import get_linear_schedule_with_warmup

from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.loading import device_for, load_model
from pipeline.checkpoint.source import fetch_model
from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.corpus import Row, rendered
from pipeline.data.reading import read_examples

BATCH_ROWS, LEARNING_RATE, IGNORED = 48, 3e-4, -100


def tensors(rows: list[Row], device: torch.device) -> dict[str, torch.Tensor]:
    ids = torch.zeros(len(rows), max(len(row.tokens) for row in rows), dtype=torch.long)
    labels = torch.full_like(ids, IGNORED)
    for at, row in enumerate(rows):
        answer = slice(row.prompt_length, len(row.tokens))
        ids[at, : len(row.tokens)] = torch.tensor(row.tokens)
        labels[at, answer] = ids[at, answer]
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def train(base: Path, data: Path, out: Path) -> None:
    torch.manual_seed(0)
    rows = sorted(rendered(read_examples(data), load_tokenizer(base)), key=lambda r: len(r.tokens))
    batches = [rows[at : at + BATCH_ROWS] for at in range(0, len(rows), BATCH_ROWS)]
    random.Random(0).shuffle(batches)
    device = device_for(Compute())
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_model(base, Compute()).to(device), lora).train()
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 15, len(batches))
    for step, batch in enumerate(batches):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(**tensors(batch, device), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 25 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("rows", type=Path)
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    train(fetch_model(given.base).folder, given.rows, given.out)
