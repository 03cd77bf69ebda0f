"""The stages of a run, as plain functions: each finds its output in the store, or makes it."""
