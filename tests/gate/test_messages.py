"""What the gate says about a mistyped alias, a speed and a gain in accuracy."""

import pytest

from pipeline.bench.stats import Estimate
from pipeline.errors import BadInput
from pipeline.evaluate.accuracy_results import AccuracyComparison
from pipeline.evaluate.comparison import describe
from pipeline.gate import gate
from pipeline.gate.judge import shown_speed


@pytest.mark.parametrize(
    ("alias", "advice"),
    [
        ("prodution", "Did you mean production?"),
        ("canary", "add --promote canary."),
    ],
)
def test_only_an_alias_unlike_any_other_is_offered_for_promotion(
    alias, advice, production, tmp_path
):
    model = f"{tmp_path}/registry/colours"
    with pytest.raises(BadInput) as refused:
        gate(model, baseline=f"{model}@{alias}")
    assert str(refused.value).endswith(advice)
    assert ("--promote" in str(refused.value)) == (alias == "canary")


def test_a_speed_has_its_unit_and_few_digits():
    estimate = Estimate(value=268.99, low=245.55, high=1290.2)
    assert shown_speed("ttft.p95", estimate) == "269 ms (246 to 1,290)"
    assert shown_speed("throughput", Estimate(value=12.345)) == "12.3 tokens/s"


def test_a_gain_in_accuracy_is_a_rise():
    gain = AccuracyComparison(
        reference_score=0.4,
        drop=-0.009,
        interval=(-0.026, 0.008),
        lost=1,
        gained=10,
        max_drop=0.03,
        outcome="passed",
    )
    assert describe(gain).startswith("accuracy rises by 0.9 points (90% interval -0.8 to 2.6;")
