"""Brings a bundle's tokenizer up to date as it opens, so that new sampling defaults, say, need no conversion.

The first release stored no sampling defaults, tool template or further end tokens, and misplaced a space in
SentencePiece prompts. Nothing here writes to the bundle or uses the network.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec
import tokenizers

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.fingerprint import fingerprint
from rapidmoe.tokenizer.checkpoint_tokenizer import NAMED_TEMPLATES
from rapidmoe.tokenizer.gguf_tokenizer import SPACE, mark_spaces
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.checkpoint import CHECKPOINT_FILE
from rapidmoe.weights.gguf_model import gguf_models
from rapidmoe.weights.source import hub_folder, open_source

log = logging.getLogger(__name__)


def repaired(stored: Tokenizer) -> Tokenizer:
    """Returns a tokenizer of the first release with the repairs that need nothing but the bundle.

    It corrects how a GGUF's SentencePiece tokenizer marks spaces, and makes the EOS token end an answer.
    """
    definition = stored.definition
    if _is_sentencepiece_from_gguf(stored.backend):
        backend = tokenizers.Tokenizer.from_str(definition)
        mark_spaces(backend, leading_space=True)
        definition = backend.to_str()
    stop_tokens = stored.config.stop_tokens
    eos_id = stored.backend.token_to_id(stored.config.template_tokens.get("eos_token", ""))
    if eos_id is not None and eos_id not in stop_tokens:
        stop_tokens = [*stop_tokens, eos_id]
    if definition == stored.definition and stop_tokens == stored.config.stop_tokens:
        return stored
    return Tokenizer(definition, msgspec.structs.replace(stored.config, stop_tokens=stop_tokens))


def copies_on_disk(source: str) -> list[Path]:
    """Returns the paths that may hold a source, which is an absolute path or a Hugging Face id.

    An id is looked up in Hugging Face's download cache. `repo:quant` names a GGUF, and gives the first shard of each
    model that matches.
    """
    if Path(source).is_absolute():
        return [Path(source)]
    repo, _, quant = source.partition(":")
    snapshots = sorted(hub_folder(repo).glob("snapshots/*"))
    if not quant:
        return snapshots
    models = gguf_models(str(path) for snapshot in snapshots for path in snapshot.rglob("*"))
    first_shards = [shards[0] for shards in models.values()]
    return [Path(shard) for shard in first_shards if quant.removesuffix(".GGUF") in shard.upper()]


def edited_since(source: str, stored: Path) -> bool:
    """Tells whether a local checkpoint has a file that is newer than the bundle's file `stored`.

    The answer is False for a Hugging Face id, and for a source that cannot be read.
    """
    folder = Path(source)
    if not folder.is_absolute():
        return False
    try:
        paths = [*folder.glob("*"), *folder.glob(f"{NAMED_TEMPLATES}/*")]
        checkpoint_files = [path for path in paths if CHECKPOINT_FILE.fullmatch(str(path.relative_to(folder)))]
        return any(path.stat().st_mtime_ns > stored.stat().st_mtime_ns for path in checkpoint_files)
    except OSError:
        return False


def from_source(stored: Tokenizer, paths: Iterable[Path], source_fingerprint: str) -> Tokenizer:
    """Returns the tokenizer of the first path that holds exactly the model that was converted, or else `stored`."""
    for path in paths:
        try:
            source = open_source(path)
            if fingerprint(source) != source_fingerprint:
                continue
        except (RapidMoEError, OSError):
            continue
        try:
            return source.tokenizer()
        except RapidMoEError as error:
            log.warning("The bundle keeps its own chat settings, because its source's cannot be used. %s", error)
    return stored


def _is_sentencepiece_from_gguf(backend: tokenizers.Tokenizer) -> bool:
    """Recognizes the tokenizer that the first release built from a GGUF's SentencePiece vocabulary.

    A publisher's own tokenizer.json may look the same, except that it fuses unknown tokens.
    """
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or not model.byte_fallback or model.fuse_unk:
        return False
    return backend.normalizer is not None and backend.normalizer.normalize_str("a") == f"{SPACE}a"
