"""Which rows are held out, which turn of each is answered, and what identifies a row."""

import json

import pytest

from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.corpus import render, whole_tokens
from pipeline.data.held_out import rows_of
from pipeline.data.rows import Example
from pipeline.data.splitting import split
from pipeline.evaluate.general_text import build_corpus
from pipeline.recipe import Calibration, Quality
from tests import tiny


def chat(*texts):
    roles = ("user", "assistant")
    return Example(tuple({"role": roles[at % 2], "content": one} for at, one in enumerate(texts)))


def agent(number, **fields):
    call = {"id": "c", "type": "function", "function": {"name": "stock", "arguments": '{"a": 1}'}}
    messages = (
        {"role": "user", "content": f"q{number}"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "c"},
        {"role": "assistant", "content": "Three left."},
    )
    tools = [{"type": "function", "function": {"name": "stock"}}]
    return Example(messages, fields={"tools": tools, **fields})


@pytest.fixture
def tokenizer(llama):
    return load_tokenizer(llama)


@pytest.mark.parametrize("opening", [(), ("Hi", "Hello"), ("Hi", "Hello", "Help", "With what?")])
def test_chats_are_split_whole_whatever_they_open_with(opening):
    chats = [(*opening, f"q{at}", "a", "And then?", "b") for at in range(90)]
    logged = [chat(*texts[:end]) for texts in chats for end in range(2, len(texts) + 1, 2)]
    rest, held = split(logged, 20, 0)
    questions = [
        {turn["content"] for one in side for turn in one.messages if turn["content"][0] == "q"}
        for side in (rest, held)
    ]
    assert [len(side) for side in questions] == [70, 20] and not questions[0] & questions[1]


def test_new_rows_displace_few_held_out_rows():
    rows = [chat(f"q{at}", "a") for at in range(1100)]
    before, after = split(rows[:1000], 100, 0)[1], split(rows[::-1], 100, 0)[1]
    assert sum(row in after for row in before) >= 85


def test_tool_calls_and_final_answers_are_both_judged(tokenizer):
    examples = [agent(at) for at in range(90)]
    calls = [one for one in examples if one.answer.tool_calls]
    assert 45 <= len(calls) <= 75
    row = render(calls[0], tokenizer)
    assert len(row.request["messages"]) == 1 and row.answer.tool_calls[0].arguments == {"a": 1}
    assert "Three left." in tokenizer.decode(whole_tokens(calls[0], tokenizer))
    assert not any(agent(at, tool_choice="none").answer.tool_calls for at in range(9))


def test_ids_depend_on_neither_the_order_nor_the_tokenizer(tokenizer, tmp_path):
    rows, path = [{"question": "Q", "answer": "A"}, {"text": "A document"}], tmp_path / "a.json"
    path.write_text(json.dumps(rows))
    ids = [row.id for row in rows_of(path, tokenizer)]
    assert ids == ["02575907a6ca", "2979d6d942af"]  # releases store ids, so these must never change
    path.write_text(json.dumps(rows[::-1] * 2))
    tokenizer.add_tokens(["document"])
    tokenizer.chat_template = None
    assert [row.id for row in rows_of(path, tokenizer)] == ids
    assert [row.id for row in rows_of(path, tokenizer, limit=1)] == ids[:1]


@pytest.mark.parametrize(
    ("template", "prompt", "answer"),
    [
        (tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>"), "<think>", "A<|im_end|>\n"),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ 'Rules ' if loop.last }}"
            "[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}{% endif %}{% endfor %}",
            "Rules [INST]Q[/INST]",
            "A",
        ),
    ],
)
def test_the_prompt_is_exact_where_the_answered_text_differs(tokenizer, template, prompt, answer):
    tokenizer.chat_template = template
    row = render(chat("Q", "A"), tokenizer)
    assert tokenizer.decode(row.prompt).endswith(prompt)
    assert tokenizer.decode(row.tokens[row.prompt_length :]) == answer


def test_evaluation_rows_are_held_out_and_never_calibrate(llama, tokenizer):
    own = [chat(f"question {at}.", "a") for at in range(9)]
    evaluation = [chat("Question 3.", "b"), chat("long " * 300, "c")]
    settings = Calibration(samples=100, length=16), Quality()
    corpus = build_corpus(llama, own, [], *settings, evaluation_rows=evaluation)
    seen = tokenizer.decode([token for window in corpus.calibration for token in window])
    assert corpus.overlap == 1 and seen.count("question") == 8 and "question 3" not in seen
    assert {row.id for row in corpus.held_out} == {render(e, tokenizer).id for e in evaluation}
    assert max(row.prompt_length for row in corpus.held_out) > 300  # beyond the context, and whole
