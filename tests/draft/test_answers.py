"""The text that a draft learns from, and drafts that already exist."""

import json
import random
import threading

import pytest

from pipeline.checkpoint.folder import Checkpoint
from pipeline.data.reading import read_examples
from pipeline.data.splitting import divide
from pipeline.draft.answers import Answerer
from pipeline.draft.folder import copy_draft, draft_method, refuse_unfit_start
from pipeline.draft.prompts import Prompts, draft_prompts, prompt_opening
from pipeline.draft.step import draft
from pipeline.engines.client import Endpoint
from pipeline.engines.dialect import Dialect
from pipeline.errors import BadInput
from tests import tiny

SPECIAL = range(len(tiny.SPECIAL))


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "chats.jsonl"
    return read_examples(tiny.write_rows(path, tiny.conversations()[:120]))


class Recording(Dialect):
    def __init__(self):
        self.asked = []

    def generate_tokens(self, endpoint, prompt, limit, sampling=None):
        self.asked.append((tuple(prompt), dict(sampling)))
        return [9, 9, tiny.END], True


def test_no_row_that_judges_the_race_or_the_draft_is_trained_on(examples):
    own = tiny.tokenizer()
    rest, judged, _ = divide(examples, examples[:30], 2000, 0)
    prompts = draft_prompts(rest, own, 200)
    server = Endpoint("", "model", dialect=Recording())
    text = Answerer(server, 256, {"temperature": 0}, SPECIAL, 4).answer(prompts, 0.3)
    trained = "".join(own.decode(row.prompt) for row in text.training)
    assert len(text.held_out) == 22 and len(text.training) > len(prompts.training)
    assert not [one for one in judged if one.prompt in trained]
    assert not [row for row in text.held_out if own.decode(row.prompt) in trained]


def test_few_prompts_are_answered_as_served_and_then_multiplied(examples):
    prompts, dialect = draft_prompts(examples, tiny.tokenizer(), 200), Recording()
    answerer = Answerer(Endpoint("", "model", dialect=dialect), 256, {"temperature": 0}, SPECIAL, 1)
    text, first = answerer.answer(prompts, 0.3), dict(reversed(dialect.asked))
    assert all(first[tuple(prompt)] == {"temperature": 0} for prompt in prompts.training)
    assert text.made_prompts > len(prompts.training)
    ending = tiny.tokenizer().encode("<|im_end|>\n<|im_start|>assistant\n")
    assert all(row.prompt[-len(ending) :] == ending for row in text.training)


def test_one_rambling_answer_is_not_waited_for(examples):
    prompts, released = draft_prompts(examples, tiny.tokenizer(), 200), threading.Event()

    class Rambling(Recording):
        def generate_tokens(self, endpoint, prompt, limit, sampling=None):
            if prompt == prompts.training[0] and not self.asked.count(prompt):
                self.asked.append(prompt)
                released.wait(30)
                return [8] * limit, False
            return super().generate_tokens(endpoint, prompt, limit, sampling)

    text = Answerer(Endpoint("", "", dialect=Rambling()), 256, {}, SPECIAL, 16).answer(prompts, 0)
    released.set()
    assert text.training and not [row for row in text.training if row.answer[0] == 8]


def test_a_spent_budget_does_not_wait_for_every_held_out_prompt():
    prompts = Prompts([[10, at] for at in range(400)], [[11, at] for at in range(128)])
    dialect = Recording()
    text = Answerer(Endpoint("", "", dialect=dialect), 256, {}, SPECIAL, 4).answer(prompts, 0)
    assert len(dialect.asked) <= 40
    assert len(text.held_out) >= 8 and len(text.training) > 2 * len(text.held_out)


def test_a_new_prompt_opens_inside_the_users_turn(examples):
    own = tiny.tokenizer()
    prompts = draft_prompts(examples, own, 200).training
    for seed in range(20):
        opening = own.decode(prompt_opening(prompts, SPECIAL, random.Random(seed)).tokens)
        assert opening.startswith("<|im_start|>user\nName") and "<|im_end|>" not in opening


@pytest.mark.parametrize(
    ("layers", "rows", "cause"),
    [(2, ["Hi"], "reads 3 layers"), (4, ["One text.", "Another."], "chat requests")],
)
def test_unfit_inputs_are_refused_before_a_server_starts(tmp_path, layers, rows, cause):
    (data := tmp_path / "rows.txt").write_text("\n\n".join(rows))
    with pytest.raises(BadInput, match=cause):
        draft(tiny.make(tmp_path / "m", num_hidden_layers=layers), data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_given_draft_is_checked_and_loses_its_paths_and_code(llama, tmp_path):
    served, source = Checkpoint(llama).config, tmp_path / "given"
    layer = {"model_type": "llama", "hidden_size": 128, "vocab_size": tiny.VOCABULARY}
    config = {
        "speculators_model_type": "dflash",
        "auto_map": {"": "config.Draft"},
        "transformer_layer_config": layer,
        "speculators_config": {"verifier": {"name_or_path": "/home/someone/model"}},
    }
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    (source / "config.py").write_text("")
    (source / "model.safetensors").write_bytes((llama / "model.safetensors").read_bytes())
    assert draft_method(source, served) == "dflash"
    copy_draft(source, tmp_path / "copy")
    assert {one.name for one in (tmp_path / "copy").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    assert "someone" not in (tmp_path / "copy" / "config.json").read_text()
    with pytest.raises(BadInput, match="one-layer EAGLE-3"):
        refuse_unfit_start(source, served)
    tiny.edit(source / "config.json", transformer_layer_config=layer | {"hidden_size": 64})
    with pytest.raises(BadInput, match="hidden_size is 64"):
        draft_method(source, served)
    with pytest.raises(BadInput, match="not a draft"):
        draft_method(llama, served)
