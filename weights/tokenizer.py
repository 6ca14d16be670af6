"""A model's tokenizer and chat template."""

import json
import re
import secrets
from collections.abc import Container, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers.processors import TemplateProcessing

from rapidmoe.protocols.api import Message
from rapidmoe.protocols.errors import RequestError
from rapidmoe.weights.tokenizer_config import TokenizerConfig

_MARKER = re.compile(r"<[|｜].+[|｜]>")  # DeepSeek does not flag its role markers as special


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
        self._special = {index: token.content for index, token in added.items() if token.special}
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile("(" + ("|".join(map(re.escape, spellings)) or "(?!)") + ")")
        self._mark = secrets.token_hex(8)

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """A raw prompt: control tokens may be spelled out. If `framed`, BOS is added if the model takes one."""
        return _encode(self.native, text, framed)

    def decode(self, tokens: list[int], keep: Container[str] = ()) -> str:
        """Without special tokens, except those spelled as in `keep`."""
        shown = [token for token in tokens if token not in self._special or self._special[token] in keep]
        text: str = self.native.decode(shown, skip_special_tokens=False)
        return text

    def encode_chat(self, messages: Sequence[Message], reply: bool = True, now: datetime | None = None) -> list[int]:
        """Of plain messages, without tools or reasoning."""
        turns = [{"role": message.role, "content": self.disguise(message.content)} for message in messages]
        return self.encode_rendered(self.render(turns, reply, now))

    def disguise(self, value: Any) -> Any:
        """Hides the spellings of control tokens in any JSON value, so that `encode_rendered` keeps them as text."""
        if isinstance(value, str):
            return self._control_pattern.sub(lambda found: f"{self._mark}{self._controls[found[0]]};", value)
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        return list(map(self.disguise, value)) if isinstance(value, list) else value

    def render(
        self, messages: Sequence[dict[str, Any]], reply: bool = True, now: datetime | None = None, **variables: Any
    ) -> str:
        try:
            return self._template.render(
                messages=messages,
                add_generation_prompt=reply,
                strftime_now=(now or datetime.now()).strftime,
                raise_exception=_refuse,
                **self.config.template_tokens,
                **variables,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError("bad_request", f"the model's chat template refused the messages: {error}") from None

    def encode_rendered(self, text: str) -> list[int]:
        if self._mark not in text:
            return _encode(self.native, text)
        tokens = []
        for place, piece in enumerate(self._control_pattern.split(text)):
            if place % 2:
                tokens.append(self._controls[piece])
            else:
                plain = re.sub(rf"{self._mark}(\d+);", lambda found: str(self.native.id_to_token(int(found[1]))), piece)
                tokens += _encode(self._literal, plain)
        return tokens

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
