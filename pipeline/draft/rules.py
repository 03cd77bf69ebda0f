"""What a run can have to say about making a draft."""

from pipeline.findings import Rule

NO_DRAFT = Rule(
    "no-draft",
    "info",
    "A draft model is trained only where it can be used, and by default only where it should pay.",
    "Set speculation to on to try one wherever it can be used, or to off to hide this.",
)
DRAFT_FAILED = Rule(
    "draft-failed",
    "warning",
    "A draft only adds speed, so the run goes on without one that could not be made.",
    "Remove the cause and run again, or set speculation to off.",
)
RULES = [NO_DRAFT, DRAFT_FAILED]
