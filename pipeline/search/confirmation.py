"""Confirmation: the finalists and the baseline on fresh starts, until the winner is certain.

A search keeps whatever was lucky, so none of its figures decides or is published.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.bench.starts import combine_starts
from pipeline.search.context import SearchContext
from pipeline.search.drafters import drafter_of, drafting_of, without_speculation
from pipeline.search.ranking import contenders, engine_leaders, leader_of, loss_of, preference
from pipeline.search.results import SearchRound, Trial, TrialResult
from pipeline.search.significance import Gain

LOSSY_CONFIDENCE, LOSSLESS_CONFIDENCE = 0.99, 0.9
MOST_LOOKS = 3  # a close comparison is judged after up to this many times tuning.starts
# Another artifact is a finalist if the search put it this close to the leading one.
LESS_LOSSY_WITHIN, MORE_LOSSY_WITHIN = 0.75, 0.95
MAY_WELL_WIN_WITHIN = 0.85  # a less lossy artifact this close often can't be proven slower
DRAFT_CLEARLY_GAINS = 1.33
OTHER_ENGINE_WITHIN = 0.75  # likewise for the best trial of another engine
OVERTAKEN_BY = 1.25  # a searched trial this much faster than the confirmed winner joins late


def _distinct(trials: Sequence[Trial]) -> list[Trial]:
    return list({trial.label: trial for trial in trials}.values())


@dataclass(frozen=True)
class Standings:
    """What follows from the rounds so far. It starts no server."""

    context: SearchContext
    rounds: Sequence[SearchRound]

    def _phase(self, phase: str) -> list[SearchRound]:
        return [one for one in self.rounds if one.phase == phase]

    def _starts(self, trial: Trial) -> list[TrialResult]:
        results = (one.result_of(trial) for one in self._phase("confirmation"))
        return [one for one in results if one]

    def final_check(self, trial: Trial) -> TrialResult | None:
        results = (one.result_of(trial) for one in self._phase("final check"))
        return next(filter(None, results), None)

    def _confirmed(self, trial: Trial) -> TrialResult:
        starts, alone = self._starts(trial), self.final_check(trial)
        if broken := next((one for one in starts if not one.measured), None):
            return broken
        if alone and not alone.qualifies:
            return alone
        measured = combine_starts(
            [one.measured for one in starts if one.measured], self.context.recipe.workload.slo
        )
        return (alone or starts[-1]).model_copy(update={"measured": measured})

    @cached_property
    def finalists(self) -> list[TrialResult]:
        entered = [one.trial for done in self._phase("confirmation") for one in done.results]
        return [self._confirmed(trial) for trial in _distinct(entered)]

    def finalist(self, trial: Trial) -> TrialResult | None:
        return next((one for one in self.finalists if one.trial == trial), None)

    def gain(self, ours: Trial, theirs: Trial) -> Gain:
        pairs = [
            (one.result_of(ours), one.result_of(theirs)) for one in self._phase("confirmation")
        ]
        return Gain(
            [math.log(a.merit / b.merit) for a, b in pairs if a and b and a.merit and b.merit]
        )

    def confidence(self, ours: Trial, theirs: Trial) -> float:
        """A false gain costs accuracy if the trial is lossier, and otherwise only a default."""
        lossier = loss_of(self.context, ours) > loss_of(self.context, theirs)
        return LOSSY_CONFIDENCE if lossier else LOSSLESS_CONFIDENCE

    def beats(self, ours: Trial, theirs: Trial) -> bool:
        return self.gain(ours, theirs).is_proven(self.confidence(ours, theirs))

    @cached_property
    def by_preference(self) -> list[Trial]:
        """The finalists that may win, with the one that wins a tie first."""
        qualified = contenders(self.context, self.finalists)
        qualified.sort(key=lambda one: (preference(self.context, one.trial), -one.merit))
        return [one.trial for one in qualified]

    def preferred_to(self, trial: Trial) -> list[Trial]:
        return self.by_preference[: self.by_preference.index(trial)]

    @cached_property
    def winner(self) -> Trial | None:
        """The last one that beats every finalist which is preferred to it."""
        unbeaten = [
            trial
            for trial in self.by_preference
            if all(self.beats(trial, other) for other in self.preferred_to(trial))
        ]
        return unbeaten[-1] if unbeaten else None

    # Who must take part

    @cached_property
    def _searched(self) -> list[TrialResult]:
        """The latest result of each trial that qualified in the search."""
        latest = {one.trial.label: one for done in self._phase("search") for one in done.results}
        return contenders(self.context, list(latest.values()))

    def _first_trials(self, candidate: str) -> list[TrialResult]:
        return [one for one in self.rounds[0].results if one.trial.candidate == candidate]

    def _best_first_trial(self, candidate: str) -> TrialResult | None:
        """Without speculation, which only some artifacts were tried with."""
        own = [
            one for one in self._first_trials(candidate) if not drafting_of(self.context, one.trial)
        ]
        return max(contenders(self.context, own), key=lambda one: one.merit, default=None)

    def _on_other_artifacts(self, trial: Trial) -> Iterator[Trial]:
        """The trial's flags on the unquantized weights, and on each artifact that came close.

        They are all on the trial's own engine.
        """
        context = self.context.for_trial(trial)
        specific = context.engine.artifact_flags
        own, kl = self._best_first_trial(trial.candidate), context.candidates[trial.candidate].kl
        carried = [flag for flag in trial.tuned if flag.name not in specific]
        for name, candidate in context.candidates.items():
            if name == trial.candidate or not (best := self._best_first_trial(name)):
                continue
            within = LESS_LOSSY_WITHIN if candidate.kl <= kl else MORE_LOSSY_WITHIN
            if context.is_unquantized(name) or not own or best.merit >= within * own.merit:
                kept = [flag for flag in best.trial.tuned if flag.name in specific]
                other = Trial(candidate=name).with_flags([*kept, *carried])
                yield other if drafter_of(context, other) else without_speculation(context, other)

    def _on_other_engines(self, trial: Trial) -> list[Trial]:
        """The best trial of each other engine that came close."""
        own = self.context.for_trial(trial).candidates
        close = engine_leaders(self.context, self._phase("search"), OTHER_ENGINE_WITHIN)
        return [one.trial for one in close if one.trial.candidate not in own]

    def _draft_clearly_gains(self, candidate: str) -> bool:
        """Whether the first round left the artifact far behind when it had no draft."""
        own = contenders(self.context, self._first_trials(candidate))
        best = max((one.merit for one in own), default=0)
        without = self._best_first_trial(candidate)
        return bool(without and best > DRAFT_CLEARLY_GAINS * without.merit)

    def _ablations(self, trial: Trial) -> list[Trial]:
        """The trial without its flags, without each lossy one, and without its draft."""
        is_lossy = self.context.for_trial(trial).engine.is_lossy
        lossless = [trial.without(one) for one in trial.changes if any(map(is_lossy, one))]
        is_settled = drafting_of(self.context, trial) and self._draft_clearly_gains(trial.candidate)
        plain = [] if is_settled else [Trial(candidate=trial.candidate)]
        return [*plain, *lossless, without_speculation(self.context, trial)]

    def _rivals_of(self, trial: Trial) -> list[Trial]:
        """The trial, and those that show what its engine, weights, draft and flags gain."""
        others = [*self._on_other_artifacts(trial), *self._on_other_engines(trial)]
        return [trial, *self._ablations(trial), *others]

    def _rivals_in_advance(self, nominee: Trial) -> Iterator[Trial]:
        """The ablations of each less lossy artifact that may well win in the nominee's place.

        They add a server to these starts, and would otherwise take whole starts of their own.
        """
        own = self._best_first_trial(nominee.candidate)
        for other in self._on_other_artifacts(nominee):
            theirs = self._best_first_trial(other.candidate)
            is_close = own and theirs and theirs.merit >= MAY_WELL_WIN_WITHIN * own.merit
            if is_close and loss_of(self.context, other) < loss_of(self.context, nominee):
                yield from self._ablations(other)

    def _is_out(self, trial: Trial) -> bool:
        """Its server failed or a gate rejected it. The baseline stays if it only misses the SLO."""
        results = [one for done in self.rounds for one in done.results if one.trial == trial]
        if results and not results[-1].measured:
            return True
        confirmed = self.finalist(trial)
        return bool(confirmed and not confirmed.qualifies and trial != self.context.baseline)

    def _nominee(self) -> Trial | None:
        """The search's leader, and after it any trial that the confirmed figures put ahead."""
        leaders = [] if self.finalists else engine_leaders(self.context, self.rounds)
        if leader := leader_of(self.context, leaders):
            return leader.trial
        best = max((one.merit for one in contenders(self.context, self.finalists)), default=0)
        waiting = [one for one in self._searched if not self.finalist(one.trial)]
        ahead = leader_of(self.context, [one for one in waiting if one.merit > OVERTAKEN_BY * best])
        return ahead.trial if ahead else None

    def _challengers(self) -> list[Trial]:
        """Finalists that might yet win: they lead all that are preferred to them, unproven."""
        order = self.by_preference
        return [
            trial
            for trial in (order[order.index(self.winner) + 1 :] if self.winner else [])
            if all(
                not (gain := self.gain(trial, other)).log_ratios or gain.is_worth_having
                for other in self.preferred_to(trial)
            )
        ]

    def _unproven(self, trial: Trial) -> list[Trial]:
        return [other for other in self.preferred_to(trial) if not self.beats(trial, other)]

    def next_start(self, may_extend: bool) -> list[Trial]:
        """The trials of the next confirmation start. There are none once it is decided.

        `may_extend` allows more than `tuning.starts` starts for a close comparison.
        """
        least = self.context.recipe.tuning.starts
        done = self._phase("confirmation")
        if len(done) % least:  # the verdict is looked at only after whole sets of starts
            return [one.trial for one in done[-1].results if not self._is_out(one.trial)]
        wanted: list[Trial] = []
        for trial in filter(None, (self._nominee(), self.winner)):
            rivals = [one for one in self._rivals_of(trial) if not self._is_out(one)]
            if any(not self.finalist(one) for one in rivals):
                wanted += rivals
                wanted += [one for one in self._rivals_in_advance(trial) if not self._is_out(one)]
        for trial in self._challengers():
            starts = min(len(self.gain(trial, one).log_ratios) for one in self._unproven(trial))
            if starts < (MOST_LOOKS * least if may_extend else 1):
                wanted += [trial, *self._unproven(trial)]
        if not wanted:
            return []
        baseline = self.context.baseline
        has_baseline = baseline.candidate in self.context.candidates and not self._is_out(baseline)
        always = [baseline] if has_baseline else []
        return _distinct([*always, *filter(None, [self.winner]), *wanted])

    def needs_final_check(self) -> bool:
        """A winner that shared the GPU has not yet run with exactly its published flags."""
        if not self.winner or self.final_check(self.winner):
            return False
        own = [one for one in self._phase("confirmation") if one.result_of(self.winner)]
        return own[-1].shared
