"""What speculation gained: at each load for the winner, and as findings where it gained nothing."""

from collections.abc import Iterator

from pipeline.findings import Finding
from pipeline.search.confirmation import Standings
from pipeline.search.drafters import drafting_of, without_speculation
from pipeline.search.results import LoadGain, Payoff, Trial, TrialResult
from pipeline.search.rules import DRAFT_FAILED, DRAFT_UNUSED


def _speeds(result: TrialResult | None) -> dict[int, float]:
    """Tokens a second by the number of streams, where the load generator was not the limit."""
    loads = result.measured.curve if result and result.measured else []
    return {
        one.streams: one.tokens_per_s.value for one in loads if one.streams and not one.client_bound
    }


def payoff_of(standings: Standings, winner: Trial) -> Payoff | None:
    """None if the winner doesn't speculate."""
    context, result = standings.context, standings.finalist(winner)
    if not (drafting := drafting_of(context, winner)) or not result or not result.measured:
        return None
    ours = _speeds(result)
    theirs = _speeds(standings.finalist(without_speculation(context, winner)))
    server = result.measured.figures.server
    return Payoff(
        method=drafting.method,
        drafted_tokens=drafting.tokens,
        acceptance_length=server.acceptance_length if server else None,
        acceptance_by_position=server.acceptance_by_position if server else [],
        loads=[
            LoadGain(streams=streams, with_draft=ours[streams], without_draft=theirs[streams])
            for streams in sorted(ours)
            if theirs.get(streams)
        ],
    )


def payoff_sentences(payoff: Payoff) -> Iterator[str]:
    if payoff.acceptance_length:
        yield (
            f"Drafting {payoff.drafted_tokens} at a time, a step yields "
            f"{payoff.acceptance_length:.1f} tokens."
        )
    paying = [load for load in payoff.loads if load.gain > 1]
    if not paying:
        return
    last = paying[-1]
    paid = f"at {last.streams} stream{'s' if last.streams > 1 else ''} ({last.gain:.2f} times)"
    if heavier := [load for load in payoff.loads if load.streams > last.streams]:
        first = heavier[0]
        yield f"Speculation paid {paid}, and no longer at {first.streams} ({first.gain:.2f} times)."
    else:
        yield f"Speculation still paid {paid}, the heaviest load that was compared."


def draft_findings(standings: Standings) -> Iterator[Finding]:
    context, winner = standings.context, standings.winner
    results = [one for done in standings.rounds for one in done.results]
    drafted = [one for one in results if drafting_of(context, one.trial)]
    for one in drafted:
        if one.failure:
            yield DRAFT_FAILED.found(f"{one.trial.label}: {one.failure}")
    timed = [one for one in drafted if not one.failure]
    if not timed or not winner or drafting_of(context, winner):
        return
    fastest = max(timed, key=lambda one: one.merit)
    best, won = standings.finalist(fastest.trial) or fastest, standings.finalist(winner)
    assert won
    fate = f"dropped out ({best.problem})" if best.problem else f"ran at {best.measured}"
    yield DRAFT_UNUSED.found(
        f"The best trial with speculation, {best.trial.label}, {fate}. {winner.label} won at "
        f"{won.measured}."
    )
