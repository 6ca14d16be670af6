"""Where a server listens and a client looks when neither is told, and the key that they share."""

import os
import stat
from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError


def default_endpoint() -> str:
    """`RAPIDMOE_ENDPOINT`, or a socket in a folder that only this user can enter."""
    if endpoint := os.environ.get("RAPIDMOE_ENDPOINT", "").rstrip("\r\n"):
        return endpoint
    runtime = os.environ.get("XDG_RUNTIME_DIR", "").rstrip("\r\n")
    usable = runtime and os.access(runtime, os.W_OK)
    folder = Path(runtime, "rapidmoe") if usable else Path(f"/tmp/rapidmoe-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise RapidMoEError(f"{folder} is not private to you. Remove it, or set RAPIDMOE_ENDPOINT.")
    return f"ipc://{folder}/server.sock"


def clean_api_key(key: str) -> str:
    """Returns the key without the white space around it, which an HTTP header could not carry."""
    cleaned = key.strip()
    if not cleaned:
        raise RapidMoEError("The API key (--api-key or RAPIDMOE_API_KEY) is blank.")
    if unprintable := [character for character in cleaned if not character.isprintable()]:
        raise RapidMoEError(
            f"The API key (--api-key or RAPIDMOE_API_KEY) holds the unprintable character {unprintable[0]!a}."
        )
    return cleaned
