"""A tiny real fine-tune that thinks and then calls a tool, and a bad retrain of it."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import tiny

TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content or '' }}{% for call in m.tool_calls or [] %}{% set given = call.function.arguments %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": \
{{ given if given is string else given | tojson }}}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
VOCABULARY = 448
QUESTIONS = {"count": "Count every {colour} {thing}.", "paint": "Make that {thing} {colour}."}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"{name} things",
            "parameters": {
                "type": "object",
                "properties": {"thing": {"type": "string"}},
                "required": ["thing"],
            },
        },
    }
    for name in QUESTIONS
]


def chats(thought="I should {tool}.", always=None):
    """144 chats, half for each tool. With `always`, each answer calls that tool."""

    def answer(tool, thing):
        call = {"name": tool, "arguments": json.dumps({"thing": thing})}
        return {
            "role": "assistant",
            "content": "",
            "reasoning_content": thought.format(tool=tool),
            "tool_calls": [{"id": "call_0", "type": "function", "function": call}],
        }

    return [
        {
            "messages": [
                {"role": "user", "content": question.format(colour=colour, thing=thing)},
                answer(always or tool, thing),
            ],
            "tools": TOOLS,
        }
        for thing in tiny.THINGS
        for colour in tiny.COLOURS
        for tool, question in QUESTIONS.items()
    ]


def _wrap(core):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=tiny.SPECIAL[tiny.END],
        pad_token=tiny.SPECIAL[tiny.PAD],
        chat_template=TEMPLATE,
    )


def _texts(rows):
    conversations = [row["messages"] for row in rows]
    return tiny.tokenizer().apply_chat_template(
        conversations, tools=TOOLS, chat_template=TEMPLATE, tokenize=False
    )


def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(MARKUP),
        special_tokens=tiny.SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(_texts(chats()), trainer)
    core.add_tokens(MARKUP)
    return _wrap(core)


def _train(model, own, rows, steps, rate):
    tokens = own(_texts(rows), padding=True, return_tensors="pt").input_ids
    labels = tokens.masked_fill(tokens == tiny.PAD, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1 - step / steps)
        picked = torch.randint(len(rows), (12,))
        model(input_ids=tokens[picked], labels=labels[picked]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return model


def make_agent(folder):
    """Writes `base`, the adapters `good` and `bad` (it always paints), and `chats.jsonl`."""
    from peft import LoraConfig, get_peft_model

    own = tokenizer()
    base = tiny.make(folder / "base", vocab_size=VOCABULARY, max_position_embeddings=512)
    tiny.save_tokenizer(base, own)
    model = _train(tiny.load(base), own, chats() + chats("{tool}."), 220, 3e-3)
    model.to(torch.bfloat16).save_pretrained(base)
    for name, rows in {"good": chats(), "bad": chats(always="paint")}.items():
        settings = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        adapter = _train(get_peft_model(tiny.load(base), settings), own, rows, 40, 3e-3)
        adapter.save_pretrained(folder / name)
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats()))
    return folder
