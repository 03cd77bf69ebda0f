"""The race: artifacts and flags against each other in a real engine."""

from pipeline.search.context import Candidate, Draft, SearchContext
from pipeline.search.race import race
from pipeline.search.results import Race, SearchRound, Trial, TrialResult
from pipeline.search.rules import RULES

__all__ = [
    "RULES",
    "Candidate",
    "Draft",
    "Race",
    "SearchContext",
    "SearchRound",
    "Trial",
    "TrialResult",
    "race",
]
