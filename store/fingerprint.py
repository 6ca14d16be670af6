"""Recognizes the source that a bundle was converted from."""

import hashlib

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import version1
from rapidmoe.weights.source import Source

_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 1 << 16


def fingerprint(source: Source) -> str:
    """Returns a hash that tells models apart by content. It samples the weights, which may be hundreds of gigabytes.

    Bundles store it, so it must stay the same from one release to the next.
    """
    try:
        digest = hashlib.sha256(version1.description(source).encode())
    except (LookupError, TypeError):
        source.tokenizer()  # This checks every key, and names the one that is wrong.
        raise RapidMoEError(f"The tokenizer in {source.path} is damaged.") from None
    for path in sorted({tensor.path for tensor in source.tensors.values()}):
        size_bytes = path.stat().st_size
        stride_bytes = max(size_bytes // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
        with path.open("rb") as file:
            for offset in range(0, size_bytes, stride_bytes):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
