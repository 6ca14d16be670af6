"""Streams one answer over the ZeroMQ protocol, with nothing but pyzmq and msgpack.

RAPIDMOE_API_KEY=secret rapidmoe-launch --bind tcp://127.0.0.1:5555 &
RAPIDMOE_API_KEY=secret python examples/zeromq_client.py tcp://127.0.0.1:5555 "Why is the sky blue?"
"""

import os
import sys

import msgpack
import zmq

endpoint, question = sys.argv[1:]

socket = zmq.Context().socket(zmq.DEALER)
socket.linger = 0
# ZeroMQ hides a lost connection. Heartbeats detect it, and the monitor socket reports it.
socket.heartbeat_ivl = 1000
socket.heartbeat_timeout = 10_000
monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
socket.connect(endpoint)

request = {
    "v": 1,
    "id": "1",
    "key": os.environ.get("RAPIDMOE_API_KEY"),
    "op": "generate",
    "messages": [{"role": "user", "content": question}],
    "stream": True,
}
socket.send(msgpack.packb(request))

# Any number of deltas come first, and then exactly one `done` or `error`.
while True:
    readable, _, _ = zmq.select([socket, monitor], [], [])
    if socket not in readable:
        sys.exit(f"No server answers at {endpoint}.")
    reply = msgpack.unpackb(socket.recv())
    if reply["type"] == "error":
        sys.exit(f"{reply['code']}: {reply['message']}")
    if reply["type"] == "done":
        print()
        break
    print(reply["text"], end="", flush=True)
