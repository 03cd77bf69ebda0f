"""Whether a draft is worth making, and which trials speculate with how many drafted tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import linear_regression

from pipeline.bench.requests import request_kind
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.layout import read_layout
from pipeline.engines.speculation import Drafter, tokens_per_step
from pipeline.engines.tuning import Deployment
from pipeline.search.context import SearchContext
from pipeline.search.drafters import drafter_of, drafters_for, drafting_of, without_speculation
from pipeline.search.launches import deployment_of
from pipeline.search.ranking import LEAST_GAIN
from pipeline.search.results import SearchRound, Trial, TrialResult

WORTH_TRAINING = 1.05  # the predicted gain from which `auto` makes a draft
WORTH_A_TRIAL = 1.04  # the predicted gain from which another number of tokens is tried
CLEARLY_FASTER = 1.1
DRAFTED_TOKEN_COST = 0.15  # as a share of a step, where the card or the model can't be sized


def _plain(context: SearchContext, candidate: str) -> Deployment:
    return deployment_of(context, Trial(candidate=candidate))


def _streams_in_flight(context: SearchContext, deployment: Deployment) -> int:
    """The workload's streams, or as many as its rate keeps busy, or its SLO and the cache allow."""
    workload, most = context.recipe.workload, context.streams
    if deployment.kv_tokens:
        most = max(1, min(most, deployment.kv_tokens // deployment.request_tokens))
    limit = workload.slo.tpot_ms if workload.goal == "goodput" else None
    for streams in range(1, most) if workload.rate or limit else ():
        if not (ms := context.engine.token_ms(deployment, streams, Drafter(), 0)):
            break
        busy = workload.rate and workload.rate * deployment.output_tokens * ms / 1000
        if (busy and busy <= streams) or (limit and ms >= limit):
            return streams
    return most


def _predicted_ms(context: SearchContext, candidate: str, drafter: Drafter) -> dict[int, float]:
    """The time of a token by the number of drafted ones, from 0. Unsized, it is only relative."""
    deployment = _plain(context, candidate)
    streams = _streams_in_flight(context, deployment)
    return {
        tokens: context.engine.token_ms(deployment, streams, drafter, tokens)
        or (1 + DRAFTED_TOKEN_COST * tokens) / tokens_per_step(drafter.acceptance, tokens)
        for tokens in range(drafter.most_tokens + 1)
    }


def _promising_tokens(context: SearchContext, candidate: str, drafter: Drafter) -> list[int]:
    """The best number of drafted tokens, and the best one that is not its neighbour.

    Neighbours differ by less than the noise, and would not show where the optimum lies.
    """
    times = _predicted_ms(context, candidate, drafter)
    best, *others = sorted(times.keys() - {0}, key=times.__getitem__)
    return [best, *[one for one in others if abs(one - best) > 1][:1]]


def _likely_leaders(context: SearchContext, names: Sequence[str], drafter: Drafter) -> list[str]:
    """The one with 8-bit arithmetic, and the fastest by prediction if that is clearly faster.

    A roofline flatters 4-bit weights, whose kernels slow down with several tokens in a step.
    """
    times = {name: min(_predicted_ms(context, name, drafter).values()) for name in names}
    fastest = min(names, key=lambda name: (times[name], context.candidates[name].kl))
    for name in names:
        if (layout := read_layout(context.candidates[name].config)) and layout.activations:
            return [name, fastest] if times[name] > CLEARLY_FASTER * times[fastest] else [name]
    return [fastest]


def _may_win(context: SearchContext) -> list[str]:
    return [name for name, candidate in context.candidates.items() if candidate.may_win]


def _is_asked_for(context: SearchContext) -> bool:
    return context.recipe.speculation.mode == "on" or bool(context.recipe.speculation.draft)


def why_no_speculation(context: SearchContext) -> str | None:
    """What rules out any drafter, however good it is."""
    recipe = context.recipe
    if recipe.speculation.mode == "off":
        return "The recipe turns speculation off."
    if recipe.variants:
        return "A draft learns one model's answers, and each of the recipe's variants has its own."
    if not recipe.tuning.flags and not _is_asked_for(context):
        return "The recipe's tuning.flags is false. Set `speculation: on` to race a draft anyway."
    if request_kind(context.requests) != "chat":
        return (
            "Speculation can be measured only on your own chat requests, and this workload sends "
            "text of fixed lengths."
        )
    if not (names := _may_win(context)):
        return "No candidate may win."
    defaults = Checkpoint(context.candidates[names[0]].folder).json("generation_config.json")
    sampling = [
        {**defaults, **(one.chat or {}), **one.sampling, **recipe.workload.sampling}
        for one in context.requests
    ]
    if why := context.engine.why_no_speculation(recipe.engine.flags, sampling):
        return why
    if context.machine.device.is_cpu and not _is_asked_for(context):
        return "A CPU has no arithmetic to spare for checking guesses. `speculation: on` tries it."
    return None


def why_no_draft(context: SearchContext) -> str | None:
    """A sentence on why no draft should be made or fetched for this race, or else None."""
    if (why := why_no_speculation(context)) or context.recipe.speculation.draft:
        return why
    names = _may_win(context)
    if why := context.engine.why_no_trained_draft(context.candidates[names[0]].config):
        return why
    if _is_asked_for(context):
        return None
    leaders = _likely_leaders(context, names, Drafter())
    times = [_predicted_ms(context, name, Drafter()) for name in leaders]
    without = min(one.pop(0) for one in times)
    gain = without / min(min(one.values()) for one in times)
    if gain >= WORTH_TRAINING:
        return None
    streams = _streams_in_flight(context, _plain(context, leaders[0]))
    return (
        f"With {streams} requests at once on the {context.machine.device.name}, a draft is "
        f"predicted to give {gain:.2f} times the speed. `speculation: on` trains one anyway."
    )


def _drafting(context: SearchContext, trial: Trial, drafter: Drafter, tokens: int) -> Trial:
    return trial.with_flags([context.engine.speculation_flag(drafter, tokens)])


def first_speculative_trials(context: SearchContext) -> Iterator[Trial]:
    """For each drafter, two numbers of tokens on the likeliest leader and one on any other.

    They have the flags that are expected to help speculation, and the very first is also tried
    without those.
    """
    own = {name: drafters_for(context, name) for name in _may_win(context)}
    if not any(own.values()) or why_no_speculation(context):
        return
    for is_artifact in (True, False):
        able = {name: one for name in own for one in own[name] if one.is_artifact == is_artifact}
        if not able:
            continue
        leaders = _likely_leaders(context, list(able), next(iter(able.values())))
        for name, count in zip(leaders, (2, 1), strict=False):
            plain, tokens = Trial(candidate=name), _promising_tokens(context, name, able[name])
            helpful = context.engine.propose_with_speculation(_plain(context, name))
            start = plain.with_flags(helpful) if context.recipe.tuning.flags else plain
            if start != plain and name == leaders[0]:
                yield _drafting(context, plain, able[name], tokens[0])
            yield from (_drafting(context, start, able[name], one) for one in tokens[:count])


def _carried_over(context: SearchContext, leader: Trial, first: SearchRound) -> Iterator[Trial]:
    """The leader with the speculation that helped another artifact most, if its own had none."""
    drafted = [one for one in first.results if drafting_of(context, one.trial)]
    if any(one.trial.candidate == leader.candidate for one in drafted):
        return

    def gain(result: TrialResult) -> float:
        plain = first.result_of(Trial(candidate=result.trial.candidate))
        if plain and plain.merit and result.measured:
            return result.merit / plain.merit
        return 0 if plain and plain.measured else LEAST_GAIN  # the draft had no fair chance

    best = max(drafted, key=gain, default=None)
    if best and gain(best) >= LEAST_GAIN:
        trial = leader.with_flags(best.trial.tuned)
        if drafter_of(context, trial):
            yield trial


def _neighbour(
    context: SearchContext, leader: TrialResult, rounds: Sequence[SearchRound]
) -> Iterator[Trial]:
    """The leader with one token more or fewer, if the last round's figures point there.

    A step's cost is taken as linear in the drafted tokens, through those that were measured.
    """
    drafter, ours = drafter_of(context, leader.trial), drafting_of(context, leader.trial)
    assert drafter and ours
    base, merits = without_speculation(context, leader.trial), {}
    for one in rounds[-1].results:
        theirs = drafting_of(context, one.trial)
        alike = one.measured and one.merit and without_speculation(context, one.trial) == base
        if alike and one.measured and theirs and theirs.method == ours.method:
            merits[theirs.tokens] = one.merit
            server = one.measured.figures.server
            if server and len(server.acceptance_by_position) == max(merits):
                drafter = replace(drafter, acceptance=server.acceptance_by_position)
    if len(merits) > 1:
        costs = [tokens_per_step(drafter.acceptance, k) / merit for k, merit in merits.items()]
        slope, intercept = linear_regression(list(merits), costs)
        times = {
            k: (intercept + slope * k) / tokens_per_step(drafter.acceptance, k)
            for k in range(1, drafter.most_tokens + 1)
        }
    else:
        times = _predicted_ms(context, leader.trial.candidate, drafter)
    own = [one.trial for done in rounds for one in done.results]
    tried = [drafting_of(context, one) for one in own if one.candidate == base.candidate]
    near = [
        k
        for k in (ours.tokens - 1, ours.tokens + 1)
        if 1 <= k <= drafter.most_tokens and replace(ours, tokens=k) not in tried
    ]
    best = min(near, key=times.__getitem__, default=None)
    if best and times[ours.tokens] >= WORTH_A_TRIAL * times[best]:
        yield _drafting(context, leader.trial, drafter, best)


def next_speculative_trials(
    context: SearchContext, leader: TrialResult, rounds: Sequence[SearchRound]
) -> Iterator[Trial]:
    if drafting_of(context, leader.trial):
        return _neighbour(context, leader, rounds)
    return _carried_over(context, leader.trial, rounds[0])
