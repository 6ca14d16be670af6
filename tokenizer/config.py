"""Defines the record of what a model's files say about prompts and answers, beyond the vocabulary."""

from msgspec import Struct

from rapidmoe.protocols.api import SamplingOptions


class TokenizerConfig(Struct, frozen=True):
    """Holds a model's chat templates, end tokens and sampling defaults. A bundle stores it as `chat.json`."""

    chat_template: str | None
    template_tokens: dict[str, str]  # These are the variables, such as `bos_token`, that a template can read.
    stop_tokens: list[int]  # An answer ends at any of these.
    tool_template: str | None = None  # If the model has one, it replaces `chat_template` in requests with tools.
    sampling: SamplingOptions = SamplingOptions()  # The publisher's defaults apply where a request is silent.
