"""Turns the bytes of users' files and pipes into text. Nothing else in the project decodes them."""

import webencodings


def decode_text(data: bytes) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark. Raises UnicodeError for anything else."""
    text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    return text
