"""Serves until the launcher says to stop, or dies."""

import asyncio
import os
from pathlib import Path

import uvloop

from rapidmoe.coordinator.break_even import measure_break_even
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.service import Service
from rapidmoe.coordinator.zmq_server import ZmqServer
from rapidmoe.models.exact import open_served
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.lifeline import CoordinatorStart, Lifeline, Ready, Stop, remove_leftovers, run_child

_GRACE_S = 1.0


async def serve(start: CoordinatorStart, lifeline: Lifeline) -> None:
    plan, model = start.plan, open_served(Path(os.fsdecode(start.model)))
    engine = Engine(plan, start.steps_endpoint)
    service = Service(start, model, engine)
    server = ZmqServer(service, start.endpoint, start.listener_fd, start.api_key)

    async def get_ready() -> None:
        await engine.connect()
        tasks.append(group.create_task(engine.run()))
        if plan.transfers.chunk_rows:
            service.stream_from = plan.transfers.stream_from or await measure_break_even(
                engine, plan, model.config.vocab_size, start.refine
            )
        service.refusal = None
        lifeline.send(Ready(stream_from=service.stream_from))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(server.run())]
        message = await lifeline.receive_async()
        if isinstance(message, Ready):  # every worker has loaded
            service.allocated_bytes = message.allocated_bytes
            tasks.append(group.create_task(get_ready()))
            message = await lifeline.receive_async()
        service.close(RequestError("worker_died", message.cause if isinstance(message, Stop) else "the launcher died"))
        if message is None:
            remove_leftovers(start.leftovers)
        for task in tasks:
            task.cancel()
    await server.close(_GRACE_S)


if __name__ == "__main__":
    run_child(lambda start, lifeline: uvloop.run(serve(start, lifeline)))
