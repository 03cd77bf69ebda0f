"""Drift reaches the answers, however long the prompts before them are."""

import json
from types import SimpleNamespace

import pytest
import torch

from pipeline.checkpoint.compute import Compute
from pipeline.data.corpus import Corpus, Row, render
from pipeline.data.rows import Example
from pipeline.errors import EnvironmentFailure
from pipeline.evaluate import served_drift
from pipeline.evaluate.drift import measure_drift
from pipeline.evaluate.drift_results import judge
from pipeline.evaluate.logits import compare, compare_with_answers
from pipeline.evaluate.scored_rows import scored_row
from pipeline.evaluate.served_drift import measure_served, record_reference
from pipeline.gate.drift import drift_failures, drift_notes
from pipeline.manifest import QualityLimits
from pipeline.quantize.repair import needed_share
from pipeline.recipe import Quality
from tests import tiny

SYSTEM = {"role": "system", "content": "Name the colour of the red apple by the river. " * 8}
SHORT = Quality(samples=4, length=32, generations=4, generation_tokens=24)
CPU = Compute(gpu=False)


def chats(answer=tiny.TUNED_ANSWER, system=(SYSTEM,)):
    return [[*system, *turns] for turns in tiny.conversations(answer)[::100]]


def corpus_of(conversations):
    rows = [render(Example(messages=tuple(turns)), tiny.tokenizer()) for turns in conversations]
    return Corpus(calibration=[], held_out=rows)


@pytest.fixture(scope="module")
def drifts(merged, fine_tune):
    return measure_drift(merged, fine_tune / "base", corpus_of(chats()), 4, 32, CPU)


@pytest.mark.parametrize(
    ("prompt", "answer", "read", "scored", "answer_length"),
    [
        (5, 3, [*range(8)], 7, 3),
        (30, 3, [*range(33)], 16, 3),
        (10, 25, [*range(26)], 16, 16),
        (30, 0, [*range(30)], 16, 0),
        (100, 4, [*range(9), *range(73, 104)], 16, 4),
    ],
)
def test_the_answer_is_scored_first(prompt, answer, read, scored, answer_length):
    row = Row(tokens=[*range(prompt + answer)], prompt_length=prompt, is_chat=True)
    found = scored_row(row, length=16, context=40)
    assert found.tokens == read
    assert (len(read) - found.first, found.answer_length) == (scored, answer_length)


def test_answers_are_scored_after_their_whole_prompts(drifts, merged, fine_tune):
    models, each = (tiny.load(merged), tiny.load(fine_tune / "base")), []
    for row in corpus_of(chats()).held_out[:4]:
        assert row.prompt_length > 2 * 32
        with torch.no_grad():
            p, q = (one(torch.tensor([row.tokens])).logits[0].log_softmax(-1) for one in models)
        each += (p.exp() * (p - q)).sum(-1)[row.prompt_length - 1 : -1].tolist()
    assert (drifts.held_out.tokens, drifts.answers.tokens) == (4 * 32, len(each))
    assert drifts.answers.kl_mean == pytest.approx(sum(each) / len(each), rel=1e-3)


def test_garbled_answers_give_other_figures_than_sound_ones(drifts, merged, fine_tune):
    garbled = measure_drift(merged, fine_tune / "base", corpus_of(chats("zq#x vk")), 4, 32, CPU)
    assert garbled.answers.kl_mean != pytest.approx(drifts.answers.kl_mean, rel=0.1)


def test_short_rows_are_scored_whole_and_long_ones_keep_few_logits(merged, fine_tune):
    tuned, base, kept = tiny.load(merged), tiny.load(fine_tune / "base"), []
    rows = corpus_of(chats(system=())).held_out
    found = compare_with_answers(tuned, base, [scored_row(row, 1024, 256) for row in rows], "")
    assert found.held_out == compare(tuned, base, [row.tokens for row in rows], "")
    tuned.lm_head.register_forward_hook(lambda _, __, logits: kept.append(logits.shape[1]))
    compare(tuned, base, [scored_row(corpus_of(chats()).held_out[0], 16, 256)], "")
    assert kept == [17]


def test_the_answers_have_a_limit_of_their_own(drifts):
    limit = drifts.answers.kl_mean / 2
    quality = Quality(max_kl=100, min_top1=0, max_answer_kl=limit)
    verdict = judge(drifts, quality)
    assert ["on the answers" in reason for reason in verdict.reasons] == [True]
    assert needed_share(verdict, quality) == pytest.approx(0.5)
    assert verdict.answers.worst and "context" not in verdict.without_text().model_dump_json()


def test_the_gate_applies_the_recorded_limits(drifts):
    verdict = judge(drifts, Quality(max_kl=1000, min_top1=0))
    counts = dict.fromkeys(["answers", "stopped", "reference_stopped"], 4)
    served = served_drift.ServedDrift(
        top1=0.6, perplexity_ratio=1, degenerate=0, reference_degenerate=0, **counts
    )

    def failed(**limits):
        return [check.name for check in drift_failures(verdict, served, QualityLimits(**limits))]

    assert failed() == failed(max_kl=1000, min_top1=0) == []
    assert failed(max_answer_kl=1e-6) == ["recorded drift verdict"]
    assert "drift inside vLLM" in failed(min_top1=0.7)
    assert drift_notes(served) and not drift_notes(served, QualityLimits(min_top1=0.5))


def test_the_command_shows_the_answers_or_says_there_are_none(merged, tmp_path, tuneship_here):
    data, roles = tmp_path / "chats.jsonl", ("system", "prompt", "answer")
    rows = [{f"c{at}": turn["content"] for at, turn in enumerate(turns)} for turns in chats()]
    data.write_text("\n".join(map(json.dumps, rows)))
    options = ["--length=32", *(f"--column={role}=c{at}" for at, role in enumerate(roles))]
    result = tuneship_here("drift", merged, merged, "--data", data, *options, "--json").json
    assert 0 < result["answer_tokens"] < result["tokens"] and result["answer_top1"] == 1
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [turns[:-1] for turns in chats()])
    result = tuneship_here("drift", merged, merged, "--data", data, "--json").json
    assert result["answer_kl_mean"] is None
    assert [found["rule"] for found in result["findings"]] == ["no-answers-scored"]


def test_a_server_is_asked_for_bounded_logprobs_and_whole_prompts(merged, monkeypatch):
    monkeypatch.setattr(served_drift, "LOGPROB_REQUEST_TOKENS", 64)
    corpus = corpus_of([*chats()[:3], *chats(system=())])
    reference, model = record_reference(merged, corpus, SHORT, CPU), tiny.load(merged)
    for row, scored, answer in zip(
        corpus.held_out, reference.scored, reference.answers, strict=False
    ):
        ending = row.tokens[row.prompt_length :]
        assert len(scored.tokens) <= 64 and scored.tokens[-len(ending) :] == ending
        assert answer.prompt == row.prompt

    @torch.no_grad()
    def prompt_logprobs(_, tokens):
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        return [dict(enumerate(position)) for position in logprobs.tolist()]

    dialect = SimpleNamespace(
        prompt_logprobs=prompt_logprobs, generate_tokens=lambda *_: ([tiny.END], True)
    )
    endpoint = SimpleNamespace(dialect=dialect)
    served = measure_served(endpoint, reference)
    assert (served.top1, served.answers) == (1, 4)
    assert served.perplexity_ratio == pytest.approx(1, abs=1e-3)
    assert measure_served(endpoint, reference, context=70).answers == 1
    with pytest.raises(EnvironmentFailure, match="context of 30 tokens"):
        measure_served(endpoint, reference, context=30)


def test_a_reference_that_seldom_stops_gives_a_warning(merged):
    corpus = corpus_of(chats(system=()))
    too_few = SHORT.model_copy(update={"generation_tokens": 3})
    (found,) = record_reference(merged, corpus, too_few, CPU).findings
    assert found.rule == "seldom-stops" and "0 of 4" in found.message
