"""The result table, in words and figures that the terminal, the page and Prefect all show."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import count

from pipeline.bench.measure import UNITS, Measurement
from pipeline.bench.stats import Latency
from pipeline.capacity.cost import cost_per_million_tokens, money, output_tokens_per_s
from pipeline.capacity.wording import number as number
from pipeline.evaluate.accuracy_results import Accuracy
from pipeline.report.record import CandidateReport, RunReport
from pipeline.runtime.hardware import GIB
from pipeline.search import Race, TrialResult
from pipeline.search.results import REJECTED_FOR_ACCURACY

COST, MISSING = "cost/M", "missing checks"
COLUMNS = (
    "candidate",
    "accuracy",
    "change",
    *UNITS.values(),
    COST,
    "TTFT ms",
    "TPOT ms",
    "KL",
    "answer KL",
    "GiB",
    "kernel",
    "starts",
    MISSING,
    "outcome",
)
# A narrow terminal loses these columns, from the first on. The page has them all.
DISPENSABLE = ("starts", "kernel", "answer KL", "GiB", "KL", "TPOT ms", "TTFT ms", "change")
COLUMN_GAP = 2
LONGEST_OUTCOME = 24  # characters; a longer cause goes under the table


def short_names(report: RunReport) -> dict[str, str]:
    """For each trial's label. Flags are too long for a cell, so a tuned trial gets a letter."""
    names, letters = {}, defaultdict[str, Iterator[str]](lambda: map(chr, count(ord("A"))))
    for trial in (one.trial for one in (report.race.results if report.race else [])):
        if trial.label not in names:
            letter = f" {next(letters[trial.candidate])}" if trial.tuned else ""
            names[trial.label] = trial.candidate + letter
    return names


def _explanations(report: RunReport, columns: Collection[str]) -> Iterator[str]:
    if "accuracy" in columns and report.scoring:
        yield report.scoring
    if "change" in columns:
        yield "The change in accuracy is in points, row by row, with its 90% interval."
    if "accuracy" in columns and any(one.variants for one in latest_results(report)):
        yield "Accuracy is the range over the variants, and a change is the worst of any."
    if any(unit in columns for unit in UNITS.values()):
        yield (
            "A finalist's speed is the mean of its confirmation starts; any other is from the "
            "search."
        )
    if COST in columns:
        yield (
            f"{COST} is the cost of a million output tokens at that speed, at "
            f"{report.price_per_hour:g} an hour for each GPU."
        )
    if latencies := [name for name in ("TTFT", "TPOT") if f"{name} ms" in columns]:
        yield f"{' and '.join(latencies)} {'are' if len(latencies) > 1 else 'is'} p50 / p95."
    if "KL" in columns:
        yield "KL is against the merged model, on held-out rows."
    if "answer KL" in columns:
        yield "Answer KL counts only the answers' tokens."


def _missing_checks(report: RunReport) -> Iterator[str]:
    """A line for each set of missing checks, with the candidates that lack it."""
    lacking = defaultdict[str, dict[str, None]](dict)
    for one in latest_results(report):
        if one.missing_checks:
            lacking[", ".join(one.missing_checks)][one.trial.candidate] = None
    for checks, names in lacking.items():
        yield f"{', '.join(names)}: the engine can't give these checks: {checks}."


def legend(report: RunReport, width: int | None = None) -> list[str]:
    """The lines under the table: tuned flags, causes too long for a cell, and what columns mean."""
    tuned = [f"{name}: {label}" for label, name in short_names(report).items() if name != label]
    causes = [
        f"{row['candidate']}: {cause}" for row, cause in _rows(report) if cause != row["outcome"]
    ]
    columns = next(iter(result_table(report, width)), {})
    return [
        *tuned,
        *causes,
        *_missing_checks(report),
        *filter(None, [" ".join(_explanations(report, columns))]),
    ]


def token_cost(report: RunReport, measured: Measurement | None) -> float | None:
    """Of a million output tokens. None without a price, or for a launch that misses the SLO."""
    if not report.price_per_hour or not measured or not measured.meets_slo:
        return None
    hourly = report.price_per_hour * (report.machine.count if report.machine else 1)
    speed = output_tokens_per_s(measured)
    return cost_per_million_tokens(hourly, speed) if speed else None


def _latency(seen: Latency | None) -> str:
    return f"{number(seen.p50.value)} / {number(seen.p95.value)}" if seen else ""


def short_kernel(kernel: str) -> str:
    for ending in ("ScaledMMLinearKernel", "LinearKernel", "ScaledMMKernel"):
        kernel = kernel.removesuffix(ending)
    return kernel


def _change(accuracy: Accuracy | None) -> str:
    if not accuracy or not (paired := accuracy.comparison):
        return ""
    low, high = (0 - 100 * bound for bound in reversed(paired.interval))
    return f"{0 - 100 * paired.drop:+.1f} ({low:+.1f} to {high:+.1f})"


def variant_table(report: RunReport) -> list[dict[str, str]]:
    """A row for each of the winner's variants, of which the result table has only the range."""
    winner = report.race.winner if report.race else None
    rows = [
        {
            "variant": name,
            "accuracy": f"{own.accuracy.score:.1%}" if own.accuracy else "not scored",
            "change": _change(own.accuracy),
            "rows": f"{own.accuracy.samples:,}" if own.accuracy else "",
            "scorer": own.accuracy.scorer if own.accuracy else "",
            "applied": "unproven" if own.served.applied is None else f"{own.served.applied:.0%}",
            "top-1": f"{own.served.top1:.1%}",
        }
        for name, own in (winner.variants.items() if winner else ())
    ]
    return [{key: row[key] for key in row if any(one[key] for one in rows)} for row in rows]


def _row(
    label: str, candidate: CandidateReport, result: TrialResult | None, verdict: str
) -> dict[str, str]:
    row = dict.fromkeys(COLUMNS, "") | {"candidate": label, "outcome": verdict}
    if candidate.drift:
        answers = candidate.drift.answers
        row["KL"] = f"{candidate.drift.held_out.kl_mean:.4f}"
        row["answer KL"] = f"{answers.kl_mean:.4f}" if answers else ""
    if result and (scores := result.scores):
        ends = sorted(one.score for one in scores)
        row["accuracy"] = " to ".join(dict.fromkeys(f"{one:.1%}" for one in (ends[0], ends[-1])))
        row["change"] = _change(scores[0])
    if result and result.missing_checks:
        row[MISSING] = str(len(result.missing_checks))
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


def _shortened(outcome: str, short: str) -> str:
    return outcome if len(outcome) <= LONGEST_OUTCOME else short


def _on_each_engine(candidate: CandidateReport) -> Iterator[CandidateReport]:
    """The candidate as each engine has it. One that dropped out for all is a single row."""
    if candidate.status != "ready" or not candidate.engines:
        yield candidate
        return
    for one in candidate.engines:
        facts = {"name": one.name, "plan": one.plan, "may_win": one.may_win, "cause": one.cause}
        yield candidate.model_copy(update=facts | {"status": "skipped" if one.cause else "ready"})


def _rows(report: RunReport) -> Iterator[tuple[dict[str, str], str]]:
    """Each row, with its outcome in full."""
    names = short_names(report)
    for candidate in (own for one in report.candidates for own in _on_each_engine(one)):
        raced = [one for one in latest_results(report) if one.trial.candidate == candidate.name]
        if not raced or not report.race:
            full = f"{candidate.status}: {candidate.cause}" if candidate.cause else candidate.status
            yield _row(candidate.name, candidate, None, _shortened(full, candidate.status)), full
            continue
        for one in raced:
            full = _verdict(report.race, candidate, one)
            rejected = REJECTED_FOR_ACCURACY if one.is_rejected_for_accuracy else "rejected"
            short = _shortened(full, "failed" if one.failure else rejected)
            row = _row(names[one.trial.label], candidate, one, short)
            if cost := token_cost(report, one.measured):
                row[COST] = money(cost)
            yield row, full


def result_table(report: RunReport, width: int | None = None) -> list[dict[str, str]]:
    """A row for each trial, and for each candidate that never raced. No column is empty.

    The least important columns are left out until it fits `width` characters.
    """
    rows = [row for row, _ in _rows(report)]
    widths = {
        column: max(len(column), *(len(row[column]) for row in rows))
        for column in COLUMNS
        if any(row[column] for row in rows)
    }
    for column in DISPENSABLE:
        if width and sum(widths.values()) + COLUMN_GAP * (len(widths) - 1) > width:
            widths.pop(column, None)
    return [{column: row[column] for column in widths} for row in rows]
