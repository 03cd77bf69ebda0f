"""The user's cache, which holds installed engines, pulled releases, locks and server logs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tuneship"
    return Path(os.environ.get("TUNESHIP_CACHE") or usual).absolute()
