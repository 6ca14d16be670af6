"""What commands' output has in common."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def printable(path: str | Path) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded to read well in a terminal."""
    lines = [heads, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
