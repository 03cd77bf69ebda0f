"""llm-compressor fitted to the card, and its output in the layouts that vLLM serves."""

from pipeline.quantize.job import RULES, Artifact, Job, resident_bytes
from pipeline.quantize.step import quantize, quantize_into

__all__ = ["RULES", "Artifact", "Job", "quantize", "quantize_into", "resident_bytes"]
