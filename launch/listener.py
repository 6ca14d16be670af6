"""Claims the endpoint before anything loads. ZeroMQ's own bind would take an ipc path over from a running server."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.lifeline import remove_leftovers


@dataclass(frozen=True)
class Listener:
    endpoint: str
    socket: socket.socket
    leftovers: list[str]


@contextmanager
def listening(endpoint: str, may_expose: bool) -> Iterator[Listener]:
    try:
        if path := re.fullmatch(r"ipc://([^@].*)", endpoint):
            listener = _listen_ipc(Path(path[1]).absolute())
        elif (address := re.fullmatch(r"tcp://(.+):(\d{1,5})", endpoint)) and int(address[2]) < 65536:
            listener = _listen_tcp(address[1].strip("[]"), int(address[2]), may_expose)
        else:
            raise RapidMoEError(f"--bind must be ipc://PATH or tcp://HOST:PORT, not {endpoint!r}.")
    except (OSError, UnicodeError) as error:
        raise RapidMoEError(f"Cannot listen on {endpoint}: {error}. Choose another --bind.") from None
    listener.socket.setblocking(False)
    try:
        yield listener
    finally:
        remove_leftovers(listener.leftovers)
        listener.socket.close()


def _listen_ipc(path: Path) -> Listener:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()  # its server is gone
            else:
                raise RapidMoEError(
                    f"ipc://{path} is already in use. Talk to that server with `rapidmoe chat`, stop it, "
                    "or choose another --bind."
                )
    elif path.exists():
        raise RapidMoEError(f"{path} exists and is not a socket. Choose another --bind.")
    server = socket.socket(socket.AF_UNIX)
    os.fchmod(server.fileno(), 0o600)  # Linux gives the path this mode
    server.bind(str(path))
    server.listen()
    return Listener(f"ipc://{path}", server, [str(path)])


def _listen_tcp(host: str, port: int, may_expose: bool) -> Listener:
    found = socket.getaddrinfo("0.0.0.0" if host == "*" else host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 if there is one, as ZeroMQ's clients assume
    if not may_expose and not ipaddress.ip_address(address[0]).is_loopback:
        raise RapidMoEError(
            f"Other machines could reach {host}:{port}. Give --api-key, or --insecure to let anyone in."
        )
    server = socket.create_server(address, family=family)
    host, port = server.getsockname()[:2]
    return Listener(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}", server, [])
