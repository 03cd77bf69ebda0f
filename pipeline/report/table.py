"""The result table, in words and figures that the terminal, the page and Prefect all show."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from pipeline.bench.measure import UNITS
from pipeline.bench.stats import Latency
from pipeline.report.record import CandidateReport, RunReport
from pipeline.runtime.hardware import GIB
from pipeline.search import TrialResult

COLUMNS = (
    "candidate",
    "KL",
    "top-1",
    "GiB",
    "kernel",
    "TTFT ms",
    "TPOT ms",
    *UNITS.values(),
    "outcome",
)
LEGEND = "KL and top-1 are against the merged model, on held-out data. TTFT and TPOT are p50 / p95."


def short_names(report: RunReport) -> dict[str, str]:
    """For each trial's label. Flags are too long for a cell, so a tuned trial gets a letter."""
    names, letters = {}, defaultdict[str, Iterator[str]](lambda: map(chr, count(ord("A"))))
    for trial in (one.trial for one in (report.race.outcomes if report.race else [])):
        if trial.label not in names:
            letter = f" {next(letters[trial.entry])}" if trial.tuned else ""
            names[trial.label] = trial.entry + letter
    return names


def legend(report: RunReport) -> list[str]:
    tuned = [f"{name}: {label}" for label, name in short_names(report).items() if name != label]
    return [*tuned, LEGEND] if report.race else []


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _latency(seen: Latency | None) -> str:
    return f"{number(seen.p50.value)} / {number(seen.p95.value)}" if seen else ""


def short_kernel(kernel: str) -> str:
    for ending in ("ScaledMMLinearKernel", "LinearKernel", "ScaledMMKernel"):
        kernel = kernel.removesuffix(ending)
    return kernel


def _row(
    label: str, candidate: CandidateReport, outcome: TrialResult | None, verdict: str
) -> dict[str, str]:
    row = dict.fromkeys(COLUMNS, "") | {"candidate": label, "outcome": verdict}
    if candidate.drift:
        own = candidate.drift.held_out
        row |= {"KL": f"{own.kl_mean:.4f}", "top-1": f"{own.top1:.1%}"}
    startup = outcome.startup if outcome else None
    if weights := (startup and startup.weights_bytes) or (
        candidate.plan and candidate.plan.weights_bytes
    ):
        row["GiB"] = f"{weights / GIB:.2f}"
    if startup:
        row["kernel"] = ", ".join(map(short_kernel, startup.kernels))
    if outcome and outcome.measured:
        figures = outcome.measured.figures
        row |= {
            "TTFT ms": _latency(figures.ttft),
            "TPOT ms": _latency(figures.tpot),
            UNITS[outcome.measured.objective]: outcome.measured.amount,
        }
    return row


def _rows(report: RunReport, candidate: CandidateReport) -> Iterator[dict[str, str]]:
    heats = report.race.heats if report.race else []
    raced: dict[tuple[str, bool], TrialResult] = {}
    for heat in heats:
        for one in (one for one in heat.outcomes if one.trial.entry == candidate.name):
            raced.setdefault((one.trial.label, heat.name.startswith("confirm")), one)
    if not raced:
        verdict = f"{candidate.status}: {candidate.cause}" if candidate.cause else candidate.status
        yield _row(candidate.name, candidate, None, verdict)
    winner, names = report.race.winner if report.race else None, short_names(report)
    other = "lost" if report.race and report.race.why else "undecided"
    for (label, alone), outcome in raced.items():
        won = winner is not None and outcome.trial == winner.trial
        verdict = (
            ("winner" if alone else "led") if won else other if candidate.may_win else "baseline"
        )
        if outcome.problem and (candidate.may_win or not outcome.measured):
            verdict = outcome.problem
        yield _row(names[label] + ", alone" * alone, candidate, outcome, verdict)


def result_table(report: RunReport) -> list[dict[str, str]]:
    """A row for each trial, and one more where it was confirmed alone. No column is empty."""
    rows = [row for candidate in report.candidates for row in _rows(report, candidate)]
    shown = [column for column in COLUMNS if any(row[column] for row in rows)]
    return [{column: row[column] for column in shown} for row in rows]
