"""Writes what an answer may be, from a request's schema and tools, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Container
from typing import Any

from llguidance import LLMatcher

from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.schema import KEYWORDS_BY_TYPE, Parameters
from rapidmoe.coordinator.chat.tools import ToolFormat
from rapidmoe.protocols.api import Generate, Tool
from rapidmoe.protocols.errors import RequestError
from rapidmoe.tokenizer.chat_template import END_THINK, THINK

MAX_PROPERTIES = 1000  # llguidance's time grows with the square of an object's optional properties.

# Given free white space, a weak model can write it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLACEHOLDER = '"\\u0000"'  # It stands for the arguments of a tool that has not been named, and so is never reached.
# This finds every `$ref` in JSON. If it is a plain pointer to a definition or a parameter, it has two groups.
_REFERENCE = re.compile(r'"\$ref": (?:"#/(\$defs|definitions|properties)/([\w.-]+)["/])?')


class GrammarWriter:
    """Writes one grammar. Each private method returns an expression."""

    def __init__(self, whole: dict[str, int]) -> None:
        self._whole = whole
        self._rules: list[str] = []

    def arguments_grammar(self, format: ToolFormat, tool: Tool) -> str:
        """Returns a grammar of one tool's arguments alone."""
        start = f"start: {self._arguments(format, tool)} {_PLACEHOLDER}"
        return "\n".join([start, *self._rules])

    def grammar(self, request: Generate, prompt: Prompt, named_tools: Container[str]) -> str:
        """Returns the grammar of a whole answer, with the arguments of the `named_tools` only."""
        answers = [] if request.schema is None or request.must_call else [self._json(request.schema)]
        openers = prompt.format.openers if prompt.format else ()
        if prompt.format:
            calls = self._calls(prompt.format, request, named_tools)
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

    def _calls(self, format: ToolFormat, request: Generate, named_tools: Container[str]) -> str:
        """What follows an opener."""
        options = []
        for tool in request.callable_tools:
            arguments = self._arguments(format, tool) if tool.name in named_tools else _PLACEHOLDER
            options.append(f"{self._text(format.head % tool.name)} {arguments}")
        call = self._rule(f"({' | '.join(options)}) {self._text(format.tail)}")
        more = f"({self._text(format.between)} {call})*" if request.may_call_several else ""
        return self._rule(f"{self._text(format.lead)} {call} {more} {self._text(format.end)}")

    def _arguments(self, format: ToolFormat, tool: Tool) -> str:
        schema = {"type": "object"} | (tool.parameters or {})
        if format.tagged:
            return self._tags(schema, bool(tool.strict))
        return self._json(schema, bool(tool.strict), otherwise={"type": "object"})

    def _tags(self, root: dict[str, Any], strict: bool) -> str:
        parameters = Parameters(root)
        if strict and any(part.keys() & {"anyOf", "oneOf"} for part in parameters.parts(root)):
            raise RequestError("bad_request", "a choice of parameters cannot be enforced in this model's tool calls")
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
            elif allowed and "string" in allowed.all_types:  # Strings stand bare, so these are not written as JSON.
                options = [self._text(spelling + closer) for spelling in allowed.bare_literals]
                if allowed.types:
                    others = _standalone({"allOf": [schema, {"type": sorted(allowed.types)}]}, root)
                    options.append(f"{self._json(others, strict, {})} {self._text(closer)}")
                value = f"({' | '.join(options)})"
            else:
                value = f"{self._json(_standalone(schema, root), strict, {})} {self._text(closer)}"
            opener = self._text(f"<parameter={name}>\n")
            tags.append(f"({opener} {value})" if name in required else f"({opener} {value})?")
        return " ".join(tags)

    def _json(self, schema: dict[str, Any], strict: bool = True, otherwise: dict[str, Any] | None = None) -> str:
        """Unless `strict`, keywords that cannot be enforced are skipped, and if need be the whole schema is."""
        options = _ONE_LINE | {"lenient": not strict}
        text = _dumped(schema | {"x-guidance": options})
        too_wide = _most_properties(schema) > MAX_PROPERTIES
        if strict and too_wide:
            raise RequestError("bad_request", f"an object in a schema may have {MAX_PROPERTIES} properties at most")
        if not strict and (too_wide or LLMatcher.validate_grammar_with_warnings(f"start: %json {text}")[0]):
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


def _most_properties(schema: object) -> int:
    if isinstance(schema, list):
        return max(map(_most_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    own = schema.get("properties")
    return max([len(own) if isinstance(own, dict) else 0, *map(_most_properties, schema.values())])


def _standalone(schema: object, root: dict[str, Any]) -> dict[str, Any]:
    """Returns a parameter's schema together with the parts of the tool's schema that it refers to."""
    if not isinstance(schema, dict):
        return {}
    if '"$ref"' not in _dumped(schema):
        return schema
    text = _dumped(schema | {"$defs": {"root": _referenced_parts(schema, root)}})
    moved: dict[str, Any] = json.loads(re.sub(r'"\$ref": "#(?=[/"])', r"\g<0>/$defs/root", text))
    return moved


def _referenced_parts(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Returns the root without what the schema cannot reach, so that a grammar does not grow as its square."""
    kept: dict[str, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        for section, name in _REFERENCE.findall(_dumped(pending.pop())):
            if not section or not isinstance(root.get(section), dict) or name not in root[section]:
                return root  # Any other reference may lead anywhere in it.
            if name not in kept.setdefault(section, {}):
                kept[section][name] = root[section][name]
                pending.append(root[section][name])
    return kept


def _dumped(schema: dict[str, Any]) -> str:
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError("bad_request", f"a schema must be plain JSON: {error}") from None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
