"""report.json and report.html. The page loads nothing and runs nothing."""

from pathlib import Path

import jinja2

from pipeline.files import read_text, write_text
from pipeline.report import charts
from pipeline.report.record import RunReport
from pipeline.report.table import LEGEND, number, result_table

HEADLINES = {
    "published": "{winner} won and is published",
    "measured": "{winner} won",
    "prepared": "Prepared for the {target}",
    "rejected": "Nothing was published",
    "failed": "The run failed",
}


def headline(report: RunReport) -> str:
    return HEADLINES[report.status].format(winner=report.winner, target=report.target)


def write_report(report: RunReport) -> None:
    page = Path(report.report)
    write_text(page.with_suffix(".json"), report.model_dump_json(indent=2) + "\n")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["number"] = number
    html = pages.from_string(read_text(Path(__file__).with_name("page.html.jinja"))).render(
        run=report,
        headline=headline(report),
        table=result_table(report),
        legend=LEGEND,
        latency=charts.latency_charts(report),
        drift=charts.drift_chart(report),
        memory=charts.memory_parts(report),
    )
    write_text(page, html)
