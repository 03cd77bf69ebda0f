"""Recorded measurements whose rounds are known."""

from pipeline.manifest import load_manifest
from tests.releases import FORMAT_1

STEADY = [1000, 1005, 995, 1002]
PROFILE = load_manifest(FORMAT_1).profiles[0]


def measured(throughputs, slower_ttft=1, **figures):
    rounds = [{"throughput": one, "ttft.p50": slower_ttft * 1e5 / one} for one in throughputs]
    figures = PROFILE.measured.figures.model_copy(update={"rounds": rounds, **figures})
    return PROFILE.measured.model_copy(update={"figures": figures})
