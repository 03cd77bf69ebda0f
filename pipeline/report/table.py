"""The result table, in words and figures that the terminal, the page and Prefect all show."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from pipeline.bench.measure import UNITS
from pipeline.bench.stats import Latency
from pipeline.report.record import CandidateReport, RunReport
from pipeline.runtime.hardware import GIB
from pipeline.search import Race, TrialResult

COLUMNS = (
    "candidate",
    "accuracy",
    "change",
    *UNITS.values(),
    "TTFT ms",
    "TPOT ms",
    "KL",
    "answer KL",
    "GiB",
    "kernel",
    "starts",
    "outcome",
)
ACCURACY_LEGEND = "The change in accuracy is in points, row by row, with its 90% interval."
LEGEND = (
    "A finalist's speed is the mean of its confirmation starts; any other is from the search. "
    "TTFT and TPOT are p50 / p95. KL is against the merged model, on held-out rows."
)


def short_names(report: RunReport) -> dict[str, str]:
    """For each trial's label. Flags are too long for a cell, so a tuned trial gets a letter."""
    names, letters = {}, defaultdict[str, Iterator[str]](lambda: map(chr, count(ord("A"))))
    for trial in (one.trial for one in (report.race.results if report.race else [])):
        if trial.label not in names:
            letter = f" {next(letters[trial.candidate])}" if trial.tuned else ""
            names[trial.label] = trial.candidate + letter
    return names


def legend(report: RunReport) -> list[str]:
    tuned = [f"{name}: {label}" for label, name in short_names(report).items() if name != label]
    accuracy = [f"{report.scoring} {ACCURACY_LEGEND}"] if report.scoring else []
    return [*tuned, *accuracy, LEGEND] if report.race else []


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _latency(seen: Latency | None) -> str:
    return f"{number(seen.p50.value)} / {number(seen.p95.value)}" if seen else ""


def short_kernel(kernel: str) -> str:
    for ending in ("ScaledMMLinearKernel", "LinearKernel", "ScaledMMKernel"):
        kernel = kernel.removesuffix(ending)
    return kernel


def _row(
    label: str, candidate: CandidateReport, result: TrialResult | None, verdict: str
) -> dict[str, str]:
    row = dict.fromkeys(COLUMNS, "") | {"candidate": label, "outcome": verdict}
    if candidate.drift:
        answers = candidate.drift.answers
        row["KL"] = f"{candidate.drift.held_out.kl_mean:.4f}"
        row["answer KL"] = f"{answers.kl_mean:.4f}" if answers else ""
    if result and result.accuracy:
        row["accuracy"] = f"{result.accuracy.score:.1%}"
        if paired := result.accuracy.comparison:
            low, high = (0 - 100 * bound for bound in reversed(paired.interval))
            row["change"] = f"{0 - 100 * paired.drop:+.1f} ({low:+.1f} to {high:+.1f})"
    startup = result.startup if result else None
    if weights := (startup and startup.weights_bytes) or (
        candidate.plan and candidate.plan.weights_bytes
    ):
        row["GiB"] = f"{weights / GIB:.2f}"
    if startup:
        row["kernel"] = ", ".join(map(short_kernel, startup.kernels))
    if result and result.measured:
        figures = result.measured.figures
        row |= {
            "TTFT ms": _latency(figures.ttft),
            "TPOT ms": _latency(figures.tpot),
            UNITS[result.measured.objective]: result.measured.amount,
            "starts": str(len(result.measured.starts) or ""),
        }
    return row


def latest_results(report: RunReport) -> list[TrialResult]:
    """Each trial's confirmed result if it is a finalist, and else its last one."""
    results = [*report.race.results, *report.race.finalists] if report.race else []
    return list({one.trial.label: one for one in results}.values())


def _verdict(race: Race, candidate: CandidateReport, result: TrialResult) -> str:
    if race.winner and result.trial == race.winner.trial:
        return "winner"
    if result.problem and (candidate.may_win or not result.measured):
        return result.problem
    if not candidate.may_win:
        return "baseline"
    if not race.why:
        return "undecided"
    ahead = race.winner and result in race.finalists and result.merit > race.winner.merit
    return "within the noise" if ahead else "lost"


def _rows(report: RunReport, candidate: CandidateReport) -> Iterator[dict[str, str]]:
    raced = [one for one in latest_results(report) if one.trial.candidate == candidate.name]
    if not raced or not report.race:
        verdict = f"{candidate.status}: {candidate.cause}" if candidate.cause else candidate.status
        yield _row(candidate.name, candidate, None, verdict)
        return
    names = short_names(report)
    for one in raced:
        yield _row(names[one.trial.label], candidate, one, _verdict(report.race, candidate, one))


def result_table(report: RunReport) -> list[dict[str, str]]:
    """A row for each trial, and for each candidate that never raced. No column is empty."""
    rows = [row for candidate in report.candidates for row in _rows(report, candidate)]
    shown = [column for column in COLUMNS if any(row[column] for row in rows)]
    return [{column: row[column] for column in shown} for row in rows]
