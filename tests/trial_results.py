"""Trial results with a real run's measurement, for tests that start no server."""

from pipeline.bench.stats import latency, over_rounds
from pipeline.manifest import Flag, load_manifest
from pipeline.search import Trial, TrialResult
from tests.releases import FORMAT_1

STEADY = [1, 1.004, 0.996]
MEASURED = load_manifest(FORMAT_1).profiles[0].measured


def trial_result(
    candidate,
    speed=1000,
    tuned=(),
    meets_slo=True,
    complete=True,
    ttft=0.01,
    step=0.008,
    gpu_busy=None,
    **server,
):
    rounds = [speed * one for one in STEADY]
    seen = {
        "server": MEASURED.figures.server.model_copy(update=server),
        "ttft": latency([ttft]),
        "itl": latency([step]),
        "gpu_busy": gpu_busy,
        "attainment": float(meets_slo),
    }
    measured = MEASURED.model_copy(
        update={
            "score": over_rounds(rounds),
            "rounds": rounds,
            "meets_slo": meets_slo,
            "complete": complete,
            "figures": MEASURED.figures.model_copy(update=seen),
            "curve": [],
        }
    )
    flags = [Flag(name=name, value=value, reason=name) for name, value in dict(tuned).items()]
    return TrialResult(trial=Trial(candidate=candidate, tuned=flags), measured=measured)
