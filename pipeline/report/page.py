"""report.json and report.html. The page loads nothing and runs nothing."""

from pathlib import Path

import jinja2

from pipeline.report import charts
from pipeline.report.record import RunReport
from pipeline.report.secrets import public_report
from pipeline.report.table import latest_results, legend, number, result_table, short_names
from pipeline.runtime.files import read_text, write_text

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


def write_report(report: RunReport) -> None:
    report = public_report(report)
    page = Path(report.report)
    write_text(page.with_suffix(".json"), report.model_dump_json(indent=2) + "\n")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["number"] = number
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
