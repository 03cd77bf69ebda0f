"""Inference engines: the protocol that the rest of tuneship uses, and a folder for each engine."""
