"""Measures what input past each limit costs, and how the cost of preparing a request grows below them.

PYTHONPATH=tests python benchmarks/limits.py
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import psutil

from support import parrot, tiny
from support.floats import convert_quietly
from support.launch import Launcher, wait_until
from support.limits import HELLO, LOOPING, PAST_A_LIMIT, chained, nested, private_bytes, with_properties
from support.wire import Wire

Fields = dict[str, Any]

ROUNDS = 5
ONE_TOKEN = {"op": "generate", "messages": HELLO, "max_tokens": 1, "thinking": False}


class GrowingRequest(NamedTuple):
    """Describes a request that can be made in any size. It is measured at `large_size` and at a tenth of that."""

    name: str
    large_size: int
    fields_for: Callable[[int], Fields]


class ExcessiveRequest(NamedTuple):
    """Describes a request that is past some limit, and how many copies of it to send at once."""

    name: str
    fields: Fields
    copies: int = 1


class Cost(NamedTuple):
    """Holds the time and the added memory that some requests took, and the last of their replies."""

    seconds: float
    megabytes: float
    reply: Fields


GROWING_REQUESTS = [
    GrowingRequest("words in a prompt", 10_000, lambda size: {"op": "tokenize", "prompt": "river " * size}),
    GrowingRequest("messages", 2000, lambda size: {"op": "tokenize", "messages": HELLO * size}),
    GrowingRequest("tools", 200, lambda size: {"op": "tokenize", "messages": HELLO, "tools": tools(size)}),
    GrowingRequest("optional properties", 1000, lambda size: ONE_TOKEN | {"schema": with_properties(size)}),
    GrowingRequest("options of an enum", 30_000, lambda size: ONE_TOKEN | {"schema": enum_schema(size)}),
    GrowingRequest("levels of a schema", 90, lambda size: ONE_TOKEN | {"schema": nested(size)}),
    GrowingRequest("chained definitions", 300, lambda size: ONE_TOKEN | {"schema": chained(size)}),
]


def tools(count: int) -> list[Fields]:
    return [{"name": f"tool{index}", "parameters": with_properties(1)} for index in range(count)]


def enum_schema(options: int) -> Fields:
    return {"enum": [f"v{index}" for index in range(options)]}


def excessive_requests() -> list[ExcessiveRequest]:
    """Returns the requests that the tests use for each limit, and two further ones."""
    requests = [ExcessiveRequest(name, make_fields()) for name, (make_fields, _) in PAST_A_LIMIT.items()]
    huge_message = {"role": "user", "content": "1 2," * 2_000_000}
    requests.append(ExcessiveRequest("six templates that loop, at once", {"messages": LOOPING}, copies=6))
    requests.append(ExcessiveRequest("a message of 8 MB", {"messages": [huge_message]}))
    return requests


def frames_of(fields: Fields, copies: int = 1) -> list[bytes]:
    """Packs a request beforehand, so that packing it is not timed."""
    return [msgpack.packb({"v": 1, "id": str(copy), **fields}) for copy in range(copies)]


def cost_of(frames: list[bytes], wire: Wire, coordinator: psutil.Process, poll_ms: int = 20) -> Cost:
    """Sends the frames, and samples the memory of the coordinator and its sandboxes until all are answered."""
    before_bytes = private_bytes(coordinator)
    peak_bytes = before_bytes
    sent_s = time.perf_counter()
    for frame in frames:
        wire.socket.send(frame)
    for _ in frames:
        while not wire.socket.poll(poll_ms):
            peak_bytes = max(peak_bytes, private_bytes(coordinator))
        reply = wire.receive()
    return Cost(seconds=time.perf_counter() - sent_s, megabytes=(peak_bytes - before_bytes) / 1e6, reply=reply)


def best_seconds(frames: list[bytes], wire: Wire, coordinator: psutil.Process) -> float:
    """Returns the shortest of several times of a request, which must succeed."""
    costs = [cost_of(frames, wire, coordinator) for _ in range(ROUNDS)]
    assert costs[0].reply["type"] == "done", costs[0].reply
    return min(cost.seconds for cost in costs)


def megabytes_in_new_sandbox(frames: list[bytes], wire: Wire, coordinator: psutil.Process) -> float:
    """Returns a request's peak memory. A sandbox that has served before would reuse the memory that it has freed."""
    sandboxes = coordinator.children()
    for sandbox in sandboxes:
        sandbox.kill()
    wait_until(lambda: all(sandbox.status() == psutil.STATUS_ZOMBIE for sandbox in sandboxes))
    return cost_of(frames, wire, coordinator, poll_ms=0).megabytes


@contextmanager
def streaming(server: Launcher) -> Iterator[list[float]]:
    """Keeps another client's stream going, and yields a list that gathers the gaps between its tokens."""
    gaps_s: list[float] = []
    finished = threading.Event()

    def read_stream() -> None:
        with server.client() as client:
            previous_s = time.perf_counter()
            for _ in client.stream(tokens=[5], ignore_eos=True):
                now_s = time.perf_counter()
                gaps_s.append(now_s - previous_s)
                previous_s = now_s
                if finished.is_set():
                    return

    reader = threading.Thread(target=read_stream)
    reader.start()
    yield gaps_s
    finished.set()
    reader.join()


def report_refusals(server: Launcher, wire: Wire, coordinator: psutil.Process) -> None:
    """Prints what each request past a limit costs the server, and another client's stream."""
    print("| Past a limit | Refused in | Memory | A neighbour's longest wait |\n|-|-|-|-|")
    for request in excessive_requests():
        frames = frames_of(ONE_TOKEN | request.fields, request.copies)
        with streaming(server) as gaps_s:
            cost = cost_of(frames, wire, coordinator)
        assert cost.reply["type"] == "error", request.name
        print(f"| {request.name} | {cost.seconds:.2f} s | {cost.megabytes:.0f} MB | {max(gaps_s):.2f} s |")


def report_growth(wire: Wire, coordinator: psutil.Process) -> None:
    """Prints how much more time and memory a request takes when it is ten times as large."""
    print("| Ten times the | Up to | Time | Memory |\n|-|-|-|-|")
    for request in GROWING_REQUESTS:
        small = frames_of(request.fields_for(request.large_size // 10))
        large = frames_of(request.fields_for(request.large_size))
        small_s = best_seconds(small, wire, coordinator)
        large_s = best_seconds(large, wire, coordinator)
        small_mb = megabytes_in_new_sandbox(small, wire, coordinator)
        large_mb = megabytes_in_new_sandbox(large, wire, coordinator)
        time_growth = f"{large_s / small_s:.1f} times: {1000 * large_s:.0f} ms"
        memory_growth = f"{large_mb / small_mb:.1f} times: {large_mb:.1f} MB"
        print(f"| {request.name} | {request.large_size:,} | {time_growth} | {memory_growth} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        calibration = folder / "text"
        calibration.write_text(tiny.noise(1024, seed=99))
        bundle = convert_quietly(parrot.write_checkpoint(folder / "model"), folder / "bundle", calibration)
        with Launcher(bundle, "--threads", 1) as server:
            wire = Wire(server.endpoint)
            coordinator = psutil.Process(wire.ask(op="status")["pid"])
            report_refusals(server, wire, coordinator)
            print()
            report_growth(wire, coordinator)


if __name__ == "__main__":
    main()
