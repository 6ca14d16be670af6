"""Holds an answer to a JSON schema or to the tools' parameters, with llguidance."""

import re
from collections import deque
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits

from rapidmoe.coordinator.chat.grammar import MAX_PROPERTIES, GrammarWriter
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.sandbox import Limit, limited
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.errors import RequestError

_COMPILING = Limit("compiling the schemas", cpu_s=1.2, memory_bytes=128 << 20)
_MASKING = Limit("holding a token to the schemas", cpu_s=1.0, memory_bytes=160 << 20)
_STRICT_TOOL_S = 0.015  # Each strict tool adds this to the time for compiling,
_MAX_COMPILING_S = 5.0  # up to this.
_REPLAYED_TOKEN_S = 0.0002
_PARSER_LIMITS = LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES)  # An optional property takes four.
_TAIL_BYTES = 1024  # This is more than the start of a call and the longest name take.


class Constraint:
    """A tool's parameters join the grammar only once the model has named it.

    Hundreds of tools would take seconds to compile before every answer, and can pass llguidance's limit on symbols.
    """

    def __init__(self, vocabulary: Vocabulary, request: Generate, prompt: Prompt) -> None:
        if not vocabulary.tokenizer.config.stop_tokens:
            raise RequestError("bad_request", "this model has no end token, so its answer cannot be held to a schema")
        self._vocabulary = vocabulary
        self._request = request
        self._prompt = prompt
        self._tokens: list[int] = []
        self._tail = deque[int](maxlen=_TAIL_BYTES)
        self._named: set[str] = set()
        self._call_starts: dict[str, bytes] = {}  # They are by tool, and end with its name.
        if format := prompt.format:
            before_name, _, _ = format.head.partition("%s")
            self._call_starts = {tool.name: (before_name + tool.name).encode() for tool in request.callable_tools}
            strict_tools = [tool for tool in request.callable_tools if tool.strict]
            cpu_s = min(_COMPILING.cpu_s + _STRICT_TOOL_S * len(strict_tools), _MAX_COMPILING_S)
            with limited(_COMPILING._replace(cpu_s=cpu_s)):
                for tool in strict_tools:
                    _validate(GrammarWriter(vocabulary.whole).arguments_grammar(format, tool), vocabulary)
        self._compile()

    def allowed(self) -> bytes:
        """Returns the mask of the tokens that may come next (see `SampleRequest`)."""
        with limited(_MASKING):
            mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._tail.extend(self._vocabulary.piece(token))
        tail = bytes(self._tail)
        if named := {name for name, start in self._call_starts.items() if start in tail} - self._named:
            self._named |= named
            self._compile()
        else:
            with limited(_MASKING):
                self._matcher.consume_token(token)

    def _compile(self) -> None:
        with limited(_COMPILING._replace(cpu_s=_COMPILING.cpu_s + _REPLAYED_TOKEN_S * len(self._tokens))):
            grammar = GrammarWriter(self._vocabulary.whole).grammar(self._request, self._prompt, self._named)
            self._matcher = LLMatcher(self._vocabulary.guide, grammar, log_level=0, limits=_PARSER_LIMITS)
            self._matcher.consume_tokens(self._tokens)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


@lru_cache(maxsize=512)  # An agent sends the same tools with every request.
def _validate(grammar: str, vocabulary: Vocabulary) -> None:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, vocabulary.guide)
    if is_error:
        raise _refusal(messages[0])


def _refusal(error: str) -> RequestError:
    cause = re.split(r"\n\s*\d+ \||\n<state>|<backtrace>", error)[0]  # What follows quotes our grammar or its stack.
    return RequestError("bad_request", f"the schema cannot be enforced: {' '.join(cause.split())[:500]}")
