"""Writes the grammar of an answer from a request's schema and tools, in llguidance's dialect of Lark.

That dialect adds three forms that appear here: `%json SCHEMA` matches JSON that fits a schema, `<[ID]>` matches one
token by its id, and a `[lazy]` rule ends at its first match.
"""

import json
import re
from collections.abc import Container, Mapping

from llguidance import LLMatcher

from rapidmoe.coordinator.chat import channels
from rapidmoe.coordinator.chat.parser import ReasoningStart
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.schema import KEYWORDS_BY_TYPE, Parameters, Schema
from rapidmoe.coordinator.chat.tag_calls import ArgumentTags
from rapidmoe.coordinator.chat.tool_format import ToolFormat
from rapidmoe.protocols.api import Generate, Tool
from rapidmoe.protocols.errors import RequestError
from rapidmoe.tokenizer.chat_template import END_THINK, THINK

MAX_PROPERTIES = 1000  # llguidance's time grows with the square of an object's optional properties.

# JSON is kept on one line, because a weak model that is allowed white space can write it for ever.
_ONE_LINE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# This stands for the arguments of a tool that has not been named. It is never reached, because naming the tool
# replaces the grammar.
_PLACEHOLDER = '"\\u0000"'
_ANY_TEXT = "/(?s:.*)/"
_LINE_BREAKS = "/\\n{1,3}/?"  # Templates put up to three between the reasoning and what follows.
_CALL_NUMBER = "/[0-9]{1,4}/"
# This finds every `$ref` in JSON text. Its groups are set only for a plain pointer to a definition or a parameter.
_REFERENCE = re.compile(r'"\$ref": (?:"#/(?P<section>\$defs|definitions|properties)/(?P<name>[\w.-]+)["/])?')


def answer_grammar(
    request: Generate, prompt: Prompt, named_tools: Container[str], special_token_ids: Mapping[str, int]
) -> str:
    """Returns the grammar of a whole answer. It spells out the arguments of the `named_tools` only."""
    builder = _GrammarBuilder(special_token_ids)
    if prompt.reasoning == "channels":
        return builder.grammar(start=builder.channel_messages(request, prompt.tool_format, named_tools))
    answer = builder.answer(request, prompt.tool_format, named_tools)
    reasoning = builder.reasoning(prompt.reasoning)
    return builder.grammar(start=f"{reasoning} {answer}")


def arguments_grammar(tool: Tool, tool_format: ToolFormat, special_token_ids: Mapping[str, int]) -> str:
    """Returns a grammar of one tool's arguments alone, by which the tool can be validated."""
    builder = _GrammarBuilder(special_token_ids)
    arguments = builder.arguments(tool, tool_format)
    return builder.grammar(start=f"{arguments} {_PLACEHOLDER}")


class _GrammarBuilder:
    """Collects the rules of one grammar. Every method but `grammar` returns an expression, and may add rules for it."""

    def __init__(self, special_token_ids: Mapping[str, int]) -> None:
        self._special_token_ids = special_token_ids
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        """Returns the grammar's text, with `start` as the expression of its start rule."""
        return "\n".join([f"start: {start}", *self._rules])

    def reasoning(self, start: ReasoningStart) -> str:
        """Matches the reasoning that may come before the answer, and the line breaks around it."""
        if start == "no":
            return ""
        if start == "closed":
            return _LINE_BREAKS
        rest_of_reasoning = f"{self._text_through(END_THINK)} {_LINE_BREAKS}"
        if start == "open":
            return rest_of_reasoning
        opener = _one_of([self._literal(THINK), self._literal(f"\n{THINK}")])
        return f"({opener} {rest_of_reasoning})?"

    def answer(self, request: Generate, tool_format: ToolFormat | None, named_tools: Container[str]) -> str:
        """Matches what follows the reasoning: JSON that fits the request's schema, tool calls, or free text."""
        alternatives = []
        if request.schema is not None and not request.must_call:
            alternatives.append(self._json(request.schema))
        if tool_format:
            calls = self._calls(request, tool_format, named_tools)
            if request.must_call or request.schema is not None:
                opener = _one_of([self._literal(opener) for opener in tool_format.openers])
                alternatives.append(f"{opener} {calls}")
            else:  # Only strict tools constrain this answer, so its text is free until it opens a call.
                alternatives.append(f"{self._text_without(*tool_format.openers)}?")
                alternatives.append(f"{self._text_through(*tool_format.openers)} {calls}")
        return _one_of(alternatives)

    def channel_messages(self, request: Generate, tool_format: ToolFormat | None, named_tools: Container[str]) -> str:
        """Matches a whole answer in the harmony format: perhaps reasoning, and then one call or the final message."""
        alternatives = []
        if tool_format:
            alternatives.append(self._channel_call(request, tool_format, named_tools))
        remark = ""
        if request.schema is not None and not request.must_call:
            channel = self._literal(f"{channels.CHANNEL}final")
            header = f"{channel} {self._json_content_type()}? {self._literal(channels.MESSAGE)}"
            alternatives.append(f"{header} {self._json(request.schema)}")
        elif not request.must_call:  # Only strict tools constrain this answer, so its text is free.
            alternatives.append(f"{self._literal(channels.FINAL_HEADER)} {self._text_without(channels.END)}?")
            remark = f"{self._channel_message('commentary')}?"
        return f"{self._channel_message('analysis')}? {remark} {_one_of(alternatives)}"

    def arguments(self, tool: Tool, tool_format: ToolFormat) -> str:
        """Matches the arguments of one call."""
        schema = {"type": "object"} | (tool.parameters or {})
        if tool_format.tags:
            return self._tagged_arguments(schema, tool_format.tags, strict=bool(tool.strict))
        return self._json(schema, strict=bool(tool.strict), fallback={"type": "object"})

    def _calls(self, request: Generate, tool_format: ToolFormat, named_tools: Container[str]) -> str:
        """Matches what follows an opener: one call, or several if the request allows that."""
        alternatives = []
        for tool in request.callable_tools:
            call_prefix = f" {_CALL_NUMBER} ".join(map(self._literal, tool_format.call_prefix_of(tool.name)))
            alternatives.append(f"{call_prefix} {self._named_arguments(tool, tool_format, named_tools)}")
        call = self._add_rule(f"{_one_of(alternatives)} {self._literal(tool_format.call_suffix)}")
        further_calls = f"({self._literal(tool_format.separator)} {call})*" if request.may_call_several else ""
        prefix = self._literal(tool_format.calls_prefix)
        suffix = self._literal(tool_format.calls_suffix)
        return self._add_rule(f"{prefix} {call} {further_calls} {suffix}")

    def _channel_call(self, request: Generate, tool_format: ToolFormat, named_tools: Container[str]) -> str:
        """Matches a message to a tool, from the end of its role. The recipient may come before or after the channel."""
        commentary = f"{channels.CHANNEL}commentary"
        header_end = self._add_rule(f"{self._json_content_type()}? {self._literal(channels.MESSAGE)}")
        alternatives = []
        for tool in request.callable_tools:
            recipient = f" {channels.RECIPIENT}functions.{tool.name}"
            header = _one_of([self._literal(recipient + commentary), self._literal(commentary + recipient)])
            alternatives.append(f"{header} {header_end} {self._named_arguments(tool, tool_format, named_tools)}")
        return self._add_rule(_one_of(alternatives))

    def _channel_message(self, channel: str) -> str:
        """Matches a message of free text from the end of its role, and the next message's role."""
        header = self._literal(channels.CHANNEL + channel + channels.MESSAGE)
        return f"({header} {self._text_through(channels.END)} {self._literal(channels.ASSISTANT)})"

    def _json_content_type(self) -> str:
        """Matches the end of a header that says that its message is JSON."""
        return _one_of([self._literal(" json"), self._literal(f" {channels.CONSTRAIN}json")])

    def _named_arguments(self, tool: Tool, tool_format: ToolFormat, named_tools: Container[str]) -> str:
        """Matches a call's arguments if the tool is among the `named_tools`, whose names the model has written."""
        return self.arguments(tool, tool_format) if tool.name in named_tools else _PLACEHOLDER

    def _tagged_arguments(self, root: Schema, tags: ArgumentTags, strict: bool) -> str:
        """Matches each of a tool's parameters between its tags, in the schema's order.

        `root` is the schema of all the parameters. With `strict`, a schema that cannot be enforced is refused.
        """
        parameters = Parameters(root)
        if strict and any(subschema.keys() & {"anyOf", "oneOf"} for subschema in parameters.subschemas(root)):
            raise RequestError("bad_request", "a choice of parameters cannot be enforced in this model's tool calls")
        required = parameters.required()
        arguments = []
        for name in parameters.properties:
            argument = self._tagged_argument(name, parameters, root, tags=tags, strict=strict)
            argument = f"({argument} {self._literal(tags.line_break)})"
            arguments.append(argument if name in required else f"{argument}?")
        if tags.no_arguments and not required:
            blank = self._literal(tags.no_arguments)
            return _one_of([" ".join(arguments), blank]) if arguments else f"({blank})?"
        return " ".join(arguments)

    def _tagged_argument(
        self, name: str, parameters: Parameters, root: Schema, *, tags: ArgumentTags, strict: bool
    ) -> str:
        """Matches one argument from its opener to its closer. A string has no quotes there, and so is not JSON."""
        schema = parameters.properties[name]
        allowed = parameters.allowed_values(name)

        def opener(is_string: bool) -> str:
            return self._literal(tags.opener_of(name, is_string))

        def as_json(json_schema: object) -> str:
            value = self._json(_standalone_schema(json_schema, root), strict)
            return f"{opener(is_string=False)} {value} {self._literal(tags.closer)}"

        def as_free_text() -> str:
            return f"{opener(is_string=True)} {self._text_through(tags.closer)}"

        if allowed is None and tags.marks_strings:
            return _one_of([as_free_text(), as_json(schema)])
        if allowed is None or "string" not in allowed.all_types:
            return as_json(schema)

        if "string" in allowed.types:
            keywords = {keyword for subschema in parameters.subschemas(schema) for keyword in subschema}
            unenforceable = KEYWORDS_BY_TYPE["string"] & keywords
            if strict and unenforceable:
                message = f"`{min(unenforceable)}` cannot be enforced in this model's tool calls"
                raise RequestError("bad_request", message)
            if not tags.marks_strings:  # Then the text of any other value is a string too.
                return as_free_text()

        # Beside any string, or those in an `enum` or a `const`, all values of some other types may be allowed.
        alternatives = [as_free_text()] if "string" in allowed.types else []
        for text in allowed.unquoted_literals:
            alternatives.append(f"{opener(is_string=text in allowed)} {self._literal(text + tags.closer)}")
        if other_types := allowed.types - {"string"}:
            alternatives.append(as_json({"allOf": [schema, {"type": sorted(other_types)}]}))
        return _one_of(alternatives)

    def _json(self, schema: Schema, strict: bool = True, fallback: Schema | None = None) -> str:
        """Matches JSON that fits a schema.

        Unless `strict`, keywords that cannot be enforced are skipped. If the schema still does not compile, `fallback`
        replaces it, or else any JSON is allowed.
        """
        options = _ONE_LINE_OPTIONS | {"lenient": not strict}
        expression = f"%json {_schema_text(schema | {'x-guidance': options})}"
        too_many_properties = _most_properties(schema) > MAX_PROPERTIES
        if strict and too_many_properties:
            raise RequestError("bad_request", f"an object in a schema may have {MAX_PROPERTIES} properties at most")
        if not strict and (too_many_properties or not _compiles(expression)):
            return self._json(fallback or {})
        return self._add_rule(expression)

    def _literal(self, text: str) -> str:
        """Matches exactly this text, with the special tokens in it named by their ids."""
        expressions = []
        for piece in self._split_at_special_tokens(text):
            if piece in self._special_token_ids:
                expressions.append(f"<[{self._special_token_ids[piece]}]>")
            elif piece:
                expressions.append(_quoted(piece))
        return " ".join(expressions)

    def _text_without(self, *markers: str, ending: str = "") -> str:
        """Matches any text that is not empty, contains none of the markers, and ends with `ending`."""
        any_marker = _one_of([_quoted(marker) for marker in markers])
        text = f"({_ANY_TEXT} {_quoted(ending)})" if ending else "/(?s:.+)/"
        terminal = f"T{len(self._rules)}"  # Only a terminal, whose name is in capitals, may use `&` and `~`.
        self._rules.append(f"{terminal}: {text} & ~({_ANY_TEXT} {any_marker} {_ANY_TEXT})")
        return terminal

    def _text_through(self, *markers: str) -> str:
        """Matches any text up to the end of the first marker.

        The marker may be or contain a special token, or be spelled out by ordinary ones. The parser accepts either.
        """
        any_marker = _one_of([_quoted(marker) for marker in markers])
        alternatives = [self._add_rule(f"{_ANY_TEXT} {any_marker}", attributes="[lazy]")]
        for marker in markers:
            head, *rest = self._split_at_special_tokens(marker)
            if rest and head:
                # The lexer never gives back what the text has taken, so the marker's start has to be part of the text.
                alternatives.append(f"{self._text_without(*markers, ending=head)} {self._literal(''.join(rest))}")
            elif rest:
                alternatives.append(f"{self._text_without(*markers)}? {self._literal(marker)}")
        return _one_of(alternatives)

    def _split_at_special_tokens(self, text: str) -> list[str]:
        """Returns plain text, which may be empty, and special tokens in turn. The first piece is plain text."""
        special_tokens = sorted((token for token in self._special_token_ids if token in text), key=len, reverse=True)
        if not special_tokens:
            return [text]
        return re.split(f"({'|'.join(map(re.escape, special_tokens))})", text)

    def _add_rule(self, expression: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name. `attributes`, such as `[lazy]`, are written after that name."""
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name


def _one_of(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


def _quoted(text: str) -> str:
    """Returns text as a string literal of Lark, which has JSON's syntax."""
    return json.dumps(text, ensure_ascii=False)


def _compiles(expression: str) -> bool:
    is_error, _ = LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
    return not is_error


def _most_properties(schema: object) -> int:
    """Returns the largest number of properties that any object within a schema declares."""
    if isinstance(schema, list):
        return max(map(_most_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    properties = schema.get("properties")
    own_count = len(properties) if isinstance(properties, dict) else 0
    return max([own_count, *map(_most_properties, schema.values())])


def _standalone_schema(schema: object, root: Schema) -> Schema:
    """Returns a parameter's schema in a form that compiles apart from `root`, the schema of its tool.

    The parts of the root that it refers to are copied under `$defs/root`, and every pointer is redirected there.
    """
    if not isinstance(schema, dict):
        return {}
    if '"$ref"' not in _schema_text(schema):
        return schema
    text = _schema_text(schema | {"$defs": {"root": _reachable_parts(schema, root)}})
    redirected: Schema = json.loads(re.sub(r'"\$ref": "#(?=[/"])', r"\g<0>/$defs/root", text))
    return redirected


def _reachable_parts(schema: Schema, root: Schema) -> Schema:
    """Returns the root without the definitions that a parameter's schema cannot reach.

    A whole copy for each parameter would make the grammar grow with the square of the tool's size.
    """
    reachable: dict[str, Schema] = {}
    pending = [schema]
    while pending:
        for section, name in _REFERENCE.findall(_schema_text(pending.pop())):
            if not section or not isinstance(root.get(section), dict) or name not in root[section]:
                return root  # Any other kind of reference may lead anywhere in the root.
            reachable_in_section = reachable.setdefault(section, {})
            if name not in reachable_in_section:
                reachable_in_section[name] = root[section][name]
                pending.append(root[section][name])
    return reachable


def _schema_text(schema: Schema) -> str:
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError("bad_request", f"a schema must be plain JSON: {error}") from None
