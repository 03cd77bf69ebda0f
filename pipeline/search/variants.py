"""A launch's quality under each variant's name: that its adapter is applied, and its accuracy."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from pipeline.engines.client import Endpoint
from pipeline.evaluate.accuracy_results import ChatCheck
from pipeline.evaluate.accuracy_rules import NO_UNQUANTIZED_REFERENCE, UNDECIDED
from pipeline.evaluate.chat_checks import ChatCheckEvaluator
from pipeline.evaluate.comparison import describe
from pipeline.evaluate.variant_rules import UNPROVEN
from pipeline.evaluate.variants import AdapterEvaluator, ForVariant
from pipeline.findings import Finding, some
from pipeline.search.context import SearchContext, ServedVariant
from pipeline.search.evaluations import evaluated, judge_answers
from pipeline.search.results import Trial, TrialResult, VariantResult

MOST_CHANGED_ANSWERS = 10
MOST_NAMED = 12  # variants in a sentence


def _chat_checks(
    context: SearchContext, trial: Trial, variant: ServedVariant, endpoint: Endpoint
) -> list[ChatCheck]:
    assert variant.task
    checker = ChatCheckEvaluator(variant.task.rows, context.candidates[trial.candidate].folder)
    found = evaluated(context, trial, ForVariant(variant.name, checker), endpoint)
    assert found
    return found.checks


def _task_facts(
    context: SearchContext, trial: Trial, variant: ServedVariant, endpoint: Endpoint, in_full: bool
) -> dict[str, Any]:
    """As `judge_answers` gives them. Unless `in_full`, only the plain launch's length ratio."""
    if not (task := variant.task):
        return {}
    if not in_full:
        plain = Trial(candidate=trial.candidate)
        answers = evaluated(context, plain, task.evaluator, None)
        facts = judge_answers(context, task, plain, answers) if answers else {}
        return {"length_ratio": facts.get("length_ratio", 1.0)}
    checks = _chat_checks(context, trial, variant, endpoint)
    if failed := [f"{one.name} failed: {one.detail}" for one in checks if one.outcome == "failed"]:
        return {"objections": failed}
    answers = evaluated(context, trial, task.evaluator, endpoint)
    assert answers
    return judge_answers(context, task, trial, answers) | {"chat_checks": checks}


def _with_variant(
    context: SearchContext,
    result: TrialResult,
    variant: ServedVariant,
    endpoint: Endpoint,
    in_full: bool,
) -> TrialResult:
    name, tokens = variant.name, result.startup.context if result.startup else None
    applied = AdapterEvaluator(name, variant.predictions, tokens)
    served = evaluated(context, result.trial, applied, endpoint)
    assert served
    against = served.objections(context.recipe.quality)
    facts = {} if against else _task_facts(context, result.trial, variant, endpoint, in_full)
    own = VariantResult(
        served=served, **{key: facts[key] for key in facts.keys() & VariantResult.model_fields}
    )
    changed = [*result.changed_answers, *facts.get("changed_answers", ())]
    changed.sort(key=lambda one: one.candidate_score - one.reference_score)
    passed = [one for one in facts.get("chat_checks", ()) if one.outcome == "passed"]
    findings = [
        one.model_copy(update={"message": f"{name}: {one.message}"})
        for one in facts.get("findings", ())
    ]
    return result.model_copy(
        update={
            "variants": {**result.variants, name: own},
            "objections": [f"{name}: {one}" for one in against or facts.get("objections", ())],
            "chat_checks": [*{one.name: one for one in (*result.chat_checks, *passed)}.values()],
            "compared_with": result.compared_with or own.compared_with,
            "changed_answers": changed[:MOST_CHANGED_ANSWERS],
            "findings": [*result.findings, *findings],
        }
    )


def with_variants(
    context: SearchContext, result: TrialResult, endpoint: Endpoint, in_full: bool
) -> TrialResult:
    """The result with each variant's quality. The first objection ends the checks.

    The probes ask only for variants, so it is their answers whose lengths count.
    """
    for variant in context.variants:
        if result.objections:
            return result
        result = _with_variant(context, result, variant, endpoint, in_full)
    if not result.variants:
        return result
    ratio = fmean(one.length_ratio for one in result.variants.values())
    return result.model_copy(update={"length_ratio": ratio})


def variant_findings(context: SearchContext, winner: TrialResult) -> Iterator[Finding]:
    if winner.variants and not winner.accuracy:  # else they are reported with that
        yield from winner.findings
    for name, own in winner.variants.items():
        if own.served.applied is None:
            yield UNPROVEN.found(
                f"{name} changes the base's log-probabilities by only {own.served.effect:.2g} "
                "nats a token, so it is not shown that the engine applies it."
            )
        if not own.accuracy:
            continue
        if (comparison := own.accuracy.comparison) and comparison.outcome == "undecided":
            yield UNDECIDED.found(f"{name} on {winner.trial.label}: {describe(comparison)}.")
        if (reference := own.compared_with or winner.trial.label) != context.baseline.label:
            yield NO_UNQUANTIZED_REFERENCE.found(f"The reference for accuracy is {reference}.")


def variant_sentences(winner: TrialResult) -> Iterator[str]:
    """What the verdict says of the winner's variants."""
    if proven := [name for name, own in winner.variants.items() if own.served.applied]:
        yield f"The server applies these adapters as peft does: {some(proven, MOST_NAMED)}."
    if scores := winner.variant_accuracy:
        named = (f"{name} {one.score:.1%}" for name, one in scores.items())
        yield f"The variants score: {some(named, MOST_NAMED)}."
    if paired := {name: one.comparison for name, one in scores.items() if one.comparison}:
        worst = max(paired, key=lambda name: paired[name].drop)
        reference = winner.variants[worst].compared_with
        yield f"Against {reference}, {worst} fares worst: {describe(paired[worst])}."
