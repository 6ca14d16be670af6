"""The failures that are reported as a message, not as a traceback."""

from typing import Literal

ErrorCode = Literal["bad_request", "too_long", "unauthorized", "internal", "loading", "overloaded", "worker_died"]


class RapidMoEError(Exception):
    """Something that the user can act on. The message gives the cause and the remedy."""


class RequestError(RapidMoEError):
    """The end of one request."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def retryable(self) -> bool:
        return self.code in ("loading", "overloaded", "worker_died")
