"""On PYTHONPATH, this refuses a Python's connections and look-ups beyond loopback, and lists them in a file."""

import os
import sys
from pathlib import Path

_LOOPBACK = (None, "localhost", "127.0.0.1", "::1")


def _refuse(event, details):
    if event == "socket.getaddrinfo":
        host = details[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(details[1], tuple):
        host = details[1][0]
    else:
        return
    if host not in _LOOPBACK:
        with Path(os.environ["REFUSALS"]).open("a") as refusals:
            refusals.write(f"{event} {host}\n")
        raise PermissionError(f"{host} is not loopback")


sys.addaudithook(_refuse)
