"""tuneship. Its Python interface is `pipeline.api` and `pipeline.callback`; the rest may change."""
