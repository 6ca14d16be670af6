"""Runs the coordinator's process, which serves until the launcher says to stop, or dies."""

import asyncio
import os
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import uvloop

from rapidmoe.coordinator import request_log
from rapidmoe.coordinator.break_even import measure_break_even
from rapidmoe.coordinator.connections import Connections, raise_descriptor_limit
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.http import unknown_fields
from rapidmoe.coordinator.http.server import HttpServer
from rapidmoe.coordinator.service import Service
from rapidmoe.coordinator.tracebacks import hide_exception_messages
from rapidmoe.coordinator.zmq_server import ZmqServer
from rapidmoe.process.lifeline import HEARTBEAT_S, Lifeline, remove_leftovers, run_child
from rapidmoe.protocols.control import CoordinatorStart, Drain, Flush, Heartbeat, Ready, Stop
from rapidmoe.protocols.errors import RequestError
from rapidmoe.store.gguf_store import open_planned

_CLOSE_GRACE_S = 1.0  # The servers get this long to send their last replies.
_LAUNCHER_SILENCE_S = 5.0  # After this long without a heartbeat, the launcher counts as stopped.
_DRAIN_POLL_S = 0.02


class Coordinator:
    """Runs the transports and the engine as tasks of one event loop, and follows the launcher's messages."""

    def __init__(self, start: CoordinatorStart, lifeline: Lifeline) -> None:
        self._start = start
        self._lifeline = lifeline
        self._model = open_planned(Path(os.fsdecode(start.model)), start.plan)
        self._engine = Engine(
            start.plan, self._model.config, start.steps_fds, host_tier_fd=start.host_tier_fd, store=start.prefix_store
        )
        self._service = Service(start, self._model, self._engine)
        self._connections = Connections()
        self._servers: list[ZmqServer | HttpServer] = [ZmqServer(self._service, self._connections, start.listener_fd)]
        if start.http_fd is not None:
            self._servers.append(HttpServer(self._service, self._connections, start.http_fd, start.web_access))
        self._task_group = asyncio.TaskGroup()
        self._tasks: list[asyncio.Task[None]] = []
        self._last_launcher_heartbeat_s = time.monotonic()

    async def run(self) -> None:
        """Serves until the launcher says to stop or dies. It then fails the open requests, and closes the servers."""
        async with self._task_group:
            self._start_task(self._send_heartbeats())
            self._start_task(self._connections.drop_stalled())
            for server in self._servers:
                self._start_task(server.run())
            cause = await self._follow_launcher()
            self._service.close(RequestError("worker_died", cause))
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*(server.close(_CLOSE_GRACE_S) for server in self._servers))

    async def _follow_launcher(self) -> str:
        """Acts on the launcher's messages until the coordinator has to stop, and returns the cause."""
        while True:
            match await self._lifeline.receive_async():
                case Heartbeat(trouble=trouble, loaded=loaded):
                    self._service.report_trouble(trouble)
                    self._service.report_loading(loaded)
                    self._last_launcher_heartbeat_s = time.monotonic()
                case Ready(allocated_bytes=allocated_bytes):  # Every worker has loaded.
                    self._service.report_allocations(allocated_bytes)
                    self._start_task(self._warm_up_and_open())
                case Drain():
                    self._start_task(self._drain())
                case Flush():
                    self._start_task(self._flush())
                case Stop(cause=cause):
                    return cause
                # The lifeline has closed, so the launcher cannot remove its own socket files.
                case None:
                    remove_leftovers(self._start.leftovers)
                    return "the launcher died"

    async def _warm_up_and_open(self) -> None:
        """Starts the step loop, takes the measurements that need loaded workers, and then begins to take requests."""
        await self._engine.connect()
        self._start_task(self._engine.run())
        stream_from = await self._find_stream_from()
        self._engine.end_warm_up()
        self._service.open(stream_from=stream_from)
        self._lifeline.send(Ready(stream_from=stream_from))

    async def _find_stream_from(self) -> int | None:
        """Returns the fewest prompt tokens that get streamed prefill, or None if no prompt gets it.

        Unless the plan gives that length, it is measured on the running workers.
        """
        plan = self._start.plan
        if not plan.transfers.chunk_rows:
            return None
        if plan.transfers.stream_from:
            return plan.transfers.stream_from
        vocab_size = self._model.config.vocab_size
        return await measure_break_even(self._engine, plan, vocab_size=vocab_size, refine=self._start.refine)

    async def _send_heartbeats(self) -> None:
        """Shows the launcher that the coordinator lives. It runs in the event loop, so it stops if that hangs."""
        while True:
            self._lifeline.send(Heartbeat(steps=self._engine.steps_sent))
            if time.monotonic() - self._last_launcher_heartbeat_s > _LAUNCHER_SILENCE_S:
                self._service.report_trouble("the launcher is stopped or hangs, so nothing watches the workers")
            await asyncio.sleep(HEARTBEAT_S)

    async def _drain(self) -> None:
        """Refuses new requests, and tells the launcher when the open ones have ended."""
        self._service.refuse_new_requests(RequestError("worker_died", "the server is shutting down"))
        while any(server.busy for server in self._servers):
            await asyncio.sleep(_DRAIN_POLL_S)
        self._lifeline.send(Drain())

    async def _flush(self) -> None:
        """Ends the open requests, and tells the launcher when the prefix store has all that they computed."""
        self._service.close(RequestError("worker_died", "the server is shutting down"))
        while not self._engine.is_flushed:
            await asyncio.sleep(_DRAIN_POLL_S)
        self._lifeline.send(Flush())

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs some work in the background. It is cancelled when the coordinator stops, and its failure ends `run`."""
        self._tasks.append(self._task_group.create_task(work))


async def serve(start: CoordinatorStart, lifeline: Lifeline) -> None:
    for log in (request_log.log, unknown_fields.log):
        log.disabled = not start.logs_requests
    hide_exception_messages()
    raise_descriptor_limit()
    await Coordinator(start, lifeline).run()


if __name__ == "__main__":
    run_child(lambda start, lifeline: uvloop.run(serve(start, lifeline)))
