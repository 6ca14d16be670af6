"""Calls the Hugging Face hub: waits while it is busy, and explains what else goes wrong."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_FOR_S = 330  # The hub counts requests in windows of five minutes.
_BACKOFF_S = (1, 2, 4, 8, 16)


def call_hub(model: str, call: Callable[[], Result], retry_for_s: float = RETRY_FOR_S) -> Result:
    """Runs `call`, and retries after a 408, a 429 or a 5xx, which the library does for only some of its requests.

    It gives up after five retries, or if the next would start later than `retry_for_s` from now. Every failure is
    raised as a RapidMoEError. `model` is only the name for its message.
    """
    deadline = time.monotonic() + retry_for_s
    backoff_s = list(_BACKOFF_S)
    while True:
        try:
            return call()
        except Exception as error:  # The library lets its HTTP client's own errors through.
            failure = error
        response = _busy_response(failure)
        if response is None and isinstance(failure, RapidMoEError):
            raise failure
        if response is None or not backoff_s:
            break
        pause_s = max(backoff_s.pop(0), _retry_after_s(response))
        if time.monotonic() + pause_s > deadline:
            break
        log.info("The hub answered %d. Trying again in %d s.", response.status_code, pause_s)
        time.sleep(pause_s)
    raise RapidMoEError(f"Cannot download {model}: {_explain(failure)}.")


def _busy_response(error: BaseException | None) -> Any:
    """Returns the HTTP response behind an error if its status is worth a retry, and otherwise None.

    It follows the chain of causes, because `huggingface_hub` wraps some errors in others.
    """
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", 0)
        if status in (408, 429) or status >= 500:
            return response
        error = error.__cause__ or error.__context__
    return None


def _retry_after_s(response: Any) -> int:
    """Returns the seconds that a response asks us to wait, or 0 if it does not say.

    It reads `Retry-After: 30`, or the hub's own `RateLimit: "api";r=0;t=30`.
    """
    standard = re.fullmatch(r"(\d{1,9})", response.headers.get("Retry-After", ""))
    match = standard or re.search(r"\br=0;\s*t=(\d{1,9})", response.headers.get("RateLimit", ""))
    return int(match[1]) if match else 0


def _explain(error: Exception) -> str:
    """Returns the cause of a failed request and its remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such folder or public model. Check the name, or run `hf auth login` if it is private"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such branch, tag or commit"
    response = _busy_response(error)
    if response is not None:
        if response.status_code == 429:
            return "the hub is limiting this host's requests (429). Try again later, or run `hf auth login` for more"
        return f"the hub is failing ({response.status_code}). Try again later"
    first_line = str(error).strip().partition("\n")[0]
    return f"{first_line.rstrip('.')}. Check the name, the network and the disk"
