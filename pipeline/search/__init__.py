"""The race: artifacts and flags against each other in real vLLM."""

from pipeline.search.context import RULES, Candidate, SearchContext, Trial, TrialResult
from pipeline.search.race import Race, race

__all__ = ["RULES", "Candidate", "Race", "SearchContext", "Trial", "TrialResult", "race"]
