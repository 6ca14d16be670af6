"""From a request to the tokens that the model is given, and what to expect in its answer."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import msgspec

from rapidmoe.coordinator.chat.cursor import ID_LENGTH, JSON_STRING
from rapidmoe.coordinator.chat.parser import Reasoning
from rapidmoe.coordinator.chat.tools import FORMATS, ToolFormat, format_of
from rapidmoe.coordinator.sandbox import Limit, limited
from rapidmoe.protocols.api import Generate, Message, Tool
from rapidmoe.protocols.errors import RequestError
from rapidmoe.tokenizer.chat_template import END_THINK, THINK, ChatTemplate, Turn
from rapidmoe.tokenizer.tokenizer import Tokenizer

_SLICE_CHARACTERS = 1 << 16
_SLICING_MARGIN = 1.1  # Each cut may add a few tokens.
_CHARACTERS_PER_TOKEN = 8  # Few texts have more, so a longer conversation is counted before it is rendered.
_SWITCHES = {"enable_thinking", "thinking"}
# Other servers leave reasoning at the start of the assistant's text, where templates know to look for it.
# Without its opener, a closer after a space or a quote is only being talked about.
_INLINE_REASONING = re.compile(rf"""(\s*{THINK})?(.*?)(?(1)|(?<![ `"'])){END_THINK}""", re.DOTALL)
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
        self._tokenizer = tokenizer
        self._context = context
        self._format = format_of(tokenizer.tool_template.source)
        self._memory_bytes = max(128 << 20, 512 * context)
        self._tokenizing = Limit("tokenizing the prompt", max(1.5, context / 60_000), self._memory_bytes)
        _ = tokenizer.aliased  # It is built now, so that all sandboxes share it.

    def __call__(self, request: Generate, written_calls: Sequence[str] = ()) -> Prompt:
        """`written_calls` has, for each message, its calls as the model spelled them, or the empty string."""
        if request.messages is None:
            with limited(self._tokenizing):
                self._refuse_if_huge(request.prompt or "")
                return Prompt(self._tokenizer.encode(request.prompt or ""))
        characters = self._checked_size(request.messages)
        template = self._tokenizer.tool_template if request.callable_tools else self._tokenizer.chat_template
        with limited(Limit("compiling the chat template", 1.5, self._memory_bytes)):
            _ = template.compiled
        characters += len(msgspec.json.encode(request.tools))
        cpu_s = min(0.3 + characters / 500_000 + len(request.messages) / 5000, self._tokenizing.cpu_s)
        with limited(Limit("rendering the chat template", cpu_s, self._memory_bytes)):
            try:
                turns = list(map(self._turn, request.messages, chain(written_calls, repeat(""))))
                text = self._render(template, request, turns)
            except TypeError as error:
                raise RequestError("bad_request", f"tools and their arguments must be plain JSON: {error}") from None
            text, reasoning = self._open_answer(template, request, text)
        with limited(self._tokenizing):
            self._refuse_if_huge(text)
            tokens = self._tokenizer.encode_rendered(text)
        return Prompt(tokens, reasoning, self._format if request.callable_tools else None)

    def _render(self, template: ChatTemplate, request: Generate, turns: list[Turn]) -> str:
        has_calls = any(message.tool_calls for message in request.messages or ())
        if not self._format and (request.callable_tools or has_calls):
            raise RequestError("bad_request", "this model's chat template has no known format for tool calls")
        if request.thinking and not _reasons(template):
            raise RequestError("bad_request", "this model does not reason; switch thinking off, or leave it out")
        thinking = False if request.answer_prefix else request.thinking
        variables: dict[str, Any] = {} if thinking is None else dict.fromkeys(_SWITCHES, thinking)
        if request.callable_tools and self._format:
            tools = self._tokenizer.disguise([_described(tool) for tool in request.tools])
            if "tools" in template.variables:
                variables["tools"] = tools
            else:  # DeepSeek's templates know calls and their results, but never say what can be called.
                about = _ABOUT_TOOLS.format(
                    tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
                    example=self._format.write([("TOOL_NAME", {"PARAMETER": "VALUE"})]),
                )
                turns = _with_one_system_turn([*turns, {"role": "system", "content": about}])
        # Some templates keep only one system message, and Mistral's lose even that after a tool's result.
        instructions = [turn["content"].strip() for turn in turns if turn["role"] == "system"]
        for arrange in (list, _with_one_system_turn, _with_system_in_last_user_turn):
            text = template.render(arrange(turns), **variables)
            if all(instruction in text for instruction in instructions):
                return text
        return template.render(turns, **variables)

    def _turn(self, message: Message, written_calls: str) -> Turn:
        """As transformers' templates expect it."""
        disguise = self._tokenizer.disguise
        turn: Turn = {"role": message.role, "content": self._content(message)}
        optional = {
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_call_id": self._id(message.tool_call_id),
            "name": message.name,
        }
        turn |= {key: disguise(value) for key, value in optional.items() if value}
        calls = disguise([[call.name, call.arguments, self._id(call.id)] for call in message.tool_calls])
        if written_calls:  # They were parsed, so only their strings can hold anything but markers and JSON's syntax.
            turn["content"] += JSON_STRING.sub(lambda string: disguise(string[0]), written_calls)
        elif calls and self._format and self._format.inline:
            turn["content"] += self._format.write([(name, arguments) for name, arguments, _ in calls])
        elif calls:
            turn["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments, id in calls
            ]
        return turn

    def _content(self, message: Message) -> str:
        """Returns a message's text in disguise. Only the tags around the assistant's own reasoning stay tags."""
        disguise: Callable[[str], str] = self._tokenizer.disguise
        if found := _inline_reasoning(message):
            opener: str = found[1] or ""
            return opener + disguise(found[2]) + END_THINK + disguise(message.content[found.end() :])
        return disguise(message.content)

    def _id(self, given: str) -> str:
        """A conversation that was begun with another server has that one's ids."""
        if self._format is not FORMATS["mistral"] or len(given) in (0, ID_LENGTH):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]

    def _open_answer(self, template: ChatTemplate, request: Generate, text: str) -> tuple[str, Reasoning]:
        """If thinking is off and the template has opened the reasoning all the same, the prompt closes it."""
        prefix = self._tokenizer.disguise(request.answer_prefix)
        opened = text.rstrip().endswith(THINK)
        if not _reasons(template) or text.rstrip().endswith(END_THINK):
            return text + prefix, "no"
        if opened and (request.thinking is False or prefix):
            return f"{text}\n{END_THINK}\n\n{prefix}", "no"
        if prefix or (request.thinking is False and (request.constrained or _SWITCHES & template.variables)):
            return text + prefix, "no"
        return text, "open" if opened else "maybe"

    def _checked_size(self, messages: list[Message]) -> int:
        """Returns the characters of a conversation, unless it plainly cannot fit the context."""
        if len(messages) > self._context:
            raise self._huge(len(messages))
        with limited(self._tokenizing):
            texts = []
            for message in messages:
                dropped = _inline_reasoning(message)  # A template may leave reasoning out.
                texts.append(message.content[dropped.end() :] if dropped else message.content)
                texts += [msgspec.json.encode(call.arguments).decode() for call in message.tool_calls]
            characters = sum(map(len, texts))
            if characters > _CHARACTERS_PER_TOKEN * self._context:
                self._refuse_if_huge("\n".join(texts))
        return characters

    def _refuse_if_huge(self, text: str) -> None:
        """Tokenizing takes hundreds of bytes a token, so a long text is first counted in slices, until it is over."""
        total = 0
        for start in range(0, len(text) - _SLICE_CHARACTERS, _SLICE_CHARACTERS):
            total += len(self._tokenizer.encode_rendered(text[start : start + _SLICE_CHARACTERS]))
            if total > self._context * _SLICING_MARGIN:
                raise self._huge(total)

    def _huge(self, tokens: int) -> RequestError:
        return RequestError("too_long", f"the prompt has over {tokens} tokens, and the context holds {self._context}")


def _reasons(template: ChatTemplate) -> bool:
    return THINK in template.source or END_THINK in template.source


def _inline_reasoning(message: Message) -> re.Match[str] | None:
    if message.role != "assistant" or message.reasoning:
        return None
    return _INLINE_REASONING.match(message.content)


def _with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    system = "\n\n".join(turn["content"] for turn in turns if turn["role"] == "system")
    return [{"role": "system", "content": system}, *(turn for turn in turns if turn["role"] != "system")]


def _with_system_in_last_user_turn(turns: list[Turn]) -> list[Turn]:
    """Mistral's own tokenizer puts the system prompt there."""
    system, *others = _with_one_system_turn(turns)
    for place in reversed(range(len(others))):
        if others[place]["role"] == "user":
            others[place] = others[place] | {"content": f"{system['content']}\n\n{others[place]['content']}"}
            return others
    return turns


def _described(tool: Tool) -> dict[str, Any]:
    """The template sees the fields that the client gave, as it would under transformers."""
    fields = msgspec.structs.asdict(tool)
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}
