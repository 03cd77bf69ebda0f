"""What will run on a card, with which kernel, and how much fits: from config.json alone."""

from pipeline.engines.planning import SchemePlan, Setup
from pipeline.plan.step import Plan, plan, plan_for, worth_trying

__all__ = ["Plan", "SchemePlan", "Setup", "plan", "plan_for", "worth_trying"]
