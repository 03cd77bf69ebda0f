"""Fold LoRA adapters into their base, or refuse with the way out."""

from pipeline.merge.step import MergeResult, Verification, merge, merge_into, verify_merge

__all__ = ["MergeResult", "Verification", "merge", "merge_into", "verify_merge"]
