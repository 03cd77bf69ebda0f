"""The whole flow on a small real model, with nothing to configure."""
