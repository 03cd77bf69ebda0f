"""A chat template can't take unbounded time or memory."""

import shutil

import pytest

from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.checks import check
from pipeline.data import chat_template
from pipeline.data.corpus import render
from pipeline.data.rows import Example
from pipeline.data.template_worker import compile_template
from pipeline.errors import BadInput

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
RUNAWAYS = {
    "loops": (LOOPS, "runs for more than"),
    "power": ("{{ 9 ** (9 ** 9) }}", "runs for more than"),
    "huge string": ("{{ 'x' * 10**10 }}", "512 MiB"),
    "padding": ("{{ messages[0].content | center(10**10) }}", "512 MiB"),
    "long output": ("{{ messages[0].role * 10**6 }}", "writes 4,000,000 characters"),
    "error": ("{{ 1 // 0 }}", "by zero"),
}


def asking(text):
    return Example(({"role": "user", "content": text},))


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_CPU_SECONDS", 0.5)


@pytest.mark.parametrize("name", RUNAWAYS)
def test_check_reports_a_runaway_template(llama, tmp_path, name):
    template, cause = RUNAWAYS[name]
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    messages = {finding.rule: finding.message for finding in check(model).findings}
    assert cause in messages["chat-template-broken"]


def test_a_template_that_runs_away_on_one_row_names_it(llama):
    tokenizer = load_tokenizer(llama)
    condition = "{% if messages[0].content == 'spin' %}" + LOOPS + "{% endif %}"
    tokenizer.chat_template = condition + tokenizer.chat_template
    before = render(asking("hello"), tokenizer)
    with pytest.raises(BadInput, match=r"'spin'.*runs for more than"):
        render(asking("spin"), tokenizer)
    assert render(asking("hello"), tokenizer) == before


def test_the_trial_offers_what_transformers_does(llama):
    tokenizer, messages = load_tokenizer(llama), [{"role": "user", "content": "é <b>"}]
    tokenizer.chat_template = (
        "{% for turn in messages %}\n  {% generation %}{{ turn | tojson(indent=1) }}"
        "{% endgeneration %}\n{% break %}{% endfor %}{{ strftime_now('%%') }}"
    )
    expected = tokenizer.apply_chat_template(messages, tokenize=False)
    assert compile_template(tokenizer.chat_template).render(messages=messages) == expected
