"""Closes HTTP connections that hold a descriptor and send no request."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_REQUEST_S = 10
NEXT_REQUEST_S = 75  # This is longer than clients keep theirs, or one may send just as we close.


class TimedProtocol(H11Protocol):
    """uvicorn's own timer begins only after a reply, and any byte stops it. This one waits for a whole head."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadline: asyncio.TimerHandle = self.loop.call_later(FIRST_REQUEST_S, self._close_if_idle)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._deadline.cancel()
        self._deadline = self.loop.call_later(NEXT_REQUEST_S, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
