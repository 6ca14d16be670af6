"""Holds an answer to a JSON schema or to the tools' parameters, with llguidance."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.schema import KEYWORDS_BY_TYPE, Parameters
from rapidmoe.coordinator.chat.tools import ToolFormat
from rapidmoe.coordinator.sandbox import Limit, limited
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.errors import RequestError
from rapidmoe.weights.chat_template import END_THINK, THINK
from rapidmoe.weights.tokenizer import Tokenizer

# Given free white space, a weak model can write it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMPILING = Limit("compiling the schemas", cpu_s=1.2, memory_bytes=128 << 20)
_MASKING = Limit("holding a token to the schemas", cpu_s=0.5, memory_bytes=160 << 20)


class Vocabulary:
    """The tokenizer as llguidance sees it. A model whose tokenizer it cannot read is served without."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size
        with suppress(RequestError):
            _ = self.whole  # It is built now, while the workers load, and all sandboxes share it.

    @cached_property
    def guide(self) -> LLTokenizer:
        size = max(self.size, self.tokenizer.native.get_vocab_size())
        try:
            return LLTokenizer(self.tokenizer.definition, size, self.tokenizer.config.stop_tokens or None)
        except ValueError as error:
            raise RequestError("bad_request", f"this model's tokenizer allows no schema or logprobs: {error}") from None

    def piece(self, token: int) -> bytes:
        """llguidance marks special tokens with the byte 0xFF, and so gives nothing for that byte's own token."""
        piece: bytes = self.guide.decode_bytes([token])
        return b"\xff" if not piece and self.tokenizer.decode([token]) == "\ufffd" else piece

    @cached_property
    def whole(self) -> dict[str, int]:
        """The tokens that a grammar must name by number, since no text in it matches them."""
        added = self.tokenizer.native.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if self.guide.is_special_token(index)}


class Constraint:
    def __init__(self, vocabulary: Vocabulary, request: Generate, prompt: Prompt) -> None:
        if not vocabulary.tokenizer.config.stop_tokens:
            raise RequestError("bad_request", "this model has no end token, so its answer cannot be held to a schema")
        with limited(_COMPILING):
            try:
                grammar = _Writer(vocabulary.whole).grammar(request, prompt)
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError("bad_request", f"a schema must be plain JSON: {error}") from None
            self._matcher = LLMatcher(vocabulary.guide, grammar, log_level=0)
        self._check()

    def allowed(self) -> bytes:
        """Returns the mask of the tokens that may come next (see `Draw`)."""
        with limited(_MASKING):
            mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        with limited(_MASKING):
            self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = re.split(r"\n\s*\d+ \||\n<state>", self._matcher.get_error())[0]  # what follows quotes our grammar
            raise RequestError("bad_request", f"the schema cannot be enforced: {' '.join(cause.split())[:500]}")


class _Writer:
    """Of llguidance's dialect of Lark. Each method returns an expression."""

    def __init__(self, whole: dict[str, int]) -> None:
        self._whole = whole
        self._rules: list[str] = []

    def grammar(self, request: Generate, prompt: Prompt) -> str:
        answers = [] if request.schema is None or request.must_call else [self._json(request.schema)]
        openers = prompt.format.openers if prompt.format else ()
        if prompt.format:
            calls = self._calls(prompt.format, request)
            if request.must_call or request.schema is not None:
                answers.append(f"({' | '.join(map(self._text, openers))}) {calls}")
            else:
                answers += [f"{self._free(*openers)}?", f"{self._until(*openers)} {calls}"]
        reasoning = ""
        if prompt.reasoning != "no":
            reasoning = f"{self._until(END_THINK)} /\\n{{1,2}}/?"
        if prompt.reasoning == "maybe":
            reasoning = f"({self._text(THINK)} {reasoning})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *self._rules])

    def _calls(self, format: ToolFormat, request: Generate) -> str:
        """What follows an opener."""
        options = []
        for tool in request.callable_tools:
            schema = {"type": "object"} | (tool.parameters or {})
            strict = bool(tool.strict)
            arguments = self._tags(schema, strict) if format.tagged else self._json(schema, strict, {"type": "object"})
            options.append(f"{self._text(format.head % tool.name)} {arguments}")
        call = self._rule(f"({' | '.join(options)}) {self._text(format.tail)}")
        more = f"({self._text(format.between)} {call})*" * request.may_call_several
        return self._rule(f"{self._text(format.lead)} {call} {more} {self._text(format.end)}")

    def _tags(self, root: dict[str, Any], strict: bool) -> str:
        parameters = Parameters(root)
        required = parameters.required()
        closer = "\n</parameter>\n"
        tags = []
        for name, schema in parameters.properties.items():
            allowed = parameters.values(name)
            keywords = {keyword for part in parameters.parts(schema) for keyword in part}
            if allowed and "string" in allowed.types:
                if strict and (unenforced := KEYWORDS_BY_TYPE["string"] & keywords):
                    raise RequestError(
                        "bad_request", f"`{min(unenforced)}` cannot be enforced in this model's tool calls"
                    )
                value = self._until(closer)
            elif allowed and allowed.has_string_literal:  # A string stands bare, so these are not written as JSON.
                options = [self._text(spelling + closer) for spelling in allowed.bare_literals]
                if allowed.types:
                    kinds = [_numeric_type(parameters, schema) if kind == "number" else kind for kind in allowed.types]
                    options.append(f"{self._json({'type': sorted(kinds)})} {self._text(closer)}")
                value = f"({' | '.join(options)})"
            else:
                value = f"{self._json(_standalone(schema, root), strict, {})} {self._text(closer)}"
            opener = self._text(f"<parameter={name}>\n")
            tags.append(f"({opener} {value})" if name in required else f"({opener} {value})?")
        return " ".join(tags)

    def _json(self, schema: dict[str, Any], strict: bool = True, otherwise: dict[str, Any] | None = None) -> str:
        """Unless `strict`, keywords that cannot be enforced are skipped, and if need be the whole schema is."""
        options = _ONE_LINE | {"lenient": not strict}
        text = json.dumps(schema | {"x-guidance": options}, allow_nan=False)
        if not strict and LLMatcher.validate_grammar_with_warnings(f"start: %json {text}")[0]:
            return self._json(otherwise or {})
        return self._rule(f"%json {text}")

    def _text(self, text: str) -> str:
        present = sorted((spelling for spelling in self._whole if spelling in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return " ".join(f"<[{self._whole[p]}]>" if p in self._whole else _quoted(p) for p in pieces if p)

    def _free(self, *markers: str) -> str:
        """Any text that spells none of them."""
        anything, name = "/(?s:.*)/", f"T{len(self._rules)}"
        self._rules.append(f"{name}: /(?s:.+)/ & ~({anything} ({' | '.join(map(_quoted, markers))}) {anything})")
        return name

    def _until(self, *markers: str) -> str:
        """Any text, through the first of them: as one token, or spelled out, since the parser takes either."""
        spelled = self._rule(f"/(?s:.*)/ ({' | '.join(map(_quoted, markers))})", "[lazy]")
        tokens = [f"{self._free(*markers)}? {self._text(marker)}" for marker in markers if marker in self._whole]
        return f"({' | '.join([spelled, *tokens])})"

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{attributes}: {body}")
        return f"r{len(self._rules) - 1}"


def _standalone(schema: object, root: dict[str, Any]) -> dict[str, Any]:
    """Returns a parameter's schema together with the definitions that it may refer to."""
    if not isinstance(schema, dict):
        return {}
    if '"$ref"' not in json.dumps(schema):
        return schema
    return {key: root[key] for key in ("$defs", "definitions") if key in root} | schema


def _numeric_type(parameters: Parameters, schema: object) -> str:
    names = json.dumps([part.get("type") for part in parameters.parts(schema)])
    return "integer" if '"integer"' in names else "number"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
