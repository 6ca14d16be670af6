"""What a model's files say about prompts and answers, beyond the vocabulary. A bundle keeps it in `chat.json`."""

from msgspec import Struct

from rapidmoe.protocols.api import SamplingOptions


class TokenizerConfig(Struct, frozen=True):
    chat_template: str | None
    template_tokens: dict[str, str]  # Templates refer to `bos_token` and the like.
    stop_tokens: list[int]
    tool_template: str | None = None  # If the model has one, it replaces `chat_template` in requests with tools.
    sampling: SamplingOptions = SamplingOptions()  # The publisher's defaults apply where a request is silent.
