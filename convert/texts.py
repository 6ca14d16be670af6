"""The texts for calibration and evaluation, as token sequences."""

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
MAX_TOKENS = 32768  # the hidden states of them all stay in memory
_MAX_CHARACTERS = 32 * MAX_TOKENS
_MAX_EVALUATED_CHARACTERS = 4 << 20
_PIECES = 256

# Some templates print the date, and a conversion must resume on another day.
_TEMPLATE_DATE = datetime(2025, 3, 14)


def calibration_sequences(tokenizer: Tokenizer, path: Path | None, max_positions: int) -> list[list[int]]:
    """Each starts a context of its own: the strongest neurons fire only on a sequence's first tokens."""
    documents = _shipped(tokenizer) if path is None else [tokenizer.encode(read_excerpts(path, _MAX_CHARACTERS))]
    opening = tokenizer.encode("")
    size = max(min(WINDOW_TOKENS, max_positions) - len(opening), 1)
    bodies = [tokens[len(opening) :] if tokens[: len(opening)] == opening else tokens for tokens in documents]
    windows = [opening + body[start : start + size] for body in bodies for start in range(0, len(body), size)]
    total = sum(map(len, windows))
    if total < MIN_TOKENS:
        raise RapidMoEError(f"{path} has {total} tokens. Calibration needs {MIN_TOKENS}, and works best from 12,000.")
    if total > MAX_TOKENS:
        log.warning("Calibrating on about %s tokens, taken evenly from the text.", f"{MAX_TOKENS:,}")
        windows = evenly(windows, len(windows) * MAX_TOKENS // total)
    return windows


def evaluation_windows(tokenizer: Tokenizer, path: Path, count: int, size: int) -> list[list[int]]:
    """Equally long and evenly spaced, without overlap. Each opens as a prompt does, with BOS if the model takes one."""
    opening = tokenizer.encode("")
    text = read_excerpts(path, max(_MAX_EVALUATED_CHARACTERS, 32 * count * size))
    tokens = tokenizer.encode(text)[len(opening) :]
    if len(tokens) < MIN_WINDOW_TOKENS:
        raise RapidMoEError(
            f"{path} has {len(tokens)} tokens. An evaluation needs {MIN_WINDOW_TOKENS}, and is steady from 8,000."
        )
    size = min(size - len(opening), len(tokens))
    if len(tokens) // size < count:
        count = len(tokens) // size
        log.info("%s is long enough for only %d of the windows.", path, count)
    stride = (len(tokens) - size) // max(count - 1, 1)
    return [opening + tokens[index * stride : index * stride + size] for index in range(count)]


def digest(sequences: list[list[int]]) -> str:
    return hashlib.sha256(repr(sequences).encode()).hexdigest()


def evenly(sequences: list[list[int]], most: int) -> list[list[int]]:
    return [sequences[pick] for pick in np.linspace(0, len(sequences) - 1, min(most, len(sequences))).astype(int)]


def read_excerpts(path: Path, most_characters: int) -> str:
    """Returns the file's text or, if that is too long, pieces taken evenly from it."""
    text = read_text(path)
    if len(text) <= most_characters:
        return text
    starts = range(0, len(text), len(text) // _PIECES)
    return "\n".join(text[start : start + most_characters // _PIECES] for start in starts)


def sample_text(path: Path | None) -> str:
    if path:
        return read_excerpts(path, _MAX_CHARACTERS)
    return "\n\n".join(document.get("text") or "\n\n".join(document["chat"]) for document in _documents())


def _documents() -> list[dict[str, Any]]:
    return list(tomllib.loads((files(__package__) / "calibration.toml").read_text("utf-8"))["documents"])


def _shipped(tokenizer: Tokenizer) -> list[list[int]]:
    sequences = []
    for document in _documents():
        if "text" in document:
            sequences.append(tokenizer.encode(document["text"]))
            continue
        messages = [Message("system", document["system"])] if "system" in document else []
        messages += [Message("assistant" if turn % 2 else "user", text) for turn, text in enumerate(document["chat"])]
        try:
            sequences.append(tokenizer.encode_chat(messages, reply=False, now=_TEMPLATE_DATE))
        except RequestError:  # there is no template or, like Mixtral's first, it takes no system message
            sequences.append(tokenizer.encode("\n\n".join(message.content for message in messages)))
    return sequences
