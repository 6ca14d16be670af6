"""Reads the texts for calibration and evaluation, and cuts them into token sequences.

A bundle records the digest of its calibration sequences, and an interrupted conversion resumes only if it gets the same
ones. So the way in which a text is cut must not change.
"""

import hashlib
import logging
import tomllib
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from rapidmoe.protocols.api import Message
from rapidmoe.protocols.errors import RapidMoEError, RequestError
from rapidmoe.protocols.text import read_text
from rapidmoe.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

WINDOW_TOKENS = 512
MIN_WINDOW_TOKENS = 16
MIN_TOKENS = 256
MAX_TOKENS = 32768  # The hidden states of all calibration tokens stay in memory.

# A long file is thinned out before it is tokenized. This many characters are kept for each token that is needed.
_CHARACTERS_PER_TOKEN = 32
_MAX_CALIBRATION_CHARACTERS = _CHARACTERS_PER_TOKEN * MAX_TOKENS
_EVALUATION_CHARACTERS = 4 << 20
_EXCERPTS = 256

# Some templates print the date, and a conversion must resume on another day.
_TEMPLATE_DATE = datetime(2025, 3, 14)


def calibration_sequences(tokenizer: Tokenizer, path: Path | None, max_positions: int) -> list[list[int]]:
    """Cuts a file, or the built-in documents if `path` is None, into sequences of up to `WINDOW_TOKENS` tokens.

    Each sequence opens as a prompt does and starts a context of its own, because the strongest neurons fire only on a
    sequence's first tokens.
    """
    if path is None:
        documents = [_encode_document(tokenizer, document) for document in _built_in_documents()]
    else:
        documents = [tokenizer.encode(read_excerpts(path, _MAX_CALIBRATION_CHARACTERS))]
    opening = tokenizer.encode("")  # This is BOS, if the model takes one.
    body_tokens = max(min(WINDOW_TOKENS, max_positions) - len(opening), 1)
    sequences = []
    for document in documents:
        has_opening = document[: len(opening)] == opening
        body = document[len(opening) :] if has_opening else document
        for start in range(0, len(body), body_tokens):
            sequences.append(opening + body[start : start + body_tokens])

    total_tokens = sum(len(sequence) for sequence in sequences)
    if total_tokens < MIN_TOKENS:
        raise RapidMoEError(
            f"{path} has {total_tokens} tokens. Calibration needs {MIN_TOKENS}, and works best from 12,000."
        )
    if total_tokens > MAX_TOKENS:
        log.warning("Calibrating on about %s tokens, taken evenly from the text.", f"{MAX_TOKENS:,}")
        return pick_evenly(sequences, len(sequences) * MAX_TOKENS // total_tokens)
    return sequences


def evaluation_windows(tokenizer: Tokenizer, path: Path, count: int, window_tokens: int) -> list[list[int]]:
    """Cuts up to `count` windows from a file. They are equally long and evenly spaced, and they do not overlap.

    Each window opens as a prompt does, with BOS if the model takes one.
    """
    opening = tokenizer.encode("")
    max_characters = max(_EVALUATION_CHARACTERS, _CHARACTERS_PER_TOKEN * count * window_tokens)
    tokens = tokenizer.encode(read_excerpts(path, max_characters))[len(opening) :]
    if len(tokens) < MIN_WINDOW_TOKENS:
        raise RapidMoEError(
            f"{path} has {len(tokens)} tokens. An evaluation needs {MIN_WINDOW_TOKENS}, and is steady from 8,000."
        )
    body_tokens = min(window_tokens - len(opening), len(tokens))
    if len(tokens) // body_tokens < count:
        count = len(tokens) // body_tokens
        log.info("%s is long enough for only %d of the windows.", path, count)
    stride = (len(tokens) - body_tokens) // max(count - 1, 1)
    starts = [window * stride for window in range(count)]
    return [opening + tokens[start : start + body_tokens] for start in starts]


def digest(sequences: list[list[int]]) -> str:
    """Returns the SHA-256 by which a bundle remembers the tokens that it was calibrated on."""
    return hashlib.sha256(repr(sequences).encode()).hexdigest()


def pick_evenly(sequences: list[list[int]], max_count: int) -> list[list[int]]:
    """Picks up to `max_count` of the sequences, evenly spaced from the first to the last."""
    count = min(max_count, len(sequences))
    indices = np.linspace(0, len(sequences) - 1, count).astype(int)
    return [sequences[index] for index in indices]


def read_excerpts(path: Path, max_characters: int) -> str:
    """Returns the file's text or, if that is too long, excerpts taken evenly from it."""
    text = read_text(path)
    if len(text) <= max_characters:
        return text
    excerpt_characters = max_characters // _EXCERPTS
    starts = range(0, len(text), len(text) // _EXCERPTS)
    return "\n".join(text[start : start + excerpt_characters] for start in starts)


def sample_text(path: Path | None) -> str:
    """Returns plain text to cut prompts from: a file's, or that of the built-in documents if `path` is None."""
    if path is not None:
        return read_excerpts(path, _MAX_CALIBRATION_CHARACTERS)
    texts = [document.get("text") or "\n\n".join(document["chat"]) for document in _built_in_documents()]
    return "\n\n".join(texts)


def _built_in_documents() -> list[dict[str, Any]]:
    """Returns the documents of calibration.toml. Each has either a `text`, or a `chat` and perhaps a `system`."""
    toml = (files(__package__) / "calibration.toml").read_text("utf-8")
    return list(tomllib.loads(toml)["documents"])


def _encode_document(tokenizer: Tokenizer, document: dict[str, Any]) -> list[int]:
    """Tokenizes a built-in document. A chat goes through the model's template, if that accepts it."""
    if "text" in document:
        return tokenizer.encode(document["text"])
    messages = []
    if "system" in document:
        messages.append(Message(role="system", content=document["system"]))
    for index, content in enumerate(document["chat"]):
        messages.append(Message(role="user" if index % 2 == 0 else "assistant", content=content))
    try:
        return tokenizer.encode_chat(messages, add_generation_prompt=False, now=_TEMPLATE_DATE)
    except RequestError:  # The model has no template, or one that takes no system message.
        return tokenizer.encode("\n\n".join(message.content for message in messages))
