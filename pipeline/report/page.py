"""report.json and report.html. The page loads nothing and runs nothing."""

import re
from html import escape
from pathlib import Path

import jinja2

from pipeline.capacity.cost import money
from pipeline.capacity.wording import number
from pipeline.engines.lookup import engine_named
from pipeline.report import charts
from pipeline.report.record import RunReport
from pipeline.report.secrets import public_report
from pipeline.report.table import (
    latest_results,
    legend,
    result_table,
    short_names,
    token_cost,
    variant_table,
)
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


def _baseline(report: RunReport) -> str:
    """The baseline's name doesn't say its engine, which matters once several have raced."""
    assert report.race
    name = report.race.baseline_name
    plans = [one for candidate in report.candidates for one in candidate.engines]
    own = next((one.engine for one in plans if one.name == name), None)
    if own and any(one.engine != own for one in plans):
        name += f" in {engine_named(own).title}"
    return f"{name} with default flags"


def _gain(report: RunReport) -> list[str]:
    race = report.race
    won, plain = race and race.winner and race.winner.measured, race and race.baseline
    if not won or not plain or won == plain or report.exit_code:
        return []
    assert race
    baseline = _baseline(report)
    if not plain.meets_slo:
        return [f"{baseline} misses the SLO."]
    gain = (
        f"At {won}, it is {won.merit / plain.merit:.2f} times as fast as {baseline}, which was "
        f"confirmed beside it at {plain}."
    )
    return [gain]


def _cost(report: RunReport) -> list[str]:
    race = report.race
    if not race or not race.winner or not (cost := token_cost(report, race.winner.measured)):
        return []
    sentence = f"At the measured load, a million output tokens cost {money(cost)}"
    if race.baseline != race.winner.measured and (plain := token_cost(report, race.baseline)):
        sentence += f", against {money(plain)} for {_baseline(report)}"
    return [f"{sentence}."]


def reasons(report: RunReport) -> list[str]:
    """The verdict's reason, and what the winner gains on serving the merged model as it is."""
    return [report.why, *_gain(report), *_cost(report)]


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
        if result.variants and result.variants == kept.variants:
            result = result.model_copy(update={"variants": {}, "changed_answers": []})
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
        variants=variant_table(report),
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
