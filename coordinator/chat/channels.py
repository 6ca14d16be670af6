"""Parses an answer in the harmony format, which is a series of messages that each name a channel.

    <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A REMARK BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The line breaks are not part of it. A call's recipient may also come before its channel. The prompt ends with the first
`<|start|>assistant`, and `<|call|>` and `<|return|>` are end tokens.
"""

import re

from rapidmoe.coordinator.chat.parser import Ending, Parser, ReasoningStart, State
from rapidmoe.protocols.replies import Delta

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)

RECIPIENT = "to="
ASSISTANT = f"{START}assistant"
ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"

_HEADER_STARTS = (START, CHANNEL, f" {RECIPIENT}")
_RECIPIENT_NAME = re.compile(rf"{RECIPIENT}(?P<name>[^\s<]+)")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_MESSAGE_SEPARATOR = "\n\n"


class ChannelParser(Parser):
    """Sorts messages by their headers. `analysis` is reasoning, a message to a tool is a call, and the rest is text.

    Several messages of one kind are joined by a blank line.
    """

    reasoning_closer = END

    # Each of these goes before the next piece of its kind that is released.
    _before_reasoning = ""
    _before_text = ""
    _has_reasoning = False
    _has_text = False
    _is_final = False  # The current message is on the channel `final`.

    @property
    def may_reason(self) -> bool:
        """Returns True, since a message of any channel may follow."""
        return True

    def _first_state(self, reasoning: ReasoningStart) -> State:
        return self._parse_opening

    def _parse_opening(self, ending: Ending | None) -> Delta:
        """Waits until the text shows whether it has a header. Text without one is part of the answer."""
        self._skips_white_space = False
        if self._pending.startswith(_HEADER_STARTS):
            self._state = self._parse_header
        elif not any(start.startswith(self._pending) for start in _HEADER_STARTS):
            self._state = self._parse_answer
        return Delta()

    def _parse_header(self, ending: Ending | None) -> Delta:
        """Waits for the end of a header, and goes on by what it says. A header that never ends is dropped."""
        header, marker, body = self._pending.partition(MESSAGE)
        if not marker:
            return Delta()
        recipient = _RECIPIENT_NAME.search(header)
        if recipient and self._is_tool(recipient["name"]):
            self._release(recipient.start())
            self._state = self._parse_calls
            return Delta()
        channels = _CHANNEL_NAME.findall(header)
        self._pending = body
        self._is_final = channels[-1:] == ["final"]
        self._state = self._parse_reasoning if channels[-1:] == ["analysis"] else self._parse_answer
        return Delta()

    def _parse_reasoning(self, ending: Ending | None) -> Delta:
        """Releases reasoning, up to the end of its message."""
        safe_chars, marker, _ = self._find_marker([END], ending)
        reasoning = self._release(safe_chars)
        if reasoning:
            reasoning = self._before_reasoning + reasoning
            self._before_reasoning = ""
            self._has_reasoning = True
        if marker:
            self._end_message()
        return Delta(reasoning=reasoning)

    def _parse_answer(self, ending: Ending | None) -> Delta:
        """Releases the answer's text, up to a stop string or the end of its message."""
        # A grammar lets no message follow the final one, whose JSON may spell out the marker in a string.
        ends = [] if self._constrained and self._is_final else [END]
        safe_chars, marker, is_stop = self._find_marker(ends, ending, self._stops)
        text = self._release(safe_chars)
        if text:
            text = self._before_text + text
            self._before_text = ""
            self._has_text = True
        if is_stop:
            self.stop = marker
        elif marker:
            self._end_message()
        return Delta(text=text)

    def _end_message(self) -> None:
        """Moves past the `<|end|>` with which the pending text begins."""
        self._release(len(END))
        self._state = self._parse_opening
        if self._has_reasoning:
            self._before_reasoning = _MESSAGE_SEPARATOR
        if self._has_text:
            self._before_text = _MESSAGE_SEPARATOR

    def _is_tool(self, recipient: str) -> bool:
        """Tells whether a message is a call. The model also writes to tools that it was trained with, like `python`."""
        if self._tool_format is None:
            return False
        return recipient.startswith("functions.") or any(tool.name == recipient for tool in self._tools)
