"""Trials' outcomes with a real run's measurement, for tests that start no server."""

from pipeline.bench.stats import latency, over_rounds
from pipeline.manifest import Flag, load_manifest
from pipeline.search import Trial, TrialResult
from tests.releases import FORMAT_1

STEADY = [1, 1.004, 0.996]


def outcome(entry, speed=1000, noise=STEADY, tuned=(), meets_slo=True, ttft=0.01, **server):
    own, rounds = load_manifest(FORMAT_1).profiles[0].measured, [speed * one for one in noise]
    figures = own.figures.model_copy(
        update={"server": own.figures.server.model_copy(update=server), "ttft": latency([ttft])}
    )
    changes = {"score": over_rounds(rounds), "rounds": rounds, "meets_slo": meets_slo}
    measured = own.model_copy(update=changes | {"figures": figures, "curve": []})
    flags = [Flag(name=name, value=value, reason="") for name, value in dict(tuned).items()]
    return TrialResult(trial=Trial(entry=entry, tuned=flags), measured=measured)
