"""Serves until the launcher says to stop, or dies."""

import asyncio
import os
import resource
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvloop

from rapidmoe.coordinator.break_even import measure_break_even
from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.http.server import HttpServer
from rapidmoe.coordinator.service import Service
from rapidmoe.coordinator.zmq_server import ZmqServer
from rapidmoe.process.lifeline import PULSE_S, Lifeline, remove_leftovers, run_child
from rapidmoe.protocols.control import CoordinatorStart, Drain, Pulse, Ready, Stop
from rapidmoe.protocols.errors import RequestError
from rapidmoe.store.gguf_store import open_store

_GRACE_S = 1.0
_UNWATCHED_S = 5.0
_DRAIN_POLL_S = 0.02


class Coordinator:
    def __init__(self, start: CoordinatorStart, lifeline: Lifeline) -> None:
        self._start, self._lifeline = start, lifeline
        self._model = open_store(Path(os.fsdecode(start.model)))
        self._engine = Engine(start.plan, start.steps_endpoint)
        self._service = Service(start, self._model, self._engine)
        self._connections = Connections()
        self._servers: list[ZmqServer | HttpServer] = [ZmqServer(self._service, self._connections, start.listener_fd)]
        if start.http_fd is not None:
            web_access = None if start.api_key else start.web_access
            self._servers.append(HttpServer(self._service, self._connections, start.http_fd, web_access))
        self._group, self._tasks = asyncio.TaskGroup(), list[asyncio.Task[None]]()
        self._heard = time.monotonic()

    async def run(self) -> None:
        async with self._group:
            for work in (self._beat(), self._connections.drop_stalled(), *(server.run() for server in self._servers)):
                self._begin(work)
            self._service.close(RequestError("worker_died", await self._obey()))
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*(server.close(_GRACE_S) for server in self._servers))

    async def _obey(self) -> str:
        """Returns why it must stop."""
        while True:
            match await self._lifeline.receive_async():
                case Pulse(trouble=trouble):
                    self._service.suspicion, self._heard = trouble, time.monotonic()
                case Ready(allocated_bytes=allocated_bytes):  # every worker has loaded
                    self._service.allocated_bytes = allocated_bytes
                    self._begin(self._get_ready())
                case Drain():
                    self._begin(self._drain())
                case Stop(cause=cause):
                    return cause
                case None:
                    remove_leftovers(self._start.leftovers)
                    return "the launcher died"

    async def _get_ready(self) -> None:
        plan, service = self._start.plan, self._service
        await self._engine.connect()
        self._begin(self._engine.run())
        if plan.transfers.chunk_rows:
            service.stream_from = plan.transfers.stream_from or await measure_break_even(
                self._engine, plan, vocab_size=self._model.config.vocab_size, refine=self._start.refine
            )
        self._engine.end_warm_up()
        service.refusal = None
        self._lifeline.send(Ready(stream_from=service.stream_from))

    async def _beat(self) -> None:
        """From the event loop, so that the pulses stop if that hangs."""
        while True:
            self._lifeline.send(Pulse(steps=self._engine.steps_sent))
            if time.monotonic() - self._heard > _UNWATCHED_S:
                self._service.suspicion = "the launcher is stopped or hangs, so nothing watches the workers"
            await asyncio.sleep(PULSE_S)

    async def _drain(self) -> None:
        self._service.refusal = RequestError("worker_died", "the server is shutting down")
        while any(server.busy for server in self._servers):
            await asyncio.sleep(_DRAIN_POLL_S)
        self._lifeline.send(Drain())

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(self._group.create_task(work))


async def serve(start: CoordinatorStart, lifeline: Lifeline) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each connection takes one
    await Coordinator(start, lifeline).run()


if __name__ == "__main__":
    run_child(lambda start, lifeline: uvloop.run(serve(start, lifeline)))
