"""Recognizes the source that a bundle was converted from."""

import hashlib

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import version1
from rapidmoe.weights.source import Source

_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16


def fingerprint(source: Source) -> str:
    """Tells models apart by content, without reading hundreds of gigabytes: weights are only sampled.

    Bundles store it, so it must stay the same from one release to the next.
    """
    try:
        digest = hashlib.sha256(version1.description(source).encode())
    except (LookupError, TypeError):
        source.tokenizer()  # This checks every key, and names the one that is wrong.
        raise RapidMoEError(f"The tokenizer in {source.path} is damaged.") from None
    for path in sorted({tensor.path for tensor in source.tensors.values()}):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
