"""The gate on recorded accuracy and chat checks."""

from statistics import fmean
from xml.etree import ElementTree

import pytest

from pipeline.errors import BadInput
from pipeline.evaluate.accuracy_results import Accuracy, ChatCheck
from pipeline.evaluate.comparison import score_interval
from pipeline.gate import gate
from pipeline.manifest.schema import QualityLimits
from pipeline.recipe import Workload
from pipeline.registry import promote, publish, release_of
from pipeline.registry.card import updated_card
from tests.gate.measurements import STEADY, measured
from tests.releases import release_in


def scored(rows, wrong=0, first=0, scorer="exact"):
    """Rows numbered from `first`, of which the first few are wrong."""
    scores = {f"{first + at:012x}": float(at >= wrong) for at in range(rows)}
    return Accuracy(
        scorer=scorer,
        score=fmean(scores.values()),
        interval=score_interval([*scores.values()]),
        samples=rows,
        rows_digest=f"{first}+{rows}",
        row_scores=scores,
    )


def pair(folder, ours, theirs, **profile):
    speed = measured(STEADY)
    old = release_in(folder / "old", 1, measured=speed, accuracy=theirs)
    return release_in(folder / "new", 2, measured=speed, accuracy=ours, **profile).path, old.path


def test_a_bad_retrain_fails_first_in_every_output_and_is_not_promoted(tmp_path, tuneship_here):
    new, old = pair(tmp_path, scored(24, 14), scored(24))
    promote(publish(old, tmp_path / "registry").reference, "production")
    publish(new, tmp_path / "registry")
    production = f"{tmp_path}/registry/colours@production"
    words = ["--baseline", production, "--promote", "production", "--limit", "throughput=1"]
    files = ["--junit", tmp_path / "junit.xml", "--summary", tmp_path / "summary.md"]
    result = tuneship_here("gate", new, *words, *files, "--json", code=1).json
    assert release_of(production).digest == release_of(old).digest
    assert [check["outcome"] for check in result["checks"]] == ["fail", "pass", "pass"]
    assert result["accuracy"][0]["comparison"]["lost"] == 14
    case = next(ElementTree.parse(tmp_path / "junit.xml").iter("testcase"))
    assert "accuracy" in case.get("name") and "41.7% against 100.0%" in case[0].get("message")
    assert "accuracy is 41.7%" in (tmp_path / "summary.md").read_text().splitlines()[2]

    assert tuneship_here("gate", new, *words, "--no-accuracy", "--json").json["promoted"]


@pytest.mark.parametrize(
    ("ours", "theirs", "outcome", "said"),
    [
        (scored(2000, 10), scored(2000), "pass", "10 rows worse"),
        (scored(60), scored(60, 2), "pass", "2 better"),
        (scored(60), scored(60), "pass", "60 rows can't rule out"),
        (scored(60, 3), scored(60), "inconclusive", "rows would decide it"),
        (scored(100, first=5), scored(100), "pass", "95 of the baseline's 100"),
        (scored(100, first=60), scored(100), "inconclusive", "--measure --data"),  # relabelled
        (scored(100, 20, first=60), scored(100), "fail", "the same 40 rows"),
        (scored(100, first=100), scored(100), "inconclusive", "0 of the baseline's"),
        (scored(100, scorer="chrf"), scored(100), "inconclusive", "scored by chrf"),
        (scored(100, 90), None, "pass", "The baseline has no accuracy"),
        (None, scored(100), "inconclusive", "--no-accuracy"),
    ],
)
def test_only_scores_on_the_same_rows_are_compared(ours, theirs, outcome, said, tmp_path):
    new, old = pair(tmp_path, ours, theirs)
    result = gate(new, baseline=old)
    assert result.outcome == outcome
    assert said in " ".join([result.checks[0].detail, *result.notes])


def test_the_allowed_drop_is_the_recipes_unless_one_is_given(tmp_path):
    limits = QualityLimits(max_drop=0.2)
    new, old = pair(tmp_path, scored(1000, 100), scored(1000), quality=limits)
    assert gate(new, baseline=old).outcome == "pass"
    assert gate(new, baseline=old, max_drop=0).outcome == "fail"
    for percent in ({"max_drop": 3}, {"limits": {"accuracy": 90}}):
        with pytest.raises(BadInput, match="from 0 to 1"):
            gate(new, baseline=old, **percent)


@pytest.mark.parametrize(
    ("ours", "outcome"),
    [
        (scored(24), "pass"),
        (scored(24, 3), "inconclusive"),
        (scored(24, 14), "fail"),
        (None, "inconclusive"),
    ],
)
def test_a_limit_on_accuracy(ours, outcome, tmp_path):
    release = release_in(tmp_path / "new", accuracy=ours)
    assert gate(release.path, limits={"accuracy": 0.9}).outcome == outcome


@pytest.mark.parametrize(
    "other", [{"request_kind": "chat"}, {"workload": Workload(prefix_tokens=1, input_tokens=9)}]
)
def test_lost_accuracy_shows_where_speed_is_incomparable(other, tmp_path):
    new, old = pair(tmp_path, scored(24, 14), scored(24), **other)
    assert [check.outcome for check in gate(new, baseline=old).checks] == ["fail", "inconclusive"]


@pytest.mark.parametrize(
    ("before", "after", "outcome", "noted"),
    [
        ("passed", "failed", "fail", False),
        ("failed", "failed", "pass", False),
        ("passed", "missing", "pass", True),
    ],
)
def test_a_chat_check_that_used_to_pass(before, after, outcome, noted, tmp_path):
    old, new = (
        release_in(
            tmp_path / str(at),
            at,
            measured=measured(STEADY),
            chat_checks=[ChatCheck(name="tool-call", outcome=one)],
        ).path
        for at, one in enumerate((before, after))
    )
    result = gate(new, baseline=old)
    assert result.outcome == outcome and ("tool-call" in " ".join(result.notes)) is noted


def test_the_model_card_shows_accuracy(tmp_path):
    manifest = release_in(tmp_path / "new", accuracy=scored(24, 6)).manifest
    card = updated_card("", manifest, "hf://acme/bot")
    assert "| 75.0% (" in card and "exact on 24 rows" in card
