"""How a race with tuned flags reads."""

import pytest

from pipeline.recipe import Quality, Workload
from pipeline.report import CandidateReport, RunReport, write_report
from pipeline.report.page import headline, reasons
from pipeline.report.table import legend, result_table
from pipeline.search import Race
from pipeline.search.race import SearchRound
from tests.outcomes import outcome

CACHE = {"kv-cache-dtype": "fp8"}
STEPS = CACHE | {"max-num-batched-tokens": 2048}


@pytest.fixture
def report(tmp_path):
    def make(plain, winner):
        first = [
            plain,
            outcome("fp8", 5000),
            outcome("fp8", 5100, tuned=CACHE),
            outcome("fp8", 5500, tuned=STEPS),
        ]
        heats = [
            SearchRound(name="heat 1", outcomes=first, seconds=1),
            SearchRound(name="confirm fp8", outcomes=[winner], seconds=1),
        ]
        return RunReport(
            name="bot",
            status="published",
            exit_code=0,
            why="It led.",
            winner=winner.trial.label,
            report=str(tmp_path / "report.html"),
            workload=Workload(objective="throughput"),
            quality=Quality(),
            candidates=[CandidateReport(name=name, status="ready") for name in ("bf16", "fp8")],
            race=Race(heats=heats, winner=winner, baseline=plain.measured, why="It led."),
        )

    return make


def test_tuned_trials_have_short_names_and_a_key(report, tmp_path):
    write_report(run := report(outcome("bf16", 4000), outcome("fp8", 5600, tuned=STEPS)))
    names = [row["candidate"] for row in result_table(run)]
    assert names == ["bf16", "fp8", "fp8 A", "fp8 B", "fp8 B, alone"]
    assert legend(run)[1] == f"fp8 B: {run.winner}"
    assert headline(run) == "fp8 with 2 tuned flags won and is published"
    assert (tmp_path / "report.html").read_text().count("max-num-batched-tokens") == 1


def test_the_verdict_gives_the_gain_on_unquantized_weights(report):
    winner = outcome("fp8", 5600, tuned=STEPS)
    assert "5,600 tokens/s, 1.40 times" in reasons(report(outcome("bf16", 4000), winner))[1]
    assert "misses the SLO" in reasons(report(outcome("bf16", 0, meets_slo=False), winner))[1]
    assert reasons(report(plain := outcome("bf16", 6000), plain)) == ["It led."]
