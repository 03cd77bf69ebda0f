"""Accuracy, chat checks and answer lengths in whole races, against the stand-in engine."""

import json
from dataclasses import replace

import pytest

from pipeline.data.reply import Reply, ToolCall
from pipeline.evaluate.answers import Answers, AnswersEvaluator, ServedAnswer
from pipeline.recipe import Quality
from pipeline.report import CandidateReport, RunReport, write_report
from pipeline.report.table import legend, result_table
from pipeline.search import race
from tests.evaluate.test_task import row, task_of
from tests.search.test_race import FAST, SLOW, engine, first_round, new_context  # noqa: F401

RIGHT, WRONG = "<b>yes</b>", "<script>no</script>"
ROWS = [row(f"question {number:02}", RIGHT) for number in range(20)]


@pytest.fixture
def context_for(engine, new_context):  # noqa: F811
    """awq is far faster than bf16, and gives the right answers but for those that are named."""

    def make(awq_answers, rows=ROWS, answer=RIGHT, scorer="exact"):
        right = {"question": answer}
        engine.set_rules(
            {"^bf16": SLOW | {"answers": right}, "^awq": FAST | {"answers": right | awq_answers}}
        )
        return replace(new_context(), task=task_of(*rows, scorer=scorer))

    return make


def test_a_faster_candidate_is_rejected_for_accuracy_and_the_report_shows_why(
    context_for, tmp_path
):
    context = context_for({"question 0": WRONG})
    result = race(context)
    assert result.winner.trial.label == "bf16"
    speed, accuracy, rejected = result.why.split(". ")
    assert speed.startswith("bf16 ran at") and accuracy.startswith("It scores 100.0% (95% interval")
    assert rejected == "awq (50.0%) was rejected for accuracy."

    report = RunReport(
        name="bot",
        report=str(tmp_path / "report.html"),
        workload=context.recipe.workload,
        quality=Quality(),
        candidates=[CandidateReport(name=name, status="ready") for name in context.candidates],
        race=result,
    )
    awq = result_table(report)[1]
    assert (awq["accuracy"], awq["outcome"]) == ("50.0%", "rejected for accuracy")
    assert awq["change"].startswith("-50.0 (")
    assert legend(report)[0].startswith("awq: rejected for accuracy: accuracy drops by 50.0")
    assert "TPOT" in legend(report)[-1] and "KL" not in legend(report)[-1]
    assert "TPOT ms" not in result_table(report, 80)[0] and "TPOT" not in legend(report, 80)[-1]

    write_report(report)
    page = (tmp_path / "report.html").read_text()
    assert "<th>accuracy</th><th>change</th>" in page and "Speed against drift" not in page
    changed = page.partition("Answers that changed")[2]
    assert "Score 1</b>\n&lt;b&gt;yes&lt;/b&gt;" in changed
    assert "Score 0</b>\n&lt;script&gt;no&lt;/script&gt;" in changed and WRONG not in page
    stored = RunReport.model_validate(json.loads((tmp_path / "report.json").read_text())).race
    with_rows = [one for one in (*stored.results, *stored.finalists) if one.accuracy.row_scores]
    assert sorted(one.trial.label for one in with_rows) == ["awq", "bf16"]


def test_an_undecided_candidate_wins_with_a_warning(context_for):
    result = race(context_for({"question 07": WRONG}))
    assert result.winner.trial.label == "awq"
    assert result.winner.accuracy.comparison.outcome == "undecided"
    (warning,) = [one for one in result.findings if "undecided" in one.rule]
    assert warning.severity == "warning" and "awq: accuracy drops by 5.0" in warning.message


def test_a_failed_chat_check_disqualifies_a_candidate(context_for):
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    call = Reply(tool_calls=[ToolCall(name="forecast", arguments={"day": 1})])
    as_text = '<tool_call>{"name": "forecast", "arguments": {"day": 1}}</tool_call>'
    context = context_for(
        {"question": as_text},
        [row("question", call, tools=tools)],
        {"tool_calls": [("forecast", {"day": 1})]},
        "tool-call",
    )
    assert "other arguments scores a half" in context.task.description
    bf16, awq = first_round(context).results
    assert bf16.qualifies and not awq.qualifies and awq.problem.startswith("tool-call failed")


def test_a_rambling_candidate_gains_nothing_from_its_extra_tokens(context_for):
    rambling = {"question": " ".join([RIGHT] + ["and"] * 39)}
    result = race(context_for(rambling, scorer="contains"))
    bf16, awq = result.rounds[0].results
    assert awq.length_ratio == 40 and awq.merit == pytest.approx(awq.measured.merit / 40)
    assert awq.qualifies and bf16.merit == bf16.measured.merit
    assert result.winner.trial.label == "bf16"


def test_nothing_passes_against_a_reference_that_refuses_every_request(context_for, monkeypatch):
    refusals = [Answers(rows=[ServedAnswer(refusal="private")] * len(ROWS), seconds=0)]
    ask = AnswersEvaluator.evaluate
    monkeypatch.setattr(
        AnswersEvaluator, "evaluate", lambda *given: refusals.pop() if refusals else ask(*given)
    )
    result = race(context_for({"question": WRONG}))
    assert not result.winner and "private" not in result.why
    assert "bf16: its server refused every request" in result.why
    assert "awq: its accuracy can't be judged, as bf16 refused" in result.why


def test_a_busy_load_generator_is_reported(new_context, monkeypatch):  # noqa: F811
    monkeypatch.setattr("pipeline.bench.stats.BUSY_CLIENT", -1)
    found = {one.rule: one.message for one in race(new_context(["awq"])).findings}
    assert found["client-bound"] == "The load generator was the limit for awq."
