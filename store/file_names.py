"""Tells from file names alone whether a folder, on disk or on the hub, holds a bundle or another kind of model."""

import re
from collections.abc import Collection

from rapidmoe.weights.checkpoint import CONFIG, holds_checkpoint
from rapidmoe.weights.gguf_model import gguf_models

# Only a bundle has these. Its manifest.json and tokenizer.json are left out, since other models have those too.
BUNDLE_FILE = re.compile(
    r"(profile|chat|converting)\.json|(embedding|head|draft|mtp|(layer|residual2?|table)-\d{3})\.gguf"
)


def holds_bundle_files(names: Collection[str]) -> bool:
    """Tells whether the files are those of a bundle, or of a part of one. A checkpoint among them takes precedence."""
    own_files = [name for name in names if BUNDLE_FILE.fullmatch(name)]
    return len(own_files) >= 2 and not holds_checkpoint(names)  # One such name may be a coincidence.


def holds_another_model(names: Collection[str]) -> bool:
    return CONFIG in names or bool(gguf_models(names))
