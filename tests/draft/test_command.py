"""What `tuneship draft` advises once a draft is trained."""

import pytest

from pipeline.draft.results import TrainedDraft


@pytest.mark.parametrize(("length", "advice"), [(1.2, "--start-from"), (3.0, "speculation:")])
def test_a_weak_draft_is_to_be_trained_on_and_a_good_one_raced(
    length, advice, tuneship_here, monkeypatch
):
    trained = TrainedDraft(
        source="trained",
        acceptance_length=length,
        acceptance_by_position=[0.2],
        initial_acceptance_length=1,
        steps=10,
        training_tokens=1000,
        answers=10,
        seconds=5,
    )
    monkeypatch.setattr("pipeline.draft.step.draft", lambda *_, **__: trained)
    said = tuneship_here("draft", "model", "--data", "rows.jsonl", "--out", "my-draft").stdout
    assert [one for one in ("--start-from", "speculation:") if one in said] == [advice]
