"""Tries a stranger's chat template under limits, before a command that has no sandbox of its own runs it."""

import asyncio
import os

from rapidmoe.convert.texts import calibration_sequences
from rapidmoe.coordinator.sandbox import Limit, Sandbox, limited
from rapidmoe.protocols.errors import RapidMoEError, RequestError
from rapidmoe.store.bundle import Bundle
from rapidmoe.tokenizer.tokenizer import Tokenizer

_LIMIT = Limit("preparing the built-in calibration text", cpu_s=30, memory_bytes=1 << 30)


def try_chat_template(bundle: Bundle) -> None:
    """Raises if the bundle's template needs too much time or memory for the chats of the built-in calibration text.

    It forks, so it must be called before torch has started any thread.
    """
    sandbox = Sandbox(bundle.tokenizer())
    try:
        asyncio.run(sandbox.call(_tokenize_built_in_text, bundle.config.max_positions))
    except RequestError as error:
        raise RapidMoEError(
            f"The chat template of {bundle.name} cannot be used: {error}. Give a plain text with --calibration."
        ) from None
    finally:
        sandbox.kill()


def _tokenize_built_in_text(tokenizer: Tokenizer, max_positions: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A thread for each core would take up the limit of memory.
    with limited(_LIMIT):
        calibration_sequences(tokenizer, None, max_positions)
