"""The folder of all of plait's caches."""

import os
from pathlib import Path


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("PLAIT_CACHE") or Path(caches, "plait")).absolute()
