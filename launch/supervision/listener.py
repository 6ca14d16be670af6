"""Claims the endpoints before anything loads. ZeroMQ's own bind would take an ipc path over from a running server."""

import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rapidmoe.process.lifeline import remove_leftovers
from rapidmoe.protocols.errors import RapidMoEError


@dataclass(frozen=True)
class Listener:
    endpoint: str
    socket: socket.socket
    leftovers: list[str]
    name: str = "localhost"  # It is the host as the user named it, in lower case.


_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


def listening(endpoint: str, may_expose: bool) -> AbstractContextManager[Listener]:
    if path := re.fullmatch(r"ipc://([^@].*)", endpoint):
        return _held(lambda: _listen_ipc(Path(path[1]).absolute()), endpoint, "--bind")
    if (address := re.fullmatch(r"tcp://(.+):(\d{1,5})", endpoint)) and int(address[2]) < 65536:
        return _held(lambda: _listen_tcp("tcp", address[1], int(address[2]), may_expose), endpoint, "--bind")
    raise RapidMoEError(f"--bind must be ipc://PATH or tcp://HOST:PORT, not {endpoint!r}.")


def listening_for_http(where: str | None, may_expose: bool) -> AbstractContextManager[Listener | None]:
    if where is None:
        return nullcontext()
    if (address := re.fullmatch(r"(?:http://)?(?:([^/]*):)?(\d{1,5})/?", where)) and int(address[2]) < 65536:
        host = address[1] or "127.0.0.1"
        return _held(lambda: _listen_tcp("http", host, int(address[2]), may_expose), where, "--http")
    raise RapidMoEError(f"--http must be HOST:PORT, such as 127.0.0.1:8000, or a port alone, not {where!r}.")


@contextmanager
def _held(listen: Callable[[], Listener], where: str, flag: str) -> Iterator[Listener]:
    try:
        listener = listen()
    except (OSError, UnicodeError) as error:
        raise RapidMoEError(f"Cannot listen on {where}: {error}. Choose another {flag}.") from None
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


def _listen_tcp(scheme: str, host: str, port: int, may_expose: bool) -> Listener:
    found = socket.getaddrinfo("0.0.0.0" if host == "*" else host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 if there is one, as ZeroMQ's clients assume
    if not may_expose and not ipaddress.ip_address(address[0]).is_loopback:
        raise RapidMoEError(
            f"Other machines could reach {host}:{port}. Give --api-key, or --insecure to let anyone in."
        )
    server = socket.create_server(address, family=family)
    server.setsockopt(
        socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1
    )  # connections inherit it, so a vanished host is noticed
    for option, value in _KEEP_ALIVE.items():
        server.setsockopt(socket.IPPROTO_TCP, option, value)
    bound, port = server.getsockname()[:2]
    endpoint = f"{scheme}://[{bound}]:{port}" if ":" in bound else f"{scheme}://{bound}:{port}"
    return Listener(endpoint, server, leftovers=[], name=bound if host == "*" else host.strip("[]").lower())
