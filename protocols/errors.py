"""Defines the failures that are reported as a message, and not as a traceback."""

from typing import Literal

ErrorCode = Literal["bad_request", "too_long", "unauthorized", "internal", "loading", "overloaded", "worker_died"]


class RapidMoEError(Exception):
    """Reports something that the user can act on. The message gives the cause and the remedy."""


class RequestError(RapidMoEError):
    """Ends one request, and leaves the server running. The client receives its code and its message."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def retryable(self) -> bool:
        """Tells whether the same request may succeed if it is sent again later."""
        return self.code in ("loading", "overloaded", "worker_died")
