import random

import pytest
from scipy.stats import binomtest

from pipeline.errors import BadInput
from pipeline.evaluate.accuracy_results import Accuracy
from pipeline.evaluate.answers import Answers, ServedAnswer
from pipeline.evaluate.comparison import compare, describe, length_ratio, score_interval


def accuracy(scores):
    rows = {str(at): score for at, score in enumerate(scores)}
    return Accuracy(
        scorer="exact", score=0, interval=(0, 1), samples=len(rows), rows_digest="", row_scores=rows
    )


def compared(rows, lost, gained):
    same = [1] * (rows - lost - gained)
    candidate, reference = [0] * lost + [1] * gained, [1] * lost + [0] * gained
    return compare(accuracy(candidate + same), accuracy(reference + same), 0.03)


def share_of(outcome, rows, drop, changed, runs=200):
    dice, count = random.Random(0), 0
    weights = [(changed + drop) / 2, (changed - drop) / 2, 1 - changed]
    for _ in range(runs):
        drawn = dice.choices("lgs", weights, k=rows)
        count += compared(rows, drawn.count("l"), drawn.count("g")).outcome == outcome
    return count / runs


@pytest.mark.parametrize(("right", "rows"), [(0, 20), (20, 20), (140, 300), (1, 1)])
def test_the_interval_of_right_and_wrong_answers_is_wilsons(right, rows):
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert score_interval([1.0] * right + [0.0] * (rows - right)) == pytest.approx(tuple(expected))


def test_a_real_loss_is_rejected_and_rounding_noise_passes():
    assert share_of("rejected", 1319, drop=0.07, changed=0.2) > 0.9
    assert share_of("passed", 1319, drop=0, changed=0.05) > 0.98


@pytest.mark.parametrize(("rows", "changed"), [(20, 0.03), (100, 0.03), (100, 0.2), (300, 0.1)])
@pytest.mark.parametrize("outcome", ["passed", "rejected"])
def test_a_drop_at_the_limit_is_seldom_decided(outcome, rows, changed):
    assert share_of(outcome, rows, 0.03, changed, runs=400) < 0.08


def test_few_unchanged_rows_decide_nothing_and_say_how_many_would():
    result = compared(20, 0, 0)
    assert result.outcome == "undecided" and result.interval[1] > 0.1
    assert f"about {result.rows_needed} rows" in describe(result)
    assert compared(result.rows_needed, 0, 0).outcome == "passed"
    assert compared(int(0.9 * result.rows_needed), 0, 0).outcome == "undecided"


def test_a_drop_equal_to_the_limit_needs_no_number_of_rows():
    assert "too close to the limit of 3" in describe(compared(100, 3, 0))


def test_only_shared_rows_are_compared():
    result = compare(accuracy([0, 1]), accuracy([1, 1, 0, 0]), 0.03)
    assert (result.reference_score, result.drop, result.lost, result.gained) == (1, 0.5, 1, 0)
    with pytest.raises(BadInput, match="no row in common"):
        compare(accuracy([]), accuracy([1]), 0.03)


def test_the_length_ratio_keeps_only_what_is_shown():
    def answers(*lengths):
        return Answers(rows=[ServedAnswer(tokens=length) for length in lengths], seconds=0)

    usual, longer = answers(*[100] * 100), answers(*[100, 140] * 50)
    assert 1.15 < length_ratio(longer, usual) < 1.2
    assert 1 / 1.2 < length_ratio(usual, longer) < 0.9
    assert length_ratio(answers(*[100] * 99, 900), usual) == 1
    assert length_ratio(answers(9), answers(1)) == 1
