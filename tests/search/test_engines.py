"""Races between engines, with simulated servers."""

from dataclasses import replace

import pytest

from pipeline.engines.launch import Flag
from pipeline.engines.vllm.engine import Vllm
from pipeline.manifest.schema import DraftSummary
from pipeline.runtime.hardware import GIB
from pipeline.search import Draft, Trial, race, rounds
from pipeline.search.engine_checks import measurement_checks
from pipeline.search.launches import launch_of
from tests.search.test_confirmation import names, simulated
from tests.trial_results import trial_result


class First(Vllm):
    def propose(self, deployment, seen):
        if seen:
            yield [Flag(name=f"{self.name}-flag", value=1, reason="Its own.")]


class Second(First):
    name, title, converts_drafts = "sglang", "Second", True


@pytest.fixture
def two(context):
    """bf16 and fp8 on each of two engines."""

    def make(second=Second, entry="sglang", **keys):
        one = context(names=["bf16", "fp8"], engines=["vllm", entry], **keys)
        candidates = {
            name + suffix: replace(candidate, name=name + suffix, engine=engine)
            for name, candidate in one.candidates.items()
            for engine, suffix in (("vllm", ""), ("sglang", "@sglang"))
        }
        engines = {kind.name: kind(**dict(one.engine)) for kind in (First, second)}
        return replace(one, engine=engines["vllm"], engines=engines, candidates=candidates)

    return make


def speeds(first, second, tuning=1.0):
    """fp8 gains 30% on both engines, and `tuning` is what the second one's flag gains."""

    def speed(trial, _plan):
        plain = (second if "@" in trial.candidate else first) * (1.3 if "fp8" in trial.label else 1)
        return plain * (tuning if "sglang-flag" in names(trial) else 1)

    return simulated(speed)


def test_the_verdict_says_that_a_losing_engine_had_a_slow_build(two):
    context = two()
    slow = context.engines["sglang"].model_copy(update={"shortcomings": ("without AVX2",)})
    context = replace(context, engines=context.engines | {"sglang": slow})
    assert "Second is slow on this machine (without AVX2)" in race(context, runner=speeds(9, 5)).why


def test_an_engine_that_trails_until_it_is_tuned_wins(two):
    result = race(two(), runner=speeds(1000, 700, tuning=2))
    assert result.winner.trial.label == "fp8@sglang sglang-flag=1"
    assert result.baseline.merit == pytest.approx(1000) and result.baseline_name == "bf16"
    assert "ran in Second at" in result.why and "The best in vLLM was fp8" in result.why
    for trial in (one.trial for one in result.results):
        assert names(trial) <= {"sglang-flag" if "@" in trial.candidate else "vllm-flag"}


def test_an_engine_out_of_reach_is_not_tuned_or_confirmed_and_the_verdict_tells_of_it(two):
    result = race(two(), runner=speeds(1000, 300))
    assert [one.trial.label for one in result.results if "@" in one.trial.label] == [
        "bf16@sglang",
        "fp8@sglang",
    ]
    assert "in the search, which is 30% of the winner's speed" in result.why


def test_a_close_engine_is_confirmed_and_a_tie_goes_to_the_first(two):
    result = race(two(), runner=speeds(1000, 1010))
    assert result.winner.trial.label == "fp8"
    assert "fp8@sglang" in [one.trial.label for one in result.finalists]
    assert "the engine that is listed first" in result.why


def test_a_launch_has_only_its_own_engines_settings(two):
    entry = {"name": "sglang", "flags": {"page-size": 4}, "env": {"THEIRS": "1"}}
    context = two(entry=entry, engine={"flags": {"seed": 3}})
    ours, theirs = (launch_of(context, Trial(candidate=name)) for name in ("fp8", "fp8@sglang"))
    assert (ours.engine, theirs.engine) == ("vllm", "sglang") and ours.model == theirs.model
    assert "seed" in ours.flags and "page-size" not in ours.flags and "THEIRS" not in ours.env
    assert "page-size" in theirs.flags and "seed" not in theirs.flags and "THEIRS" in theirs.env


@pytest.mark.parametrize("phase", ["search", "confirmation"])
def test_engines_share_a_gpu_only_if_all_of_them_can(two, monkeypatch, phase):
    class Unsized(Second):
        @classmethod
        def overhead_bytes(cls, *_):
            return None

    monkeypatch.setattr(rounds, "free_bytes", lambda _: 139 * GIB)
    monkeypatch.setattr(rounds.host, "free_memory", lambda: 128 * GIB)
    monkeypatch.setattr(rounds.host, "cores", lambda: 16)
    trials = [Trial(candidate=name) for name in ("bf16", "fp8", "fp8@sglang")]
    plan = rounds.RoundPlan(phase, phase, trials)
    assert rounds.arrange(two(), plan) == [(trials, True)]
    assert rounds.arrange(two(Unsized), plan) == [([one], False) for one in trials]


@pytest.mark.parametrize(
    ("held_out", "seen", "outcome"),
    [
        ([0.8, 0.6], 2.1, "passed"),
        ([0.8, 0.6], 1.2, "failed"),
        ([0.8, 0.6], None, "missing"),
        ([], 1.2, "passed"),
        ([], 1.0, "failed"),
    ],
)
def test_a_converted_draft_must_be_accepted_about_as_on_held_out_rows(
    two, tmp_path, held_out, seen, outcome
):
    (tmp_path / "config.json").write_text("{}")
    summary = DraftSummary(method="eagle3", source="trained", acceptance_by_position=held_out)
    context = replace(two(), draft=(draft := Draft(tmp_path, {}, summary)))
    trial = Trial(candidate="fp8@sglang", tuned=[Second.speculation_flag(draft.drafter, 2)])
    result = trial_result("fp8@sglang", acceptance_length=seen).model_copy(update={"trial": trial})
    checked = result.with_checks(measurement_checks(context, result))
    assert [one.outcome for one in checked.engine_checks] == [outcome]
    assert checked.qualifies == (outcome != "failed")
