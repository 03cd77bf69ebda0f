"""Counts the gate's verdicts on a release against itself, and against a slowed copy.

    python -m benchmarks.gate RELEASE [--slow "max-num-batched-tokens=32 max-num-seqs=8"]...

The servers start once, and each comparison measures two of them afresh. Each `--slow` gets a server
and one trial, and the one whose slowdown is nearest to 12.5% is then counted.
"""

import argparse
import statistics
from collections import Counter

import yaml

from pipeline.bench.measure import Measurement
from pipeline.gate.judge import OBJECTIVES, Check, against_baseline
from pipeline.gate.remeasure import running, until_decided
from pipeline.gate.step import PROBE_SECONDS, ROUNDS, TOLERANCE
from pipeline.hardware import this_machine
from pipeline.manifest import Flag, Profile
from pipeline.recipe import Tuning
from pipeline.registry import release_of

WANTED_SLOWDOWN = 0.125
TRIAL_ROUNDS = 3


def slowed(profile: Profile, settings: str) -> Profile:
    slow = [
        Flag(name=name, value=yaml.safe_load(value), reason="A known slowdown.")
        for name, value in (setting.split("=", 1) for setting in settings.split())
    ]
    return profile.model_copy(update={"flags": [*profile.flags, *slow]})


def judge(results: list[Measurement]) -> list[Check]:
    new, old = results
    return [against_baseline(OBJECTIVES[new.objective], new, old, TOLERANCE, paired=True)]


def count(given: argparse.Namespace) -> None:
    release = release_of(given.release)
    profile = release.manifest.profile(None, this_machine().device.name)
    names = ["the baseline", "itself", *given.slow]
    profiles = [profile, profile, *(slowed(profile, setting) for setting in given.slow)]
    with running([(release, one) for one in profiles], None, trust=True) as servers:

        def compare(at: int, rounds: int = given.rounds) -> tuple[Check, float]:
            tuning = Tuning(rounds=rounds, probe_s=given.probe_s)
            pair = [(release, profiles[at]), (release, profile)]
            (check,), (new, old) = until_decided(pair, [servers[at], servers[0]], tuning, judge)
            print(names[at], check.outcome, check.detail, f"{len(new.rounds)} rounds", flush=True)
            return check, old.merit / new.merit - 1

        def tally(at: int, times: int) -> None:
            checks, slowdowns = zip(*(compare(at) for _ in range(times)), strict=True)
            outcomes = dict(Counter(check.outcome for check in checks))
            print(f"{names[at]}: {outcomes}, {statistics.fmean(slowdowns):+.1%} slower", flush=True)

        if given.slow:
            slowdowns = {at: compare(at, TRIAL_ROUNDS)[1] for at in range(2, len(names))}
            tally(min(slowdowns, key=lambda at: abs(slowdowns[at] - WANTED_SLOWDOWN)), 10)
        tally(1, 20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--slow", metavar="'FLAG=VALUE ...'", action="append", default=[])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--probe-s", type=float, default=PROBE_SECONDS)
    count(parser.parse_args())
