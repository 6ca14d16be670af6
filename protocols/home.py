"""Locates the folders in which RapidMoE keeps files for the user."""

import os
from pathlib import Path


def expand_user(path: str | Path) -> Path:
    """Expands `~` and `~user`. Unlike pathlib's method, it does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def rapidmoe_home() -> Path:
    """Returns `RAPIDMOE_HOME` or its default. The launcher's children inherit the environment, and so get the same."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rapidmoe"
    return expand_user(os.environ.get("RAPIDMOE_HOME") or default).absolute()


def state_folder() -> Path:
    """Returns the folder for small files that, unlike a cache, cannot be made again."""
    return expand_user(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "rapidmoe"
