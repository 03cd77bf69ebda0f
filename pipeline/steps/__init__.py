"""The steps of a run, one to a file. Each finds its output in the store, or makes it."""
