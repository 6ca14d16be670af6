"""Logs one line for each request, and the progress of a long prefill.

A line holds only numbers, the client's address and words of our own. An error's message is never logged, because it
may quote the request.
"""

import asyncio
import itertools
import logging
import re
from http import HTTPStatus

from rapidmoe.coordinator.http.dialects import SPELLINGS, UNSUPPORTED
from rapidmoe.coordinator.timeline import Timeline
from rapidmoe.protocols.api import Generate, Message, Score
from rapidmoe.protocols.errors import ErrorCode, RequestError
from rapidmoe.protocols.printing import describe_prefill
from rapidmoe.protocols.replies import Completion, PrefillProgress, Reply, Scores, Usage

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_S = 3.0
_REASON_BY_CODE: dict[ErrorCode, str] = {
    "bad_request": "the request is not valid",
    "too_long": "the request is too long",
    "unauthorized": "the API key is missing or wrong",
    "internal": "the server failed",
    "loading": "the model is still loading",
    "overloaded": "the server has no room for it now",
    "worker_died": "the server is stopping",
}
# Error messages put the names of fields in backticks. A refusal's line repeats only these.
_FIELD_NAMES = {
    *Generate.__struct_fields__,
    *Message.__struct_fields__,
    *Score.__struct_fields__,
    *UNSUPPORTED,
    *itertools.chain(*SPELLINGS.values()),
    *("id", "op", "v", "input", "previous_response_id", "response_format", "system"),
}
_QUOTED_PATH = re.compile(r"`([\w$.\[\]]{1,100})`")
_MAX_SCANNED_CHARACTERS = 1000

_request_numbers = itertools.count(1)


class LogEntry:
    """Collects what is known of one request, until its transport calls `write`.

    Attributes:
        route: It names the transport and the operation, and must hold nothing that the client chose freely.
        is_poll: The request only asks for the server's state, so its line has the level DEBUG unless it is refused.
    """

    def __init__(self, route: str, host: str, *, is_poll: bool = False) -> None:
        self.route = route
        self.is_poll = is_poll
        self.timeline = Timeline()
        self.timeline.listeners.append(self._follow_prefill)
        self._host = host
        self._number: int | None = None
        self._status: int | None = None
        self._outcome = "ok"
        self._usage: Usage | None = None
        self._is_refused = False
        self._is_disconnected = False
        self._progress_timer: asyncio.TimerHandle | None = None

    def record_reply(self, reply: Reply) -> None:
        if isinstance(reply, Completion):
            self._outcome = "/".join(dict.fromkeys(choice.finish_reason for choice in reply.choices))
            self._usage = reply.usage
        elif isinstance(reply, Scores):
            self._outcome = reply.finish_reason
            self._usage = reply.usage

    def record_error(self, error: RequestError) -> None:
        self.record_refusal(f"{error.code} ({_reason(error)})")

    def record_refusal(self, reason: str) -> None:
        """Notes why the request failed, in words that quote nothing of it."""
        self._outcome = reason
        self._is_refused = True

    def record_status(self, status: int, meaning: str) -> None:
        """Notes the reply's HTTP status. If that is an error for which no reason is known, `meaning` stands for one."""
        self._status = status
        if status >= HTTPStatus.BAD_REQUEST and not self._is_refused:
            self._outcome = meaning

    def record_forwarding(self) -> None:
        """Notes that another server has the request and will log it, so that this line is as quiet as a poll's."""
        self.is_poll = True

    def record_disconnect(self) -> None:
        """Notes that the client left before its reply was complete. That replaces any other outcome."""
        self._is_disconnected = True

    def write(self) -> None:
        """Logs the request's last line. A step that the engine sends for it after this starts no progress lines."""
        self.timeline.listeners.clear()
        if self._progress_timer:
            self._progress_timer.cancel()
        level = logging.DEBUG if self.is_poll and not self._is_refused else logging.INFO
        if not log.isEnabledFor(level):
            return
        outcome = f"{self._status} {self._outcome}" if self._status else self._outcome
        parts = ["disconnected" if self._is_disconnected else outcome, self._tokens(), self._speeds()]
        log.log(level, "%s: %s; %.2f s in all", self._name(), "; ".join(filter(None, parts)), self.timeline.age_s)

    def _name(self) -> str:
        """Returns how the request's lines begin. It gets its number with its first line, so that polls use none up."""
        if self._number is None:
            self._number = next(_request_numbers)
        return f"#{self._number} {self.route} from {self._host}"

    def _tokens(self) -> str:
        """Returns the counts that the client was told, or else those that the request had reached."""
        if self._usage and self._usage.prompt_tokens:
            counts = (self._usage.prompt_tokens, self._usage.cached_tokens, self._usage.completion_tokens)
        elif self.timeline.prompt_tokens:
            counts = (self.timeline.prompt_tokens, self.timeline.cached_tokens, self.timeline.generated_tokens)
        else:
            return ""
        return "{} prompt tokens, {} cached, {} generated".format(*counts)

    def _speeds(self) -> str:
        timeline = self.timeline
        if timeline.waited_s is None:
            return ""
        parts = [f"waited {timeline.waited_s:.2f} s"]
        for phase, rate in (("prefill", timeline.progress.tokens_per_s), ("decode", timeline.decode_tokens_per_s)):
            if rate:
                parts.append(f"{phase} {rate:.1f} tokens/s")
        return ", ".join(parts)

    def _follow_prefill(self, _: PrefillProgress) -> None:
        """Starts the progress lines. A timer paces them, since a single chunk can take a minute."""
        if self._progress_timer is None:
            self._progress_timer = asyncio.get_running_loop().call_later(_PROGRESS_INTERVAL_S, self._write_progress)

    def _write_progress(self) -> None:
        self._progress_timer = None
        if self.timeline.is_prefilling:
            progress = self.timeline.progress
            log.info("%s: prefill %s", self._name(), describe_prefill(progress))
            self._follow_prefill(progress)


def _reason(error: RequestError) -> str:
    """Returns an error's reason, or else what its code means, and any of our own fields that its message names."""
    paths = _QUOTED_PATH.findall(error.message[:_MAX_SCANNED_CHARACTERS]) if error.code == "bad_request" else []
    names = dict.fromkeys(name for path in paths for name in re.findall(r"\w+", path) if name in _FIELD_NAMES)
    reason = error.reason or _REASON_BY_CODE[error.code]
    return f"{reason}: see {', '.join(names)}" if names else reason
