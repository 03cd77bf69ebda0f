"""A linter for fine-tuned models. It reads files and loads no model."""

from pipeline.checks.context_length import extend_context
from pipeline.checks.step import RULES, Checked, Options, check, check_folder, fix_folder

__all__ = ["RULES", "Checked", "Options", "check", "check_folder", "extend_context", "fix_folder"]
