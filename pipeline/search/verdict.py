"""Why the winner won, or why nothing did, in words."""

from collections.abc import Iterator, Sequence

from pipeline.bench.measure import Measurement
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.evaluate.comparison import describe
from pipeline.search.confirmation import Standings
from pipeline.search.context import SearchContext
from pipeline.search.drafters import speculation_flags
from pipeline.search.payoff import payoff_of, payoff_sentences
from pipeline.search.ranking import LEAST_GAIN, contenders, engine_leaders, rounds_of
from pipeline.search.results import Trial, TrialResult
from pipeline.search.rules import is_host_bound
from pipeline.search.variants import variant_sentences


def _measured(standings: Standings, trial: Trial) -> Measurement:
    finalist = standings.finalist(trial)
    assert finalist and finalist.measured
    return finalist.measured


def _count(starts: int) -> str:
    return "1 start" if starts == 1 else f"{starts} starts"


def _comparisons(standings: Standings, winner: Trial) -> Iterator[str]:
    def fastest(trials: Sequence[Trial]) -> Trial:
        return max(trials, key=lambda one: _measured(standings, one).merit)

    preferred = standings.preferred_to(winner)
    if preferred:
        rival = fastest(preferred)
        gain = standings.gain(winner, rival)
        yield (
            f"In {_count(len(gain.log_ratios))} side by side it was {gain.ratio - 1:.0%} faster "
            f"than {rival.label} ({_measured(standings, rival)}), which is more than the noise."
        )
    if others := standings.by_preference[len(preferred) + 1 :]:
        rival = fastest(others)
        named, gain = (
            f"{rival.label} ({_measured(standings, rival)})",
            standings.gain(rival, winner),
        )
        if gain.ratio <= 1:
            yield f"{named} was no faster."
            return
        # It may have beaten the winner, and not a finalist that lies between the two.
        unproven = [one for one in standings.preferred_to(rival) if not standings.beats(rival, one)]
        other = winner if winner in unproven else fastest(unproven)
        gain = standings.gain(rival, other)
        several = standings.context.has_several_engines
        first_engine = "then to the engine that is listed first, " if several else ""
        needed = gain.needed(standings.confidence(rival, other))
        yield (
            f"{named} differs from {other.label} by {gain.ratio - 1:+.1%}, which is within the "
            f"noise: over {_count(len(gain.log_ratios))} it would take {needed - 1:+.1%}. A tie "
            f"goes to less drift, {first_engine}and then to fewer flags."
        )


def _other_engines(standings: Standings, winner: Trial) -> Iterator[str]:
    """How the best trial of each other engine did."""
    context, won = standings.context, standings.finalist(winner)
    assert won
    for name, engine in context.engines.items():
        own = context.on_engine(name)
        if winner.candidate in own.candidates:
            continue
        rounds = rounds_of(own, standings.rounds)
        results = {one.trial.label: one for done in rounds for one in done.results}
        confirmed = [one for one in standings.finalists if one.trial.label in results]
        results |= {one.trial.label: one for one in confirmed}
        searched = [done for done in rounds if done.phase == "search"]
        leaders = [results[one.trial.label] for one in engine_leaders(own, searched)]
        if timed := contenders(own, confirmed + leaders) or contenders(own, [*results.values()]):
            best = max(timed, key=lambda one: one.merit)
            source = "" if best in confirmed else " in the search"
            yield (
                f"The best in {engine.title} was {best.trial.label}, at {best.measured}{source}, "
                f"which is {best.merit / won.merit:.0%} of the winner's speed."
            )
            if engine.shortcomings:
                yield (
                    f"This build of {engine.title} is slow on this machine "
                    f"({'; '.join(engine.shortcomings)}), so a better one may win."
                )
        elif lost := next((one for one in results.values() if one.problem), None):
            cause = str(lost.problem).removesuffix(".")
            yield f"Nothing qualified in {engine.title}. {lost.trial.label}: {cause}."
        else:
            yield f"No candidate for {engine.title} passed the drift gate."


def _quality(result: TrialResult) -> Iterator[str]:
    if accuracy := result.accuracy:
        low, high = accuracy.interval
        scored = (
            f"It scores {accuracy.score:.1%} (95% interval {low:.1%} to {high:.1%}) on "
            f"{accuracy.samples:,} rows, by the {accuracy.scorer} scorer"
        )
        if accuracy.comparison:
            scored += f". Against {result.compared_with}, {describe(accuracy.comparison)}"
        yield f"{scored}."
    yield from variant_sentences(result)


def _rejected_for_accuracy(standings: Standings) -> Iterator[str]:
    latest = {one.trial.label: one for done in standings.rounds for one in done.results}
    named = [
        f"{label} ({one.scores[0].score:.1%})"
        for label, one in latest.items()
        if one.is_rejected_for_accuracy
    ]
    if len(named) > 1:
        yield f"{', '.join(named[:-1])} and {named[-1]} were rejected for accuracy."
    elif named:
        yield f"{named[0]} was rejected for accuracy."


def _length_notes(finalists: Sequence[TrialResult]) -> Iterator[str]:
    for one in finalists:
        if one.measured and one.merit < one.measured.merit / LEAST_GAIN:
            yield (
                f"The answers of {one.trial.label} differ in length from those of "
                f"{one.compared_with} by {one.length_ratio - 1:+.0%}, which counts against it."
            )


def why_it_won(standings: Standings, winner: Trial) -> str:
    """From the confirmed figures. Only another engine's best trial may have one of the search."""
    measured = _measured(standings, winner)
    context, engine = standings.context, standings.context.for_trial(winner).engine
    is_plain = not context.has_several_engines and type(engine) is DEFAULT_ENGINE
    where = "" if is_plain else f" in {engine.title}"
    sentences = [f"{winner.label} ran{where} at {measured} over {_count(len(measured.starts))}."]
    sentences += [
        text for one in standings.finalists if one.trial == winner for text in _quality(one)
    ]
    sentences += _comparisons(standings, winner)
    sentences += _other_engines(standings, winner)
    sentences += _rejected_for_accuracy(standings)
    if payoff := payoff_of(standings, winner):
        sentences += [flag.reason for flag in speculation_flags(standings.context, winner)]
        sentences += payoff_sentences(payoff)
    sentences += _length_notes(standings.finalists)
    sentences += [
        f"{one.trial.label} dropped out in confirmation: {one.problem}."
        for one in standings.finalists
        if not one.is_rejected_for_accuracy
        and (one.objections or (one.problem and one.merit > measured.merit))
    ]
    if is_host_bound(measured):
        sentences.append("The server is bound by the host's CPU, so smaller weights gain little.")
    return " ".join(sentences)


def why_none_won(context: SearchContext, results: Sequence[TrialResult]) -> str:
    eligible = [one for one in results if context.candidates[one.trial.candidate].may_win]
    if not (timed := [one for one in eligible if one.measured and not one.objections]):
        causes = "".join(f"\n{one.trial.label}: {one.problem}" for one in eligible)
        return f"No candidate passed its checks in {context.titles}.{causes}"

    def overshoot(result: TrialResult) -> float:
        assert result.measured
        figures = result.measured.figures
        limits = ((figures.ttft, slo.ttft_ms), (figures.tpot, slo.tpot_ms))
        return max((seen.p95.value / limit for seen, limit in limits if seen and limit), default=0)

    slo, device = context.recipe.workload.slo, context.machine.device
    closest = min(timed, key=overshoot)
    assert closest.measured
    figures, planned = closest.measured.figures, context.candidates[closest.trial.candidate].planned
    load = f"{figures.rate:.2g} requests/s" if figures.rate else f"{figures.streams} at a time"
    seen = [
        f"{name} {one.p95.value:,.1f} ms"
        for name, one in (("TTFT", figures.ttft), ("TPOT", figures.tpot))
        if one
    ]
    sentences = [
        f"Nothing meets the SLO. {closest.trial.label} came closest, with p95 "
        f"{' and '.join(seen)} at {load}."
    ]
    floor, ceiling = planned.prefill_floor_ms, planned.decode_ceiling_tokens_per_s
    if slo.ttft_ms and floor and floor > slo.ttft_ms:
        sentences.append(
            f"At its peak arithmetic the {device.name} needs {floor:,.0f} ms for such a prompt."
        )
    if slo.tpot_ms and ceiling and 1000 / ceiling > slo.tpot_ms:
        sentences.append(
            f"At its full bandwidth the {device.name} needs {1000 / ceiling:.1f} ms a token."
        )
    return " ".join(sentences)
