"""Counts the gate's verdicts on a release against itself, and against a slowed copy.

    python -m benchmarks.gate RELEASE [--slow max-num-seqs=52] [--times 20]

Two servers start once, and each comparison measures them afresh. `--slow` gives one of them a flag
that really slows it; the last line says by how much.
"""

import argparse
import statistics
from collections import Counter

import yaml

from pipeline.gate.judge import OBJECTIVES, against_baseline
from pipeline.gate.remeasure import in_turns, running
from pipeline.gate.step import PROBE_SECONDS, ROUNDS, TOLERANCE
from pipeline.hardware import this_machine
from pipeline.manifest import Flag
from pipeline.recipe import Tuning
from pipeline.registry import release_of


def count(given: argparse.Namespace) -> None:
    release = release_of(given.release)
    ours = theirs = release.manifest.profile(None, this_machine().device.name)
    if given.slow:
        name, _, value = given.slow.partition("=")
        slow = Flag(name=name, value=yaml.safe_load(value), reason="A known slowdown.")
        ours = theirs.model_copy(update={"flags": [*theirs.flags, slow]})
    contenders, outcomes, ratios = [(release, ours), (release, theirs)], Counter[str](), []
    tuning = Tuning(rounds=given.rounds, probe_s=given.probe_s)
    with running(contenders, None, trust=False) as servers:
        for _ in range(given.times):
            new, old = in_turns(contenders, servers, tuning)
            check = against_baseline(OBJECTIVES[new.objective], new, old, TOLERANCE, paired=True)
            outcomes[check.outcome] += 1
            ratios.append(new.merit / old.merit)
            print(check.outcome, check.detail, flush=True)
    print(dict(outcomes), f"at a mean change of {statistics.fmean(ratios) - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--slow", metavar="FLAG=VALUE")
    parser.add_argument("--times", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--probe-s", type=float, default=PROBE_SECONDS)
    count(parser.parse_args())
