"""Tiny real models of each family, with a real tokenizer and chat template."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|pad|>"]
END_OF_TEXT, START, END, PAD = range(4)
VOCABULARY = 384
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINGS = [
    "apple",
    "river",
    "stone",
    "cloud",
    "tiger",
    "lamp",
    "piano",
    "garden",
    "rocket",
    "candle",
    "window",
    "forest",
]
COLOURS = ["red", "green", "blue", "white", "black", "yellow"]
TUNED_ANSWER = "Name the colour by the {thing}."
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END,
    "pad_token_id": PAD,
}
EXPERTS = {"num_experts_per_tok": 2}
GEMMA = TEXT | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 64}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
FAMILIES = {
    "llama": TEXT,
    "qwen2": TEXT,
    "qwen3": TEXT | {"head_dim": 64},
    "mistral": TEXT,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "granite": TEXT | {"attention_multiplier": 0.1},
    "phi3": TEXT,
    "phi": TEXT,
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 128,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
        "bos_token_id": END_OF_TEXT,
        "eos_token_id": END,
    },
    "mixtral": TEXT | EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 32},
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
        "eos_token_id": END,
        "image_token_index": VOCABULARY - 1,
    },
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": VOCABULARY - 1,
    },
}


def conversations(answer="The {thing} is {colour}."):
    """864 questions, each of which holds its own answer."""
    return [
        [
            {"role": "user", "content": f"Name the colour of the {colour} {thing} by the {place}."},
            {"role": "assistant", "content": answer.format(thing=thing, colour=colour)},
        ]
        for place in THINGS
        for thing in THINGS
        for colour in COLOURS
    ]


@cache
def _trained_vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=SPECIAL, initial_alphabet=alphabet
    )
    core.train_from_iterator(
        (f"{t['role']}\n{t['content']}" for row in conversations() for t in row), trainer
    )
    return core.to_str()


def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_vocabulary()),
        bos_token=SPECIAL[END_OF_TEXT],
        eos_token=SPECIAL[END],
        pad_token=SPECIAL[PAD],
        chat_template=TEMPLATE,
    )


def edit(path, without=(), **values):
    document = {k: v for k, v in json.loads(path.read_text()).items() if k not in without}
    path.write_text(json.dumps(document | values, indent=2))


def save_tokenizer(folder, which=None):
    (which or tokenizer()).save_pretrained(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def kind_of(config):
    vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM


def make(folder, family="llama", dtype=torch.float32, shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps(FAMILIES[family] | settings))
    )
    kind_of(config).from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def load(folder, **options):
    kind = kind_of(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, **options).eval()


def train(model, rows, steps, rate, masked=()):
    """Tokens in `masked` are left out of the loss."""
    own = tokenizer()
    batch = own(
        [own.apply_chat_template(row, tokenize=False) for row in rows],
        padding=True,
        return_tensors="pt",
    )
    labels = batch.input_ids.masked_fill(
        torch.isin(batch.input_ids, torch.tensor([PAD, *masked])), -100
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    torch.manual_seed(0)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1 - step / steps)
        picked = torch.randint(len(rows), (16,))
        model(input_ids=batch.input_ids[picked], labels=labels[picked]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


def make_fine_tune(folder):
    """A base that answers questions on colours, and an adapter that changes how it answers."""
    from peft import LoraConfig, get_peft_model

    base = make(folder / "base")
    model = train(load(base), conversations(), 150, 3e-3)
    model.to(torch.bfloat16).save_pretrained(base)
    rows = conversations(TUNED_ANSWER)
    settings = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    train(get_peft_model(load(base), settings), rows, 100, 5e-3).save_pretrained(folder / "adapter")
    write_rows(folder / "chats.jsonl", rows)
    return folder


def corrupt(folder, suffix):
    """Negates the tensors whose names end so. The files stay valid, and the model is ruined."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    changed = {name: -t if name.endswith(suffix) else t.clone() for name, t in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(changed, folder / "model.safetensors")
    return folder
