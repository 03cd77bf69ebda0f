"""Recorded figures whose requests differ in length, kind or sampling."""

import pytest

from pipeline.bench.stats import Estimate
from pipeline.gate import gate
from pipeline.gate.lengths import LengthChange
from tests.gate.measurements import PROFILE, STEADY, measured
from tests.releases import release_in


def served(folder, seed, prompt=100, answer=100, token_ms=10, **profile):
    """A release whose server takes 5 ms for each token of a prompt."""
    seconds = (5 * prompt + token_ms * answer) / 1000
    figures = {"throughput": answer / seconds, "tpot.mean": token_ms, "e2e.mean": 1000 * seconds}
    rounds = [{name: value * one / 1000 for name, value in figures.items()} for one in STEADY]
    e2e = PROFILE.measured.figures.end_to_end.model_copy(update={"mean": 1000 * seconds})
    speed = measured(STEADY, rounds=rounds, end_to_end=e2e)
    lengths = PROFILE.lengths.model_copy(update={"input_tokens": prompt, "output_tokens": answer})
    return release_in(
        folder / str(seed), seed, measured=speed, baseline=None, lengths=lengths, **profile
    ).path


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({"answer": 150}, "pass"),
        ({"answer": 50}, "pass"),
        ({"answer": 300, "token_ms": 12}, "fail"),  # its throughput is higher
        ({"answer": 50, "token_ms": 12}, "fail"),  # its requests take less time
        ({"prompt": 120}, "pass"),
        ({"prompt": 120, "token_ms": 12}, "inconclusive"),
        ({"prompt": 120, "token_ms": 20}, "fail"),
        ({"prompt": 20}, "inconclusive"),
    ],
)
def test_changed_lengths_are_compared_per_token(change, outcome, tmp_path):
    result = gate(served(tmp_path, 1, **change), baseline=served(tmp_path, 2))
    assert result.outcome == outcome and "tpot.mean" in result.checks[0].name


def test_longer_answers_are_reported_and_can_be_gated_on(tmp_path):
    new, old = served(tmp_path, 1, answer=175), served(tmp_path, 2)
    notes = " ".join(gate(new, baseline=old).notes)
    assert "175 tokens in an answer against 100 (+75%)" in notes and "1,500 (+50%)" in notes
    assert gate(new, baseline=old, compare=["e2e.mean"]).outcome == "fail"
    assert gate(new, baseline=old, limits={"e2e.mean": 2000}).outcome == "fail"


@pytest.mark.parametrize("other", [{"request_kind": "chat"}, {"sampling": {"temperature": 0.7}}])
def test_other_requests_are_not_compared_but_limits_are_checked(other, tmp_path):
    new, old = served(tmp_path, 1, **other), served(tmp_path, 2)
    result = gate(new, baseline=old)
    assert result.outcome == "inconclusive" and "--measure" in result.checks[0].detail
    assert gate(new, baseline=old, limits={"tpot.mean": 5}).outcome == "fail"


@pytest.mark.parametrize(
    ("answer", "rate", "outcome"),
    [(200, 10, "pass"), (200, 6, "inconclusive"), (200, 4, "fail"), (50, 12, "inconclusive")],
)
def test_goodput_must_agree_in_requests_and_in_tokens(answer, rate, outcome):
    ours, theirs = (
        measured(STEADY).model_copy(
            update={"objective": "goodput", "score": Estimate(value=one), "starts": [one] * 2}
        )
        for one in (rate, 10.01)
    )
    change = LengthChange((100, 100), (answer, 100))
    assert change.compare("goodput", ours, theirs, 0.05).outcome == outcome
