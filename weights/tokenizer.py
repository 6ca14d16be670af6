"""A model's tokenizer and chat template."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct
from tokenizers.processors import TemplateProcessing

from rapidmoe.protocols.api import Message
from rapidmoe.protocols.errors import RequestError

_MARKER = re.compile(r"<[|｜].+[|｜]>")  # DeepSeek does not flag its role markers as special


class TokenizerConfig(Struct, frozen=True):
    chat_template: str | None
    template_tokens: dict[str, str]  # `bos_token` and the like, which templates refer to
    stop_tokens: list[int]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no chat template expects."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def open_with(native: tokenizers.Tokenizer, bos: str) -> tokenizers.Tokenizer:
    """Makes it put `bos` before a raw prompt."""
    native.post_processor = TemplateProcessing(
        single=["bos", "$A"], special_tokens=[{"id": "bos", "ids": [native.token_to_id(bos)], "tokens": [bos]}]
    )
    return native


class Tokenizer:
    def __init__(self, definition: str, config: TokenizerConfig) -> None:
        self.definition = definition
        self.config = config
        self.native = self._load()
        added = self.native.get_added_tokens_decoder()
        self._controls: dict[str, int] = {
            token.content: index for index, token in added.items() if token.special or _MARKER.fullmatch(token.content)
        }
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile("(" + ("|".join(map(re.escape, spellings)) or "(?!)") + ")")

    def encode(self, text: str) -> list[int]:
        """A raw prompt: control tokens may be spelled out, and BOS is added if the model takes one."""
        return _encode(self.native, text, framed=True)

    def decode(self, tokens: list[int]) -> str:
        text: str = self.native.decode(tokens, skip_special_tokens=True)
        return text

    def encode_chat(self, messages: Sequence[Message], reply: bool = True, now: datetime | None = None) -> list[int]:
        """Only the template makes control tokens: their spellings inside a message stay text."""
        if not any(self._control_pattern.search(message.content) for message in messages):
            return _encode(self.native, self._render(messages, reply, now))
        mark = secrets.token_hex(8)
        hidden = [
            Message(m.role, self._control_pattern.sub(lambda s: f"{mark}{self._controls[s[0]]};", m.content))
            for m in messages
        ]
        tokens = []
        for place, piece in enumerate(self._control_pattern.split(self._render(hidden, reply, now))):
            if place % 2:
                tokens.append(self._controls[piece])
            else:
                text = re.sub(rf"{mark}(\d+);", lambda found: str(self.native.id_to_token(int(found[1]))), piece)
                tokens += _encode(self._literal, text)
        return tokens

    def _render(self, messages: Sequence[Message], reply: bool, now: datetime | None) -> str:
        try:
            return self._template.render(
                messages=[{"role": message.role, "content": message.content} for message in messages],
                add_generation_prompt=reply,
                strftime_now=(now or datetime.now()).strftime,
                raise_exception=_refuse,
                **self.config.template_tokens,
            )
        except jinja2.TemplateError as error:
            raise RequestError("bad_request", f"the model's chat template refused the messages: {error}") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.config.chat_template is None:
            raise RequestError("bad_request", "this model has no chat template; send `prompt` or `tokens`")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self.config.chat_template)

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = self._load()
        literal.add_special_tokens(list(self._controls))
        literal.encode_special_tokens = True
        return literal

    def _load(self) -> tokenizers.Tokenizer:
        native = tokenizers.Tokenizer.from_str(self.definition)
        native.no_truncation()
        native.no_padding()
        return native


def _encode(native: tokenizers.Tokenizer, text: str, framed: bool = False) -> list[int]:
    # Only the batch methods release the GIL.
    tokens: list[int] = native.encode_batch_fast([text], add_special_tokens=framed)[0].ids
    return tokens
