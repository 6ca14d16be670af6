"""A model's tokenizer, which keeps what users wrote apart from the control tokens that a chat template adds."""

import re
import secrets
from collections.abc import Container, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from rapidmoe.protocols.api import Message
from rapidmoe.tokenizer.chat_template import END_THINK, THINK, ChatTemplate
from rapidmoe.tokenizer.config import TokenizerConfig

# Publishers often leave control tokens unflagged, so that decoding shows them. These patterns find them all the same.
_ROLE_MARKER = re.compile(r"<[|｜].+[|｜]>")
_MARKUP = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")
# Templates search messages for these, whether or not they are tokens.
_TAGS = (THINK, END_THINK, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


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
        self.chat_template = ChatTemplate(config.chat_template, config.template_tokens)
        self.tool_template = self.chat_template
        if config.tool_template:
            self.tool_template = ChatTemplate(config.tool_template, config.template_tokens)
        added = self.native.get_added_tokens_decoder()
        self._special = {index: token.content for index, token in added.items() if token.special}
        self._controls = {index: token for index, token in added.items() if self._is_control(token)}
        # No client can guess the mark, so none can write a disguise or an alias.
        self._mark = secrets.token_hex(8)
        self._spellings = sorted({*_TAGS, *(token.content for token in self._controls.values())}, key=len, reverse=True)
        self._spelling_pattern = re.compile("|".join(map(re.escape, self._spellings)))
        self._disguises = {spelling: f"{self._mark}{place};" for place, spelling in enumerate(self._spellings)}
        self._aliases = {token.content: f"<{self._mark}:{index}>" for index, token in self._controls.items()}

    def encode(self, text: str, framed: bool = True) -> list[int]:
        """A raw prompt: control tokens may be spelled out. If `framed`, BOS is added if the model takes one."""
        return _encode(self.native, text, framed)

    def decode(self, tokens: list[int], keep: Container[str] = ()) -> str:
        """Without special tokens, except those spelled as in `keep`."""
        shown = [token for token in tokens if token not in self._special or self._special[token] in keep]
        text: str = self.native.decode(shown, skip_special_tokens=False)
        return text

    def spellings_in(self, text: str) -> set[str]:
        """Returns the control tokens and tags that a text spells."""
        return set(self._spelling_pattern.findall(text))

    def encode_chat(self, messages: Sequence[Message], reply: bool = True, now: datetime | None = None) -> list[int]:
        """Of plain messages, without tools or reasoning."""
        turns = [{"role": message.role, "content": self.disguise(message.content)} for message in messages]
        return self.encode_rendered(self.chat_template.render(turns, reply, now))

    def disguise(self, value: Any) -> Any:
        """Hides control tokens and tags in any JSON value from the template. `encode_rendered` keeps them as text."""
        if isinstance(value, str):
            return self._spelling_pattern.sub(lambda found: self._disguises[found[0]], value)
        if isinstance(value, dict):
            return {self._disguise_key(key): self.disguise(item) for key, item in value.items()}
        return list(map(self.disguise, value)) if isinstance(value, list) else value

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a template's output, in one piece, since a tokenizer may treat the start of a text differently."""
        if self._mark not in text:
            return _encode(self.native, text)
        text = self._spelling_pattern.sub(lambda found: self._aliases.get(found[0], found[0]), text)
        text = re.sub(rf"{self._mark}(\d+);", lambda found: self._spellings[int(found[1])], text)
        text = text.replace(f"{self._mark};", "")
        aliased, original_ids = self.aliased
        return [original_ids.get(token, token) for token in _encode(aliased, text)]

    @cached_property
    def aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Returns a copy that knows each control token only by its alias, and the id that each alias stands for."""
        aliased = self._load()
        aliased.add_special_tokens([token.content for token in self._controls.values()])
        aliased.encode_special_tokens = True
        aliases = {
            index: AddedToken(
                self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for index, token in self._controls.items()
        }
        aliased.add_tokens(list(aliases.values()))
        alias_ids = {token.content: index for index, token in aliased.get_added_tokens_decoder().items()}
        return aliased, {alias_ids[alias.content]: index for index, alias in aliases.items()}

    def _disguise_key(self, key: object) -> Any:
        """Qwen3-Coder's template writes a schema's keys as `<KEY>` and `</KEY>`, which could complete a spelling."""
        disguised = self.disguise(key)
        if self._spelling_pattern.search(f"<{disguised}></{disguised}>"):
            return f"{self._mark};{disguised}{self._mark};"
        return disguised

    def _is_control(self, token: AddedToken) -> bool:
        spelling = token.content
        if token.special or spelling in _TAGS or _ROLE_MARKER.fullmatch(spelling):
            return True
        in_template = spelling in self.chat_template.source or spelling in self.tool_template.source
        return in_template and _MARKUP.fullmatch(spelling) is not None

    def _load(self) -> tokenizers.Tokenizer:
        native = tokenizers.Tokenizer.from_str(self.definition)
        native.no_truncation()
        native.no_padding()
        return native


def _encode(native: tokenizers.Tokenizer, text: str, framed: bool = False) -> list[int]:
    # This method spares the time and memory of each token's offsets.
    tokens: list[int] = native.encode_batch_fast([text], add_special_tokens=framed)[0].ids
    return tokens
