"""One round's goodput: the rate at which the same arrivals, played faster, break the SLO."""

import math
from collections.abc import Callable, Generator

from pipeline.bench.load import Probe
from pipeline.recipe import Slo

STEP = 1.1
MOST_PROBES = 12


def strain(probe: Probe, slo: Slo) -> float:
    """The factor on the SLO's limits that the probe would just meet: 1 or less holds it."""
    shares = sorted(
        1000 * max(one.ttft / (slo.ttft_ms or math.inf), one.tpot / (slo.tpot_ms or math.inf))
        for one in probe.samples
    )
    return shares[math.ceil(round(slo.attainment * len(shares), 6)) - 1]


def crossing(
    strain_at: Callable[[float], float], start: float, guess: float
) -> Generator[None, None, float]:
    """Bracket the rate from `start`, and interpolate. It is 0 if no rate held the SLO."""
    strains: dict[float, float] = {}
    rate, low, high = start, 0.0, math.inf
    for tried in range(MOST_PROBES):
        strains[rate] = strain_at(rate)
        yield
        low, high = (rate, high) if strains[rate] <= 1 else (low, rate)
        if high <= low * STEP * 1.001:
            break
        if low * STEP < guess < high / STEP:
            rate = guess
        elif low and math.isfinite(high):
            rate = math.sqrt(low * high)
        else:
            stride = STEP ** min(max(1, tried), 4)
            rate = low * stride or high / stride
    if not low or math.isinf(high):
        return low
    below, above = (math.log(max(strains[end], 1e-9)) for end in (low, high))
    return float(low * (high / low) ** (below / (below - above)))
