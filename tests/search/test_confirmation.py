"""Whole races with simulated servers, whose speed differs from start to start."""

import math
import random
from collections import Counter

import pytest

from pipeline.search import SearchRound, race
from tests.trial_results import trial_result

# On an H200, FP8 led bf16 by 7% in one start of the servers and trailed by 2% in the next.
# That is a standard deviation of 6.4% for the ratio, and so 4.5% for one server.
MEASURED_NOISE = 0.045
NO_FLAGS = {"tuning": {"flags": False}}


def simulated(speed_of, noise=0.0, seed=0, shared=True):
    """A round runner. `speed_of(trial, plan)` is a true speed, or the facts of a bad result."""
    chance = random.Random(seed)

    def result(trial, plan):
        speed = speed_of(trial, plan)
        facts = speed if isinstance(speed, dict) else {"speed": speed}
        facts["speed"] *= math.exp(chance.gauss(0, noise))
        return trial_result(trial.candidate, **facts).model_copy(update={"trial": trial})

    def run(_context, plan):
        results = [result(trial, plan) for trial in plan.trials]
        alone = len(results) == 1 or not shared
        return SearchRound(
            name=plan.name, phase=plan.phase, results=results, seconds=60, shared=not alone
        )

    return run


def by_candidate(**speeds):
    return lambda trial, _plan: speeds[trial.candidate]


def names(trial):
    return {flag.name for flag in trial.tuned}


def winners(context, speed_of, races=200):
    results = (
        race(context, runner=simulated(speed_of, MEASURED_NOISE, seed)) for seed in range(races)
    )
    return Counter(one.winner.trial.candidate for one in results)


@pytest.mark.parametrize("settings", [NO_FLAGS, {}])
def test_equal_candidates_give_the_lossless_one_19_times_of_20(context, settings):
    won = winners(context(**settings), by_candidate(bf16=1000, fp8=1000, awq=1000))
    assert won["bf16"] >= 190


@pytest.mark.parametrize("settings", [NO_FLAGS, {}])
def test_a_true_gain_of_15_percent_is_found_19_times_of_20(context, settings):
    won = winners(context(**settings), by_candidate(bf16=1000, fp8=1150, awq=1000))
    assert won["fp8"] >= 190


def test_a_clear_gain_takes_the_fewest_starts_and_a_final_check(context):
    result = race(context(**NO_FLAGS), runner=simulated(by_candidate(bf16=1000, fp8=1400, awq=900)))
    rounds = [(one.name, [r.trial.label for r in one.results]) for one in result.rounds[1:]]
    assert rounds == [
        ("confirmation 1", ["bf16", "fp8"]),
        ("confirmation 2", ["bf16", "fp8"]),
        ("final check 1", ["fp8"]),
    ]
    assert "40% faster than bf16" in result.why


def test_every_published_figure_is_from_confirmation(context):
    def speed(trial, plan):
        factor = {"search": 1.5, "confirmation": 1, "final check": 2}[plan.phase]
        return factor * {"bf16": 1000, "fp8": 1400, "awq": 900}[trial.candidate]

    result = race(context(**NO_FLAGS), runner=simulated(speed))
    assert result.winner.measured.starts == pytest.approx([1400, 1400])
    assert result.baseline.score.value == pytest.approx(1000)
    assert "1,400 tokens/s" in result.why and "2,100" not in result.why


def test_a_leader_that_is_confirmed_at_half_speed_loses_to_a_rival_that_joins_late(context):
    def speed(trial, plan):
        if trial.candidate == "fp8":
            return 3000 if plan.phase == "search" else 1300
        return {"bf16": 1000, "awq": 2600}[trial.candidate]

    result = race(context(**NO_FLAGS), runner=simulated(speed))
    assert result.winner.trial.label == "awq" and len(result.winner.measured.starts) == 2


@pytest.mark.parametrize("phase", ["confirmation", "final check"])
def test_a_leader_that_misses_the_slo_later_gives_way(context, phase):
    def speed(trial, plan):
        if trial.candidate == "fp8":
            return {"speed": 3000, "meets_slo": plan.phase != phase}
        return {"bf16": 1000, "awq": 1500}[trial.candidate]

    result = race(context(**NO_FLAGS), runner=simulated(speed))
    assert result.winner.trial.label == "awq"
    assert "fp8 dropped out in confirmation: misses the SLO" in result.why


def test_a_lossy_flag_that_gains_nothing_itself_does_not_ship(context):
    def speed(trial, plan):
        lucky = plan.phase == "search" and "kv-cache-dtype" in names(trial)
        budget = 1.3 if "max-num-batched-tokens" in names(trial) else 1
        return {"bf16": 1000, "fp8": 1400, "awq": 900}[trial.candidate] * budget * (1 + lucky / 10)

    winner = race(context(), runner=simulated(speed)).winner.trial
    assert winner.candidate == "fp8" and "max-num-batched-tokens" in names(winner)
    assert "kv-cache-dtype" not in names(winner)


def test_a_lossy_artifact_does_not_ride_on_a_flag_that_helps_any(context):
    def speed(trial, plan):
        lucky = plan.phase == "search" and trial.candidate == "fp8"
        return (1300 if "max-num-batched-tokens" in names(trial) else 1000) * (1 + lucky / 10)

    winner = race(context(), runner=simulated(speed)).winner.trial
    assert winner.candidate == "bf16" and "max-num-batched-tokens" in names(winner)


def test_a_close_race_gets_more_starts_and_says_what_it_would_take(context):
    runner = simulated(by_candidate(bf16=1000, fp8=1030, awq=700))
    result = race(context(**NO_FLAGS), runner=runner)
    assert result.winner.trial.label == "bf16" and len(result.baseline.starts) == 6
    assert "by +3.0%, which is within the noise: over 6 starts it would take" in result.why
    hurried = race(context(tuning={"flags": False, "budget_s": 100}), runner=runner)
    assert len(hurried.baseline.starts) == 2


def test_a_server_that_waits_for_the_host_is_called_so(context):
    runner = simulated(lambda *_: {"speed": 1000, "gpu_busy": 0.55})
    result = race(context(**NO_FLAGS), runner=runner)
    (finding,) = [one for one in result.findings if one.rule == "host-bound"]
    assert "55%" in finding.message and "faster cores" in finding.fix
    assert "bound by the host's CPU" in result.why


def test_the_recorded_race_holds_no_secret(context):
    env = {"PGPASSWORD_2": "hunter2", "OMP_NUM_THREADS": "2"}
    own = context(engine={"env": env, "flags": {"otlp-traces-endpoint": "http://a:hunter2@b"}})
    result = race(own, runner=simulated(by_candidate(bf16=1000, fp8=900, awq=900)))
    assert "hunter2" not in result.model_dump_json() and result.env["OMP_NUM_THREADS"] == "2"
