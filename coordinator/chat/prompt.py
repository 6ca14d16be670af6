"""From a request to the tokens that the model is given, and what to expect in its answer."""

import hashlib
import json
from itertools import accumulate
from typing import Any, NamedTuple

from rapidmoe.coordinator.chat.parser import END_THINK, THINK, Reasoning
from rapidmoe.coordinator.chat.tools import FORMATS, ID_LENGTH, ToolFormat, format_of
from rapidmoe.protocols.api import Generate, Message, Tool
from rapidmoe.protocols.errors import RequestError
from rapidmoe.weights.tokenizer import Tokenizer

_SLICE_CHARACTERS = 1 << 16
_NO_PARAMETERS = {"type": "object", "properties": {}}
_ABOUT_TOOLS = """\
You can call these tools, each described by a JSON schema:

{tools}

To call one or more, end your reply in exactly this form. Their results will follow.

{example}"""


class Prompt(NamedTuple):
    tokens: list[int]
    reasoning: Reasoning = "no"
    format: ToolFormat | None = None  # if tools may be called


class Prompter:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        template = tokenizer.config.chat_template or ""
        self._tokenizer, self._context = tokenizer, context
        self._format = format_of(template)
        self._reasons = THINK in template or END_THINK in template
        self._has_switch = "thinking" in template

    def __call__(self, request: Generate) -> Prompt:
        if request.tokens is not None:
            return Prompt(request.tokens)
        if request.messages is None:
            return Prompt(self._tokenizer.encode(self._unless_huge(request.prompt or "")))
        if len(request.messages) > self._context:
            raise self._huge()
        try:
            text, reasoning = self._open_answer(self._render(request, request.messages), request)
        except (TypeError, RecursionError) as error:
            raise RequestError("bad_request", f"tools and their arguments must be plain JSON: {error}") from None
        tokens = self._tokenizer.encode_rendered(self._unless_huge(text))
        return Prompt(tokens, reasoning, self._format if request.callable_tools else None)

    def _render(self, request: Generate, messages: list[Message]) -> str:
        if not self._format and (request.callable_tools or any(message.tool_calls for message in messages)):
            raise RequestError("bad_request", "this model's chat template has no known format for tool calls")
        if request.thinking and not self._reasons:
            raise RequestError("bad_request", "this model does not reason; switch thinking off, or leave it out")
        thinking = False if request.answer_prefix else request.thinking
        switch: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        turns = [self._turn(message) for message in messages]
        bare = self._tokenizer.render(turns, **switch)
        if not request.callable_tools or not self._format:
            return bare
        tools = self._tokenizer.disguise([_described(tool) for tool in request.tools])
        if (text := self._tokenizer.render(turns, tools=tools, **switch)) != bare:
            return text
        # DeepSeek's templates know calls and their results, but never say what can be called.
        about = _ABOUT_TOOLS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self._format.write([("TOOL_NAME", {"PARAMETER": "VALUE"})]),
        )
        system = "\n\n".join([*(turn["content"] for turn in turns if turn["role"] == "system"), about])
        others = [turn for turn in turns if turn["role"] != "system"]  # some templates keep only one
        return self._tokenizer.render([{"role": "system", "content": system}, *others], **switch)

    def _turn(self, message: Message) -> dict[str, Any]:
        """As transformers' templates expect it."""
        optional = {
            "reasoning_content": message.reasoning,
            "tool_call_id": self._id(message.tool_call_id),
            "name": message.name,
        }
        plain = {"role": message.role, "content": message.content}
        turn: dict[str, Any] = self._tokenizer.disguise(
            plain | {key: value for key, value in optional.items() if value}
        )
        calls = self._tokenizer.disguise(
            [[call.name, call.arguments, self._id(call.id)] for call in message.tool_calls]
        )
        if calls and self._format and self._format.inline:
            turn["content"] += self._format.write([(name, arguments) for name, arguments, _ in calls])
        elif calls:
            turn["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments, id in calls
            ]
        return turn

    def _id(self, given: str) -> str:
        """A conversation that was begun with another server has that one's ids."""
        if self._format is not FORMATS["mistral"] or len(given) in (0, ID_LENGTH):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]

    def _open_answer(self, text: str, request: Generate) -> tuple[str, Reasoning]:
        """Where the template has no switch for thinking, the prompt opens or closes the reasoning itself."""
        prefix = self._tokenizer.disguise(request.answer_prefix)
        opened, closed = text.rstrip().endswith(THINK), text.rstrip().endswith(END_THINK)
        if not self._reasons or closed:
            return text + prefix, "no"
        if request.thinking is False or prefix:
            if self._has_switch and not opened:
                return text + prefix, "no"
            empty = "" if opened else f"{THINK}\n"
            return f"{text}{empty}\n{END_THINK}\n\n{prefix}", "no"
        return text, "open" if opened else "maybe"

    def _unless_huge(self, text: str) -> str:
        """Tokenizing takes hundreds of bytes a token, so a long text is first counted in slices, until it is over."""
        starts = range(0, len(text) - _SLICE_CHARACTERS, _SLICE_CHARACTERS)
        counts = (len(self._tokenizer.encode_rendered(text[start : start + _SLICE_CHARACTERS])) for start in starts)
        if total := next((total for total in accumulate(counts) if total > 2 * self._context), 0):
            raise self._huge(total)
        return text

    def _huge(self, tokens: int | None = None) -> RequestError:
        least = tokens or self._context
        return RequestError("too_long", f"the prompt has over {least} tokens, and the context holds {self._context}")


def _described(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters or _NO_PARAMETERS}
    return {"type": "function", "function": function}
