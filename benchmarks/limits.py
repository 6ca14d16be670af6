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
from support.launch import Server, wait_until
from support.limits import HELLO, LOOPING, PAST_A_LIMIT, chained, nested, private_bytes, with_properties
from support.wire import Wire

Fields = dict[str, Any]

ROUNDS = 5
ONE_TOKEN = {"op": "generate", "messages": HELLO, "max_tokens": 1, "thinking": False}
# Each has the larger of its two sizes, and the request of a size.
GROWING: dict[str, tuple[int, Callable[[int], Fields]]] = {
    "words in a prompt": (10_000, lambda size: {"op": "tokenize", "prompt": "river " * size}),
    "messages": (2000, lambda size: {"op": "tokenize", "messages": HELLO * size}),
    "tools": (200, lambda size: {"op": "tokenize", "messages": HELLO, "tools": tools(size)}),
    "optional properties": (1000, lambda size: ONE_TOKEN | {"schema": with_properties(size)}),
    "options of an enum": (30_000, lambda size: ONE_TOKEN | {"schema": {"enum": [f"v{n}" for n in range(size)]}}),
    "levels of a schema": (90, lambda size: ONE_TOKEN | {"schema": nested(size)}),
    "chained definitions": (300, lambda size: ONE_TOKEN | {"schema": chained(size)}),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    reply: Fields


def tools(count: int) -> list[Fields]:
    return [{"name": f"tool{index}", "parameters": with_properties(1)} for index in range(count)]


def frames_of(fields: Fields, copies: int = 1) -> list[bytes]:
    return [msgpack.packb({"v": 1, "id": str(copy), **fields}) for copy in range(copies)]


def cost_of(frames: list[bytes], wire: Wire, coordinator: psutil.Process, poll_ms: int = 20) -> Cost:
    most_bytes = before_bytes = private_bytes(coordinator)
    began = time.perf_counter()
    for frame in frames:
        wire.socket.send(frame)
    for _ in frames:
        while not wire.socket.poll(poll_ms):
            most_bytes = max(most_bytes, private_bytes(coordinator))
        reply = wire.receive()
    return Cost(time.perf_counter() - began, (most_bytes - before_bytes) / 1e6, reply)


def megabytes_in_new_sandbox(frames: list[bytes], wire: Wire, coordinator: psutil.Process) -> float:
    """Returns a request's peak memory. A sandbox that has served before would reuse the memory that it has freed."""
    sandboxes = coordinator.children()
    for sandbox in sandboxes:
        sandbox.kill()
    wait_until(lambda: all(sandbox.status() == psutil.STATUS_ZOMBIE for sandbox in sandboxes))
    return cost_of(frames, wire, coordinator, poll_ms=0).megabytes


@contextmanager
def streaming(server: Server) -> Iterator[list[float]]:
    """Keeps another client's stream going, and yields a list that gathers the gaps between its tokens."""
    gaps_s: list[float] = []
    finished = threading.Event()

    def read() -> None:
        with server.client() as client:
            last = time.perf_counter()
            for _ in client.stream(tokens=[5], ignore_eos=True):
                gaps_s.append(time.perf_counter() - last)
                last += gaps_s[-1]
                if finished.is_set():
                    return

    reader = threading.Thread(target=read)
    reader.start()
    yield gaps_s
    finished.set()
    reader.join()


def report(server: Server) -> None:
    wire = Wire(server.endpoint)
    coordinator = psutil.Process(wire.ask(op="status")["pid"])
    cases = [(name, fields(), 1) for name, (fields, _) in PAST_A_LIMIT.items()]
    cases.append(("six templates that loop, at once", {"messages": LOOPING}, 6))
    cases.append(("a message of 8 MB", {"messages": [{"role": "user", "content": "1 2," * 2_000_000}]}, 1))
    print("| Past a limit | Refused in | Memory | A neighbour's longest wait |\n|-|-|-|-|")
    for name, fields, copies in cases:
        frames = frames_of(ONE_TOKEN | fields, copies)
        with streaming(server) as gaps_s:
            cost = cost_of(frames, wire, coordinator)
        assert cost.reply["type"] == "error", name
        print(f"| {name} | {cost.seconds:.2f} s | {cost.megabytes:.0f} MB | {max(gaps_s):.2f} s |")
    print("\n| Ten times the | Up to | Time | Memory |\n|-|-|-|-|")
    for name, (size, fields) in GROWING.items():
        requests = [frames_of(fields(each)) for each in (size // 10, size)]
        small, large = ([cost_of(frames, wire, coordinator) for _ in range(ROUNDS)] for frames in requests)
        assert large[0].reply["type"] == "done", large[0].reply
        small_s, large_s = (min(cost.seconds for cost in costs) for costs in (small, large))
        small_mb, large_mb = (megabytes_in_new_sandbox(frames, wire, coordinator) for frames in requests)
        time_taken = f"{large_s / small_s:.1f} times: {1000 * large_s:.0f} ms"
        print(f"| {name} | {size:,} | {time_taken} | {large_mb / small_mb:.1f} times: {large_mb:.1f} MB |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_text(tiny.noise(1024, seed=99))
        bundle = convert_quietly(parrot.write_checkpoint(folder / "model"), folder / "bundle", folder / "text")
        with Server(bundle, "--threads", 1) as server:
            report(server)


if __name__ == "__main__":
    main()
