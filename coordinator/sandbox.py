"""Runs work that a request can make endless, huge or fatal in a process of its own.

Templates are programs, and tokenizers and grammars are native code. None of them can be interrupted in a thread, and
a stack overflow in any of them ends the process. A sandbox is a fork of the coordinator, so it starts in milliseconds
and shares the tokenizer's memory. The coordinator has no other thread that runs Python, which makes the fork safe.
"""

import asyncio
import gc
import logging
import mmap
import os
import pickle
import resource
import signal
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar

from rapidmoe.protocols.errors import RequestError

log = logging.getLogger(__name__)

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18
_MAX_IDLE = 4
_MAX_IDLE_GROWTH_BYTES = 32 << 20
_WAIT_BEFORE_FORK_S = 0.02  # Most work takes less, and so does a fork.


class Limit(NamedTuple):
    work: str  # It is the subject of the refusal's sentence.
    cpu_s: float
    memory_bytes: int


class _Confinement(NamedTuple):
    """What the code inside a sandbox knows of it."""

    notice: mmap.mmap  # It holds the current Limit, for the coordinator to read if the sandbox dies.
    initial_bytes: int


_confinement: _Confinement | None = None


@contextmanager
def limited(limit: Limit) -> Iterator[None]:
    """Within a sandbox, has the kernel end work that passes the limit. Elsewhere it does nothing.

    The clock is the CPU's, so that a busy machine refuses nothing that an idle one would serve.
    """
    if _confinement is None:
        yield
        return
    _confinement.notice.seek(0)
    pickle.dump(limit, _confinement.notice)
    before, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    allowed = _confinement.initial_bytes + limit.memory_bytes
    resource.setrlimit(resource.RLIMIT_AS, (allowed if ceiling < 0 else min(allowed, ceiling), ceiling))
    signal.setitimer(signal.ITIMER_PROF, limit.cpu_s)
    try:
        yield
    except MemoryError:
        os.abort()  # Native code does the same when an allocation fails.
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (before, ceiling))


class Sandbox(Generic[State]):
    """A process with its own copy of some state, on which it runs one function at a time."""

    def __init__(self, state: State) -> None:
        self._notice = mmap.mmap(-1, mmap.PAGESIZE)
        pickle.dump(Limit("preparing the request", 0, 0), self._notice)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._initial_bytes = _address_space_bytes(os.getpid())
            self._pid = os.fork()
            if self._pid == 0:
                _serve(state, theirs, _Confinement(self._notice, self._initial_bytes))
        self._socket.setblocking(False)
        self._status: int | None = None

    @property
    def reusable(self) -> bool:
        """It is not if it has died, or if a large request has left it large."""
        if self._status is not None:
            return False
        return 0 < _address_space_bytes(self._pid) <= self._initial_bytes + _MAX_IDLE_GROWTH_BYTES

    async def call(
        self,
        function: Callable[Concatenate[State, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Raises a RequestError if the function does, or if the process dies. Cancelling it ends the process."""
        loop = asyncio.get_running_loop()
        message = _framed((function, args, kwargs))
        try:
            await loop.sock_sendall(self._socket, message)
            reply: Result | RequestError = pickle.loads(await self._receive())
        except ConnectionError:
            raise self._cause_of_death() from None
        except BaseException:
            self.kill()
            raise
        if isinstance(reply, RequestError):
            raise reply
        return reply

    def kill(self) -> int:
        """Ends the process, if it still runs, and returns its wait status."""
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._status = os.waitpid(self._pid, 0)[1]
            self._socket.close()
        return self._status

    async def _receive(self) -> bytearray:
        loop = asyncio.get_running_loop()
        received = bytearray()
        while len(received) < _LENGTH.size or len(received) < _LENGTH.size + _LENGTH.unpack_from(received)[0]:
            if not (piece := await loop.sock_recv(self._socket, _READ_BYTES)):
                raise ConnectionError
            received += piece
        del received[: _LENGTH.size]
        return received

    def _cause_of_death(self) -> RequestError:
        limit: Limit = pickle.loads(self._notice)
        match -os.waitstatus_to_exitcode(self.kill()):
            case signal.SIGPROF:
                cause = f"took more than its limit of {limit.cpu_s:.2g} s"
            case signal.SIGABRT:
                cause = f"needed more than its limit of {limit.memory_bytes >> 20} MiB"
            case signal.SIGSEGV:
                cause = "went deeper than its stack allows"
            case _:
                return RequestError("internal", f"the process that was {limit.work} was ended")
        return RequestError("bad_request", f"{limit.work} {cause}")


class SandboxPool(Generic[State]):
    """Lends idle sandboxes, and forks another whenever none comes free at once, so that no request waits long."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._idle: asyncio.Queue[Sandbox[State]] = asyncio.Queue(_MAX_IDLE)
        self._idle.put_nowait(Sandbox(state))

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Sandbox[State]]:
        sandbox = await self._take()
        try:
            yield sandbox
        finally:
            if sandbox.reusable and not self._idle.full():
                self._idle.put_nowait(sandbox)
            else:
                sandbox.kill()

    async def _take(self) -> Sandbox[State]:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_BEFORE_FORK_S):
                while not (sandbox := await self._idle.get()).reusable:
                    sandbox.kill()
                return sandbox
        try:
            return Sandbox(self._state)
        except OSError as error:
            raise RequestError("overloaded", f"no process could be started ({error}); try again shortly") from None


def _serve(state: object, connection: socket.socket, confinement: _Confinement) -> NoReturn:
    """Answers calls until the coordinator closes the connection or dies."""
    global _confinement
    try:
        _confinement = confinement
        gc.freeze()  # A collection would copy the coordinator's pages, and might finalize its sockets.
        signal.set_wakeup_fd(-1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
            if descriptor > 2 and descriptor != connection.fileno():
                with suppress(OSError):  # One of them was the listing's own.
                    os.close(descriptor)
        messages = connection.makefile("rb")
        while header := messages.read(_LENGTH.size):
            connection.sendall(_framed(_run(state, messages.read(_LENGTH.unpack(header)[0]))))
    finally:
        os._exit(0)


def _run(state: object, message: bytes) -> object:
    try:
        function, args, kwargs = pickle.loads(message)
        return function(state, *args, **kwargs)
    except RequestError as error:
        return error
    except BaseException as error:  # A panic in Rust is not an Exception.
        log.exception("a request failed")
        return RequestError("internal", repr(error)[:500])


def _framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def _address_space_bytes(pid: int) -> int:
    """Returns 0 for a process that has died and has not been waited for."""
    return int(Path(f"/proc/{pid}/statm").read_bytes().split()[0]) * mmap.PAGESIZE
