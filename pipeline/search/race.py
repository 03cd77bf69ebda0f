"""Heats until no flag gains, then the winner alone."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pipeline.bench.measure import Measurement
from pipeline.bench.throttle import Throttle
from pipeline.findings import Finding
from pipeline.manifest import Flag
from pipeline.manifest.environment import flags_for_manifest, for_manifest
from pipeline.plan.audit import audit
from pipeline.record import Record
from pipeline.runtime import progress
from pipeline.runtime.device_lock import sole_use
from pipeline.runtime.files import digest_of
from pipeline.runtime.hardware import other_users
from pipeline.search.context import BUSY, CLIENT_BOUND, SearchContext, Trial, TrialResult
from pipeline.search.launches import MEMORY_FLAGS, env_of, flags_of
from pipeline.search.proposals import first_trials, next_trials
from pipeline.search.ranking import BASELINE, ranked, why_it_won, why_none_won
from pipeline.search.rounds import run_heat


class SearchRound(Record):
    name: str
    outcomes: list[TrialResult]
    seconds: float
    cached: bool = False
    findings: list[Finding] = []


class Race(Record):
    heats: list[SearchRound]
    winner: TrialResult | None = None  # as confirmed alone
    flags: list[Flag] = []  # these and env as they are published, with secrets withheld
    env: dict[str, str] = {}
    baseline: Measurement | None = None
    why: str = ""  # empty until the race has ended
    findings: list[Finding] = []

    @property
    def outcomes(self) -> list[TrialResult]:
        return [outcome for heat in self.heats for outcome in heat.outcomes]


class _Unsettled(Exception):
    """A heat in which a server failed is not kept: the cause may be gone next time."""

    def __init__(self, heat: SearchRound) -> None:
        self.heat = heat


def _heat(
    course: SearchContext, name: str, trials: Sequence[Trial], found: Measurement | None = None
) -> SearchRound:
    recipe = course.recipe
    launches = [
        (
            trial,
            (entry := course.entries[trial.entry]).digest,
            entry.may_win,
            flags_of(course, trial),
            env_of(course, trial),
        )
        for trial in trials
    ]
    conditions = [
        course.machine,
        course.engine.version,
        recipe.workload.model_copy(update={"trace": None}),
        recipe.quality,
    ]
    probes = [
        recipe.tuning.probe_s,
        recipe.tuning.rounds,
        digest_of(course.requests),
        digest_of(course.reference),
    ]

    def run(_: Path) -> SearchRound:
        throttle = Throttle()
        with sole_use():
            started, others = time.monotonic(), other_users(course.machine.device)
            outcomes = run_heat(course, name, trials, throttle, found)
        busy = [BUSY.found(f"{others} as the servers start.")] if others else []
        seconds, findings = time.monotonic() - started, [*busy, *throttle.findings]
        heat = SearchRound(name=name, outcomes=outcomes, seconds=seconds, findings=findings)
        for one in outcomes:
            said = "; ".join(str(part) for part in (one.measured, one.problem) if part)
            progress.log.info("race: %s: %s: %s", name, one.trial.label, said)
        if any(outcome.failure for outcome in outcomes):
            raise _Unsettled(heat)
        return heat

    with progress.stage(f"race: {name}"):
        try:
            stored = course.store.build(
                "heat", [name, launches, conditions, probes, found, course.nonce], SearchRound, run
            )
            return stored.result.model_copy(update={"cached": stored.cached})
        except _Unsettled as unsettled:
            return unsettled.heat


def _trials_after(course: SearchContext, heats: Sequence[SearchRound]) -> list[Trial]:
    """The next heat's, with the leader first. There are none once the search is over."""
    if not heats:
        return first_trials(course)
    leaders = ranked(course, heats[-1].outcomes)
    tried = [outcome.trial for heat in heats for outcome in heat.outcomes]
    if not leaders or not (trials := next_trials(course, leaders[0], tried)):
        return []
    if sum(heat.seconds for heat in heats) > course.recipe.tuning.budget_s:
        progress.log.info("The time budget is spent, so %d more trials are left out.", len(trials))
        return []
    return [leaders[0].trial, *trials]


def _findings(course: SearchContext, heats: Sequence[SearchRound]) -> Iterator[Finding]:
    for heat in heats:
        yield from heat.findings
        for outcome in heat.outcomes:
            label, named = (
                outcome.trial.label,
                {flag.name for flag in flags_of(course, outcome.trial)},
            )
            if outcome.measured and outcome.measured.figures.client_bound:
                yield CLIENT_BOUND.found(f"The load generator was the limit for {label}.")
            if outcome.startup and not named & {"linear-backend", "data-parallel-size"}:
                resized = {flag.name for flag in outcome.trial.tuned} | set(
                    course.recipe.engine.flags
                )
                as_planned = len(heat.outcomes) == 1 and not resized & {
                    *MEMORY_FLAGS,
                    "kv-cache-dtype",
                }
                yield from audit(
                    label, course.entries[outcome.trial.entry].planned, outcome.startup, as_planned
                )


def _published(flags: Sequence[Flag]) -> list[Flag]:
    values = flags_for_manifest({flag.name: flag.value for flag in flags})
    return [flag.model_copy(update={"value": values[flag.name]}) for flag in flags]


def race(course: SearchContext, after_heat: Callable[[Race], None]) -> Race:
    """`after_heat` is given the race so far, which is all there is if it is interrupted."""
    heats: list[SearchRound] = []

    def keep(heat: SearchRound) -> None:
        heats.append(heat)
        after_heat(Race(heats=heats))

    while trials := _trials_after(course, heats):
        keep(_heat(course, f"heat {len(heats) + 1}", trials))
    contenders: dict[str, tuple[TrialResult, SearchRound]] = {}
    for heat in reversed(heats):
        for outcome in ranked(course, heat.outcomes):
            contenders.setdefault(outcome.trial.label, (outcome, heat))
    baseline = next((one.measured for one in heats[0].outcomes if one.trial == BASELINE), None)
    winner, why, fallen = None, "", list[Trial]()
    for outcome, heat in contenders.values():
        keep(_heat(course, f"confirm {outcome.trial.entry}", [outcome.trial], outcome.measured))
        if (confirmed := heats[-1].outcomes[0]).qualifies:
            winner = confirmed
            why = why_it_won(
                course, outcome, [one for one in heat.outcomes if one.trial not in fallen]
            )
            if outcome.trial.tuned and heat is not heats[0]:
                first = heats[0].outcomes
                why = f"{why_it_won(course, ranked(course, first)[0], first)} Then {why}"
            why += "".join(
                f" {trial.label} led, and failed when it was run alone." for trial in fallen
            )
            break
        fallen.append(outcome.trial)
    final = {one.trial.label: one for heat in heats for one in heat.outcomes}
    return Race(
        heats=heats,
        winner=winner,
        flags=_published(flags_of(course, winner.trial)) if winner else [],
        env=for_manifest(env_of(course, winner.trial)) if winner else {},
        baseline=winner.measured if winner and winner.trial == BASELINE else baseline,
        why=why or why_none_won(course, list(final.values())),
        findings=list({found.message: found for found in _findings(course, heats)}.values()),
    )
