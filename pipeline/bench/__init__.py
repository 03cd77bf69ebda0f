"""Requests, a streaming load generator, and statistics on what it saw."""
