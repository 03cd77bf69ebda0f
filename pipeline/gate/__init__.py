"""Pass or fail a build on accuracy and speed. Recorded evidence needs no GPU and no torch."""

from pipeline.gate.judge import Check, Gate
from pipeline.gate.step import gate

__all__ = ["Check", "Gate", "gate"]
