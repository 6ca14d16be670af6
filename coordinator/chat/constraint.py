"""Constrains an answer to a JSON schema or to the tools' parameters, by token masks from llguidance."""

import re
from collections import deque
from collections.abc import Iterable
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits

from rapidmoe.coordinator.chat.grammar import MAX_PROPERTIES, answer_grammar, arguments_grammar
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.tool_format import ToolFormat
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.sandbox import Limit, limited
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.errors import RequestError

# These set the CPU time and memory that each stage may take in its sandbox.
_MASK_LIMIT = Limit("holding a token to the schemas", cpu_s=1.0, memory_bytes=160 << 20)
_COMPILE_BYTES = 128 << 20
_COMPILE_S = 1.2
_COMPILE_S_PER_STRICT_TOOL = 0.015
_MAX_COMPILE_STRICT_TOOLS_S = 5.0
_COMPILE_S_PER_REPLAYED_TOKEN = 0.0002

_PARSER_LIMITS = LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES)  # An optional property takes four items.
_RECENT_BYTES = 1024  # This is more than the start of a call and the longest tool name take.
_MAX_ERROR_CHARS = 500


class Constraint:
    """Follows one answer token by token, and says which tokens may come next.

    A tool's parameters join the grammar only once the model has named that tool. Hundreds of tools would take seconds
    to compile before every answer, and can exceed llguidance's limit on symbols.
    """

    def __init__(self, vocabulary: Vocabulary, request: Generate, prompt: Prompt) -> None:
        if not vocabulary.tokenizer.config.stop_tokens:
            raise RequestError("bad_request", "this model has no end token, so its answer cannot be held to a schema")
        self._vocabulary = vocabulary
        self._request = request
        self._prompt = prompt
        self._tokens: list[int] = []
        self._recent_bytes = deque[int](maxlen=_RECENT_BYTES)
        self._named_tools: set[str] = set()
        self._call_start_by_tool: dict[str, bytes] = {}  # Each is the text of a call up to the end of the tool's name.
        if prompt.tool_format:
            before_name, _, _ = prompt.tool_format.call_prefix.partition("%s")
            before_name = before_name or prompt.tool_format.openers[0]
            for tool in request.callable_tools:
                self._call_start_by_tool[tool.name] = (before_name + tool.name).encode()
            self._validate_strict_tools(prompt.tool_format)
        self._compile()

    def token_mask(self) -> bytes:
        """Returns a bit mask of the tokens that may come next, in the form that `SampleRequest` takes."""
        with limited(_MASK_LIMIT):
            mask = self._matcher.compute_bitmask()
        self._raise_matcher_error()
        return mask

    def advance(self, token: int) -> None:
        """Moves past a sampled token. If that completes a tool's name, the grammar is compiled again with the tool."""
        self._tokens.append(token)
        self._recent_bytes.extend(self._vocabulary.piece(token))
        if named_tools := self._newly_named_tools(bytes(self._recent_bytes)):
            self._named_tools |= named_tools
            self._compile()
        else:
            with limited(_MASK_LIMIT):
                self._matcher.consume_token(token)

    def masks_after(self, drafts: Iterable[int]) -> list[bytes]:
        """Returns the mask that would follow each draft, and leaves the answer where it is.

        It stops before a draft that the grammar forbids, or that would have it compiled again.
        """
        masks = []
        recent_bytes = bytes(self._recent_bytes)
        with limited(_MASK_LIMIT):
            matcher = self._matcher.deep_copy()
            for token in drafts:
                recent_bytes += self._vocabulary.piece(token)
                if self._newly_named_tools(recent_bytes) or not matcher.try_consume_tokens([token]):
                    break
                mask = matcher.compute_bitmask()
                if matcher.is_error():
                    break
                masks.append(mask)
        return masks

    def _newly_named_tools(self, recent_bytes: bytes) -> set[str]:
        named_tools = {name for name, call_start in self._call_start_by_tool.items() if call_start in recent_bytes}
        return named_tools - self._named_tools

    def _validate_strict_tools(self, tool_format: ToolFormat) -> None:
        """Refuses a strict tool that cannot be enforced before the answer begins, rather than once it is named."""
        strict_tools = [tool for tool in self._request.callable_tools if tool.strict]
        cpu_s = min(_COMPILE_S + _COMPILE_S_PER_STRICT_TOOL * len(strict_tools), _MAX_COMPILE_STRICT_TOOLS_S)
        with limited(_compile_limit(cpu_s)):
            for tool in strict_tools:
                grammar = arguments_grammar(tool, tool_format, self._vocabulary.special_token_ids)
                _validate_grammar(grammar, self._vocabulary)

    def _compile(self) -> None:
        """Builds a matcher for the tools named so far, and replays the answer's tokens through it."""
        with limited(_compile_limit(_COMPILE_S + _COMPILE_S_PER_REPLAYED_TOKEN * len(self._tokens))):
            grammar = answer_grammar(
                request=self._request,
                prompt=self._prompt,
                named_tools=self._named_tools,
                special_token_ids=self._vocabulary.special_token_ids,
            )
            self._matcher = LLMatcher(
                self._vocabulary.llguidance_tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS
            )
            self._matcher.consume_tokens(self._tokens)
        self._raise_matcher_error()

    def _raise_matcher_error(self) -> None:
        """Raises the matcher's error, if it has one. llguidance stores its errors instead of raising them."""
        if self._matcher.is_error():
            raise _unenforceable_error(self._matcher.get_error())


def _compile_limit(cpu_s: float) -> Limit:
    return Limit("compiling the schemas", cpu_s=cpu_s, memory_bytes=_COMPILE_BYTES)


@lru_cache(maxsize=512)  # An agent sends the same tools with every request.
def _validate_grammar(grammar: str, vocabulary: Vocabulary) -> None:
    """Raises a `RequestError` if llguidance cannot compile a grammar."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, vocabulary.llguidance_tokenizer)
    if is_error:
        raise _unenforceable_error(messages[0])


def _unenforceable_error(llguidance_message: str) -> RequestError:
    """Returns a refusal with llguidance's reason on one line, without the grammar and the stack that it quotes."""
    cause = re.split(r"\n\s*\d+ \||\n<state>|<backtrace>", llguidance_message)[0]
    one_line = " ".join(cause.split())
    reason = "the schema cannot be enforced"
    return RequestError("bad_request", f"{reason}: {one_line[:_MAX_ERROR_CHARS]}", reason=reason)
