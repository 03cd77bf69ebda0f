"""The race: artifacts and flags against each other in real vLLM."""

from pipeline.tune.course import RULES, Course, Entry, Outcome, Trial
from pipeline.tune.race import Race, race

__all__ = ["RULES", "Course", "Entry", "Outcome", "Race", "Trial", "race"]
