"""Renders a model's chat template, with the variables and filters that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rapidmoe.protocols.errors import RequestError

THINK = "<think>"
END_THINK = "</think>"

Turn = dict[str, Any]


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self.source = source or ""
        self._special_tokens = special_tokens
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        self._environment.filters["tojson"] = _to_json

    @cached_property
    def variables(self) -> set[str]:
        """Returns the names that the template reads."""
        return {name.name for name in self._syntax.find_all(nodes.Name) if name.ctx == "load"}

    def render(self, turns: Sequence[Turn], reply: bool = True, now: datetime | None = None, **variables: Any) -> str:
        given = {"tools": None, "documents": None, **self._special_tokens, **variables}
        try:
            return self.compiled.render(
                given,
                messages=turns,
                add_generation_prompt=reply,
                strftime_now=(now or datetime.now()).strftime,
                raise_exception=_refuse,
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            cause = str(error)[:500]
            raise RequestError("bad_request", f"the model's chat template refused the messages: {cause}") from None

    @cached_property
    def _syntax(self) -> nodes.Template:
        if not self.source:
            raise RequestError("bad_request", "this model has no chat template; send `prompt` or `tokens`")
        try:
            return self._environment.parse(self.source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise _invalid(error) from None

    @cached_property
    def compiled(self) -> jinja2.Template:
        try:
            return self._environment.from_string(self._syntax)
        except (jinja2.TemplateError, RecursionError) as error:
            raise _invalid(error) from None


class _Generation(Extension):
    """Accepts `{% generation %}`, which marks the assistant's words for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _invalid(error: Exception) -> RequestError:
    return RequestError("bad_request", f"the model's chat template is not valid Jinja: {error}")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, which no chat template expects."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
