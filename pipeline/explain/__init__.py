"""What is wrong or slow in a launch command."""

from pipeline.engines.vllm.explain.rules import RULES
from pipeline.explain.step import explain

__all__ = ["RULES", "explain"]
