"""How a race with tuned flags reads."""

import pytest

from pipeline.recipe import Quality, Workload
from pipeline.report import CandidateReport, RunReport, write_report
from pipeline.report.page import headline, reasons
from pipeline.report.table import legend, result_table
from pipeline.search import Race
from pipeline.search.results import LoadGain, Payoff, SearchRound
from tests.trial_results import trial_result

CACHE = {"kv-cache-dtype": "fp8"}
STEPS = CACHE | {"max-num-batched-tokens": 2048}


@pytest.fixture
def report(tmp_path):
    def make(plain, winner):
        first = [
            plain,
            trial_result("fp8", 5000),
            trial_result("fp8", 5100, tuned=CACHE),
            trial_result("fp8", 5500, tuned=STEPS),
        ]
        rounds = [
            SearchRound(name="search 1", results=first, seconds=1),
            SearchRound(
                name="confirmation 1", phase="confirmation", results=[plain, winner], seconds=1
            ),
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
            race=Race(
                rounds=rounds,
                finalists=[plain, winner],
                winner=winner,
                baseline=plain.measured,
                why="It led.",
            ),
        )

    return make


def test_tuned_trials_have_short_names_and_a_key(report, tmp_path):
    write_report(run := report(trial_result("bf16", 4000), trial_result("fp8", 5600, tuned=STEPS)))
    names = [row["candidate"] for row in result_table(run)]
    assert names == ["bf16", "fp8", "fp8 A", "fp8 B"]
    assert result_table(run)[-1]["tokens/s"] == "5,600"  # as confirmed, not as searched
    assert legend(run)[1] == f"fp8 B: {run.winner}"
    assert headline(run) == "fp8 with 2 tuned flags won and is published"
    assert (tmp_path / "report.html").read_text().count("max-num-batched-tokens") == 1


def test_the_verdict_gives_the_gain_on_unquantized_weights(report):
    winner = trial_result("fp8", 5600, tuned=STEPS)
    assert (
        "5,600 tokens/s, it is 1.40 times" in reasons(report(trial_result("bf16", 4000), winner))[1]
    )
    assert "misses the SLO" in reasons(report(trial_result("bf16", 0, meets_slo=False), winner))[1]
    assert reasons(report(plain := trial_result("bf16", 6000), plain)) == ["It led."]


def test_speculation_shows_its_acceptance_and_its_gain_at_each_load(report, tmp_path):
    winner = trial_result("fp8", 5600, tuned=CACHE)
    run = report(trial_result("bf16", 4000), winner)
    loads = [LoadGain(streams=256, with_draft=900, without_draft=1000)]
    payoff = Payoff(
        method="eagle3", drafted_tokens=2, acceptance_by_position=[0.81, 0.57], loads=loads
    )
    run = run.model_copy(update={"race": run.race.model_copy(update={"speculation": payoff})})
    write_report(run)
    page = (tmp_path / "report.html").read_text()
    assert headline(run) == "fp8 with speculative decoding won and is published"
    assert "<td>2</td><td>57%</td>" in page and "<td>256</td>" in page and "0.90</td>" in page
