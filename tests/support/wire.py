"""A client that speaks the wire with nothing but pyzmq and msgpack."""

import msgpack
import zmq


class Wire:
    def __init__(self, endpoint, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in {"linger": 0, "rcvtimeo": 60_000, **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)

    def send(self, request_id="a", **fields):
        self.socket.send(msgpack.packb({"v": 1, "id": request_id, **fields}))

    def receive(self):
        return msgpack.unpackb(self.socket.recv())

    def ask(self, **fields):
        self.send(**fields)
        return self.receive()

    def until_done(self):
        replies = [self.receive()]
        while replies[-1]["type"] == "delta":
            replies.append(self.receive())
        return replies
