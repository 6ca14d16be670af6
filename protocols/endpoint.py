"""Gives a server and its clients the same default endpoint, and the same reading of an API key."""

import hashlib
import os
import secrets
import stat
from collections.abc import Container, Iterable
from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError

_GROUP_AND_OTHER_PERMISSIONS = 0o077


def default_endpoint() -> str:
    """Returns `RAPIDMOE_ENDPOINT` if that is set, and otherwise a socket in a folder that only this user can enter."""
    return _environment_value("RAPIDMOE_ENDPOINT") or f"ipc://{_private_folder()}/server.sock"


def private_endpoint() -> str:
    """Returns a new socket's endpoint in the default one's folder, for a server that clients need not find unaided."""
    return f"ipc://{_private_folder()}/{secrets.token_hex(4)}.sock"


def clean_api_key(key: str) -> str:
    """Returns the key without the white space around it, which an HTTP header could not carry."""
    cleaned = key.strip()
    if not cleaned:
        raise RapidMoEError("The API key (--api-key or RAPIDMOE_API_KEY) is blank.")
    unprintable = [character for character in cleaned if not character.isprintable()]
    if unprintable:
        raise RapidMoEError(
            f"The API key (--api-key or RAPIDMOE_API_KEY) holds the unprintable character {unprintable[0]!a}."
        )
    return cleaned


def api_key_digest(key: bytes) -> str:
    """Returns the digest by which the server knows a key. Only the launcher holds the keys themselves."""
    return hashlib.sha256(key).hexdigest()


def matching_digest(given_keys: Iterable[bytes], digests: Container[str]) -> str | None:
    """Returns the digest of the first key that is among `digests`. Its timing reveals nothing about a key."""
    given_digests = (api_key_digest(key.strip()) for key in given_keys)
    return next((digest for digest in given_digests if digest in digests), None)


def _private_folder() -> Path:
    """Creates the default socket's folder. One that exists is refused if another user could have made or entered it."""
    runtime_dir = _environment_value("XDG_RUNTIME_DIR")
    if runtime_dir and os.access(runtime_dir, os.W_OK):
        folder = Path(runtime_dir, "rapidmoe")
    else:
        folder = Path(f"/tmp/rapidmoe-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    is_own_folder = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    if not is_own_folder or status.st_mode & _GROUP_AND_OTHER_PERMISSIONS:
        raise RapidMoEError(f"{folder} is not private to you. Remove it, or set RAPIDMOE_ENDPOINT.")
    return folder


def _environment_value(name: str) -> str:
    """Returns a variable's value without the line ending that a file written on Windows leaves on it."""
    return os.environ.get(name, "").rstrip("\r\n")
