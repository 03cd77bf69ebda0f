"""Whether one trial is faster than another by more than the noise between starts."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.bench.starts import error_between_starts
from pipeline.search.ranking import LEAST_GAIN


@dataclass(frozen=True)
class Gain:
    """One trial's speed over another's, from the starts that both took part in."""

    log_ratios: Sequence[float]

    @property
    def ratio(self) -> float:
        return math.exp(statistics.fmean(self.log_ratios)) if self.log_ratios else 1.0

    @property
    def is_worth_having(self) -> bool:
        return self.ratio >= LEAST_GAIN

    def needed(self, confidence: float) -> float:
        """The ratio that would be significant at this one-sided confidence."""
        from scipy.special import stdtrit

        if not self.log_ratios:
            return math.inf
        error, freedom = error_between_starts(self.log_ratios, servers=2)
        return max(LEAST_GAIN, math.exp(float(stdtrit(freedom, confidence)) * error))

    def is_proven(self, confidence: float) -> bool:
        return self.ratio >= self.needed(confidence)
