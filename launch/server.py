"""Defines `Server`, which is the one way to start the runtime. The launcher and a cluster's replicas both use it."""

import os
import threading
import weakref
from contextlib import ExitStack, suppress
from typing import Any, Self

from rapidmoe.client import AsyncClient, Client
from rapidmoe.launch.commands.keywords import read_keywords
from rapidmoe.launch.hardware.topology import confined_to
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions, RunningServer, launched
from rapidmoe.launch.supervision.supervisor import Supervisor
from rapidmoe.protocols.errors import RapidMoEError


class Server:
    """Runs a server's processes for as long as its context lasts.

    The keywords are the flags of `rapidmoe-launch`. Entering the context returns once the server is ready, and a thread
    then watches it. If a process dies or hangs, that thread stops the others and records the `failure`.

    It sets no signal handler and never uses the terminal, so any thread of any program may start one.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        self._configure(*read_keywords(flags | {"model": model}))

    @classmethod
    def from_options(cls, options: LaunchOptions, hardware: Hardware) -> Self:
        """Returns a server for flags that a command has already parsed."""
        server = cls.__new__(cls)
        server._configure(options, hardware)
        return server

    def _configure(self, options: LaunchOptions, hardware: Hardware) -> None:
        self._options = options
        self._hardware = hardware
        self._running: RunningServer | None = None
        self._failure: RapidMoEError | None = None
        self._should_drain = False
        self._ended = threading.Event()
        self._stop_requests_fd = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._stop_requests_fd)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=error_type is None)

    @property
    def endpoint(self) -> str:
        """Returns the ZeroMQ endpoint. Without `bind`, it is a private socket of this server's own."""
        return self._started().endpoint

    @property
    def http_url(self) -> str | None:
        """Returns the HTTP address, with the port that was bound, or None without `http`."""
        return self._started().http_url

    @property
    def failure(self) -> RapidMoEError | None:
        """Returns the error that has made the server stop, or None if it runs or was stopped on request."""
        return self._failure

    def client(self, **options: Any) -> Client:
        """Returns a new client of this server. Unless it is given a key, it carries the server's first."""
        return Client(self.endpoint, **self._client_options(options))

    def async_client(self, **options: Any) -> AsyncClient:
        """Does what `client` does, for asyncio."""
        return AsyncClient(self.endpoint, **self._client_options(options))

    def start(self) -> None:
        """Downloads, converts and loads the model as needed. If that fails or is interrupted, no process remains."""
        if self._running:
            raise RapidMoEError("This Server has already been started. Make a new one.")
        with confined_to(self._hardware.cpus), ExitStack() as stack:
            self._running = stack.enter_context(launched(self._options, self._hardware))
            arguments = (self._running.supervisor, stack.pop_all())
            threading.Thread(target=self._supervise, args=arguments, name="rapidmoe supervisor", daemon=True).start()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Blocks until the server has ended, and tells whether it has in time. Raises its `failure`, if it has one."""
        self._started()
        has_ended = self._ended.wait(timeout_s)
        if has_ended and self._failure:
            raise self._failure
        return has_ended

    def stop(self, *, drain: bool = True) -> None:
        """Returns once no process remains. With `drain`, open requests first get `drain_timeout` seconds to end."""
        if not self._running:
            return
        self._should_drain = drain
        try:
            os.eventfd_write(self._stop_requests_fd, 1)
            self._ended.wait()
        finally:  # If the wait was interrupted, a second request cuts the drain short.
            os.eventfd_write(self._stop_requests_fd, 1)
            self._ended.wait()

    def _started(self) -> RunningServer:
        if not self._running:
            raise RapidMoEError("This Server has not been started. Use it in a `with` statement.")
        return self._running

    def _client_options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"api_key": next(iter(self._options.api_keys), None)} | given

    def _supervise(self, supervisor: Supervisor, launch: ExitStack) -> None:
        """Watches the processes, and then ends them by leaving the `launch`, which tells the clients of any failure."""
        try:
            with suppress(RapidMoEError), launch:
                self._watch(supervisor)
        finally:
            self._ended.set()

    def _watch(self, supervisor: Supervisor) -> None:
        """Returns after `stop` and any drain. If a process fails first, it records and raises that failure."""
        try:
            supervisor.watch(wake_fd=self._stop_requests_fd)
            os.eventfd_read(self._stop_requests_fd)
            if self._should_drain:
                supervisor.drain(self._options.drain_timeout, wake_fd=self._stop_requests_fd)
        except Exception as error:
            is_expected = isinstance(error, RapidMoEError)
            self._failure = RapidMoEError(str(error) if is_expected else f"The supervisor failed: {error!r}")
            raise
