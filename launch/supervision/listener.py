"""Opens the endpoints before anything loads. ZeroMQ's own bind would take an ipc path over from a running server."""

import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rapidmoe.process.lifeline import remove_leftovers
from rapidmoe.protocols.errors import RapidMoEError

_IPC_ENDPOINT = re.compile(r"ipc://(?P<path>[^@].*)")
_MAX_PORT = 65535
# A silent peer is probed after 30 s and then every 10 s, and is dropped when 3 probes go unanswered.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Holds a listening socket, which the coordinator inherits."""

    endpoint: str  # It has the port that was bound, even if port 0 was asked for.
    socket: socket.socket
    leftovers: list[str]  # These paths are deleted when the server ends.
    name: str = "localhost"  # It is the host as the user named it, in lower case.


def listening(endpoint: str, may_expose: bool) -> AbstractContextManager[Listener]:
    """Listens where `--bind` says. Unless it `may_expose` the server, it refuses an address beyond loopback."""
    if ipc := _IPC_ENDPOINT.fullmatch(endpoint):
        return _listening_on_ipc(ipc, flag="--bind")
    tcp = re.fullmatch(r"tcp://(?P<host>.+):(?P<port>\d{1,5})", endpoint)
    if not tcp or int(tcp["port"]) > _MAX_PORT:
        raise RapidMoEError(f"--bind must be ipc://PATH or tcp://HOST:PORT, not {endpoint!r}.")
    listen = partial(_listen_tcp, scheme="tcp", host=tcp["host"], port=int(tcp["port"]), may_expose=may_expose)
    return _kept_open(listen, address=endpoint, flag="--bind")


def listening_for_http(address: str | None, may_expose: bool) -> AbstractContextManager[Listener | None]:
    """Listens where `--http` says. If that flag was not given, the context yields None.

    Unless it `may_expose` the server, it refuses an address beyond loopback.
    """
    if address is None:
        return nullcontext()
    if ipc := _IPC_ENDPOINT.fullmatch(address):
        return _listening_on_ipc(ipc, flag="--http")
    match = re.fullmatch(r"(?:http://)?(?:(?P<host>[^/]*):)?(?P<port>\d{1,5})/?", address)
    if not match or int(match["port"]) > _MAX_PORT:
        raise RapidMoEError(f"--http must be HOST:PORT, such as 127.0.0.1:8000, or a port alone, not {address!r}.")
    host = match["host"] or "127.0.0.1"
    listen = partial(_listen_tcp, scheme="http", host=host, port=int(match["port"]), may_expose=may_expose)
    return _kept_open(listen, address=address, flag="--http")


def _listening_on_ipc(endpoint: re.Match[str], *, flag: str) -> AbstractContextManager[Listener]:
    """Listens on the Unix socket that a match of `_IPC_ENDPOINT` names."""
    listen = partial(_listen_ipc, Path(endpoint["path"]).absolute(), flag)
    return _kept_open(listen, address=endpoint.string, flag=flag)


@contextmanager
def _kept_open(listen: Callable[[], Listener], *, address: str, flag: str) -> Iterator[Listener]:
    """Yields the non-blocking socket that `listen` opens, and closes it and removes its paths on leaving.

    `address` and `flag` serve only the error message.
    """
    try:
        listener = listen()
    except (OSError, UnicodeError) as error:
        raise RapidMoEError(f"Cannot listen on {address}: {error}. Choose another {flag}.") from None
    listener.socket.setblocking(False)
    try:
        yield listener
    finally:
        remove_leftovers(listener.leftovers)
        listener.socket.close()


def _listen_ipc(path: Path, flag: str) -> Listener:
    """Binds a Unix socket that only this user can connect to. It replaces the socket of a server that has died."""
    if path.is_socket():
        _remove_stale_socket(path, flag)
    elif path.exists():
        raise RapidMoEError(f"{path} exists and is not a socket. Choose another {flag}.")
    server = socket.socket(socket.AF_UNIX)
    os.fchmod(server.fileno(), 0o600)  # Linux gives the path this mode when it is bound.
    server.bind(str(path))
    server.listen()
    return Listener(endpoint=f"ipc://{path}", socket=server, leftovers=[str(path)])


def _remove_stale_socket(path: Path, flag: str) -> None:
    """Deletes a socket whose server is gone, and raises if its server still runs."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise RapidMoEError(
        f"ipc://{path} is already in use. Talk to that server with `rapidmoe chat`, stop it, or choose another {flag}."
    )


def _listen_tcp(*, scheme: str, host: str, port: int, may_expose: bool) -> Listener:
    """Binds a TCP socket. A `host` of `*` means every IPv4 interface, and `scheme` only starts the endpoint's URL.

    Unless it `may_expose` the server, it refuses an address beyond loopback.
    """
    host_name = "0.0.0.0" if host == "*" else host.strip("[]")
    resolved = socket.getaddrinfo(host_name, port, type=socket.SOCK_STREAM)
    # ZeroMQ's clients assume IPv4, so that is preferred. It has the lowest number among the families.
    lowest_family = min(family for family, *_ in resolved)
    address = next(address for family, *_, address in resolved if family == lowest_family)
    ip_address, *_ = address
    if not may_expose and not ipaddress.ip_address(ip_address).is_loopback:
        raise RapidMoEError(
            f"Other machines could reach {host}:{port}. Give --api-key, or --insecure to let anyone in."
        )

    server = socket.create_server(address, family=lowest_family)
    # Connections inherit these options, so a host that vanishes is noticed.
    server.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEP_ALIVE.items():
        server.setsockopt(socket.IPPROTO_TCP, option, value)

    bound_ip, bound_port, *_ = server.getsockname()
    url_host = f"[{bound_ip}]" if ":" in bound_ip else bound_ip
    return Listener(endpoint=f"{scheme}://{url_host}:{bound_port}", socket=server, leftovers=[], name=host_name.lower())
