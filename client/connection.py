"""One DEALER socket and its open requests. It never blocks; the clients decide how to wait."""

import itertools
import time
from collections import deque
from typing import Any, TypeVar

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from rapidmoe.protocols import codec
from rapidmoe.protocols.api import HEARTBEAT_MS, MAX_FRAME_BYTES, Delta
from rapidmoe.protocols.endpoint import clean_api_key, default_endpoint
from rapidmoe.protocols.errors import RapidMoEError, RequestError

Done = TypeVar("Done")

_HEARTBEAT_TIMEOUT_MS = 10_000
_LINGER_MS = 200


class Connection:
    def __init__(self, endpoint: str | None, api_key: str | None, connect_timeout_s: float) -> None:
        self.endpoint = (endpoint or default_endpoint()).rstrip("\r\n")
        self._api_key = clean_api_key(api_key) if api_key and api_key.strip() else None
        self._connect_timeout_s = connect_timeout_s
        self._ids = map(str, itertools.count())
        self._inboxes: dict[str, deque[dict[str, Any] | RequestError]] = {}
        self._unsent: dict[str, tuple[bytes, float]] = {}  # a frame, and when to give up on connecting
        self._connected = False
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.rcvhwm = 0  # a full queue would stop the heartbeats too
        self._socket.sndhwm = 0
        self._socket.heartbeat_ivl = HEARTBEAT_MS
        self._socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
        self._socket.ipv6 = "[" in self.endpoint
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self.sockets = (self._socket, self._monitor)
        try:
            self._socket.connect(self.endpoint)
        except zmq.ZMQError:
            self.close()
            raise RapidMoEError(f"{self.endpoint!r} is not an endpoint such as tcp://127.0.0.1:5555.") from None

    def close(self) -> None:
        if not self._socket.closed:
            for request_id in list(self._inboxes):
                self.abandon(request_id)
            self._socket.disable_monitor()
            self._context.destroy(linger=_LINGER_MS if self._connected else 0)

    def open(self, op: str, fields: dict[str, Any]) -> str:
        self.pump()  # an earlier disconnect is no fault of this request
        request_id = next(self._ids)
        try:
            frame = codec.pack_request(request_id, op, fields, self._api_key)
        except (TypeError, ValueError, OverflowError) as error:
            raise RequestError("bad_request", f"the request cannot be sent: {error}") from None
        if len(frame) > MAX_FRAME_BYTES:
            raise RequestError("too_long", f"the request has {len(frame)} bytes, and a frame holds {MAX_FRAME_BYTES}")
        self._inboxes[request_id] = deque()
        self._unsent[request_id] = frame, time.monotonic() + self._connect_timeout_s
        self.pump()
        return request_id

    def cancel(self, request_id: str) -> None:
        if self._unsent.pop(request_id, None):
            self._inboxes[request_id].append(RequestError("worker_died", "cancelled before any server answered"))
        elif request_id in self._inboxes and self._connected:
            self._socket.send(codec.pack_request(request_id, "cancel", {}, self._api_key))

    def abandon(self, request_id: str) -> None:
        """Stop it if it is still open, and drop its replies."""
        self.cancel(request_id)
        self._inboxes.pop(request_id, None)

    def take(self, request_id: str, done: type[Done]) -> Delta | Done | None:
        """The request's next reply, if it has come."""
        if request_id not in self._inboxes:
            raise RapidMoEError("The request has ended, or its client is closed.")
        if not self._inboxes[request_id]:
            return None
        reply = self._inboxes[request_id].popleft()
        if isinstance(reply, dict) and reply.get("type") == "delta":
            return msgspec.convert(reply, Delta)
        del self._inboxes[request_id]
        if isinstance(reply, RequestError):
            raise reply
        if reply.get("type") == "error":
            raise RequestError(reply["code"], reply["message"])
        return msgspec.convert(reply, done)

    def pump(self) -> None:
        """Do all that needs no waiting. ZeroMQ hides a lost connection, so the monitor is asked about it."""
        if self._socket.closed:
            raise RapidMoEError("The client is closed.")
        while self._monitor.poll(0):
            self._connected = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if not self._connected:
                self._receive()  # the server's last words, if any, say more
                lost = f"lost the connection to {self.endpoint}: the server's coordinator died or cannot be reached"
                for request_id in self._inboxes.keys() - self._unsent.keys():
                    self._inboxes[request_id].append(RequestError("worker_died", lost))
        for request_id, (frame, deadline) in list(self._unsent.items()):
            if self._connected:
                self._socket.send(frame)
            elif time.monotonic() > deadline:
                absent = f"no server answers at {self.endpoint}; start one with rapidmoe-launch and wait for Ready"
                self._inboxes[request_id].append(RequestError("worker_died", absent))
            else:
                continue
            del self._unsent[request_id]
        self._receive()

    def _receive(self) -> None:
        while self._socket.poll(0):
            reply = codec.unpack(self._socket.recv())
            if (inbox := self._inboxes.get(codec.readable_id(reply) or "")) is not None:
                inbox.append(reply)
