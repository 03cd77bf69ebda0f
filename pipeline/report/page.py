"""report.json and report.html. The page loads nothing and runs nothing."""

import re
from html import escape
from pathlib import Path

import jinja2

from pipeline.report import charts
from pipeline.report.record import RunReport
from pipeline.report.secrets import public_report
from pipeline.report.table import latest_results, legend, number, result_table, short_names
from pipeline.runtime.files import read_text, write_text
from pipeline.search import TrialResult

HEADLINES = {
    "published": "{winner} won and is published",
    "measured": "{winner} won",
    "prepared": "Prepared for the {target}",
    "rejected": "Nothing was published",
    "failed": "The run failed",
}


def headline(report: RunReport) -> str:
    winner = report.winner
    if report.race and report.race.winner and (trial := report.race.winner.trial).tuned:
        parts = ["speculative decoding"] if report.race.speculation else []
        if flags := len(trial.tuned) - len(parts):
            parts.append(f"{flags} tuned {'flags' if flags > 1 else 'flag'}")
        winner = f"{trial.candidate} with {' and '.join(parts)}"
    return HEADLINES[report.status].format(winner=winner, target=report.target)


def reasons(report: RunReport) -> list[str]:
    """The verdict's reason, and what the winner gains on serving the merged model as it is."""
    race = report.race
    won, plain = race and race.winner and race.winner.measured, race and race.baseline
    if not won or not plain or won == plain or report.exit_code:
        return [report.why]
    if not plain.meets_slo:
        return [report.why, "bf16 with default flags misses the SLO."]
    gain = (
        f"At {won}, it is {won.merit / plain.merit:.2f} times as fast as bf16 with default flags, "
        f"which was confirmed beside it at {plain}."
    )
    return [report.why, gain]


def _code_spans(text: str) -> str:
    """The text as HTML, with what stands between backticks set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _without_repeated_rows(report: RunReport) -> RunReport:
    """A trial's row scores and changed answers stay only in its latest result.

    They are the same in every round, and would be most of the file.
    """
    if not report.race:
        return report
    latest = latest_results(report)

    def trimmed(result: TrialResult) -> TrialResult:
        if any(result is one for one in latest):
            return result
        kept = next(one for one in latest if one.trial.label == result.trial.label)
        if not result.accuracy or result.accuracy != kept.accuracy:
            return result
        accuracy = result.accuracy.model_copy(update={"row_scores": {}})
        return result.model_copy(update={"accuracy": accuracy, "changed_answers": []})

    rounds = [
        one.model_copy(update={"results": [*map(trimmed, one.results)]})
        for one in report.race.rounds
    ]
    return report.model_copy(update={"race": report.race.model_copy(update={"rounds": rounds})})


def write_report(report: RunReport) -> None:
    report = _without_repeated_rows(public_report(report))
    page = Path(report.report)
    write_text(page.with_suffix(".json"), report.model_dump_json(indent=2) + "\n")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters.update(number=number, code_spans=_code_spans)
    html = pages.from_string(read_text(Path(__file__).with_name("page.html.jinja"))).render(
        run=report,
        headline=headline(report),
        reasons=reasons(report),
        table=result_table(report),
        legend=legend(report),
        latency=charts.latency_charts(report),
        drift=charts.drift_chart(report),
        changed=[
            (short_names(report)[one.trial.label], one)
            for one in latest_results(report)
            if one.changed_answers
        ],
        memory=charts.memory_parts(report),
    )
    write_text(page, html)
