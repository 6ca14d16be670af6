"""Where a server listens and a client looks when neither is told."""

import os
import stat
from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError


def default_endpoint() -> str:
    """`RAPIDMOE_ENDPOINT`, or a socket in a folder that only this user can enter."""
    if endpoint := os.environ.get("RAPIDMOE_ENDPOINT"):
        return endpoint
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    usable = runtime and os.access(runtime, os.W_OK)
    folder = Path(runtime, "rapidmoe") if usable else Path(f"/tmp/rapidmoe-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise RapidMoEError(f"{folder} is not private to you. Remove it, or set RAPIDMOE_ENDPOINT.")
    return f"ipc://{folder}/server.sock"
