"""Requests that pass the limits on preparing one, for the scripted model, and how to weigh their cost."""

from contextlib import suppress

import psutil

HELLO = [{"role": "user", "content": "Hello"}]
LOOPING = [{"role": "user", "content": "Loop."}]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


def chained(count):
    links = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "string"}}}


def with_properties(count, description=""):
    return {"properties": {f"p{n}": {"type": "string", "description": description} for n in range(count)}}


def private_bytes(coordinator):
    """Returns the coordinator's resident memory, and what its sandboxes do not share with it."""
    total = coordinator.memory_info().rss
    for sandbox in coordinator.children():
        with suppress(psutil.Error):
            total += sandbox.memory_full_info().uss
    return total


PAST_A_LIMIT = {
    "a chain of definitions": (lambda: {"schema": chained(6000)}, "compiling the schemas"),
    "many properties": (lambda: {"schema": with_properties(10_000)}, "1000 properties at most"),
    "a deep tool": (lambda: {"tools": [{"name": "a", "parameters": nested(300)}]}, "100 levels deep"),
    "a deep past call": (
        lambda: {"messages": [{"role": "assistant", "tool_calls": [{"name": "a", "arguments": nested(300)}]}]},
        "100 levels deep",
    ),
    "a large tool": (lambda: {"tools": [{"name": "a", "description": "a" * 2_000_000}]}, "1048576 bytes"),
    "many lists": (lambda: {"schema": {"examples": [[[]] * 1_000_000] * 7}}, "200000 lists and maps"),
    "a template that loops": (lambda: {"messages": LOOPING}, "rendering the chat template took more than"),
    "a template that grows": (lambda: {"messages": [{"role": "user", "content": "Grow."}]}, "limit of 128 MiB"),
}
