"""What a bundle is converted from."""

import hashlib
from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights import version1
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel, gguf_models, shards_of

Source = Checkpoint | GgufModel

_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16


def source_path(path: Path) -> Path:
    """One name for each source: a checkpoint's folder, or a GGUF model's first shard."""
    if not path.is_dir():
        return shards_of(path.parent.resolve() / path.name)[0]  # a link's target may have lost the shard's name
    names = [file.name for file in path.iterdir()]
    models = gguf_models(names) or gguf_models(str(file.relative_to(path)) for file in path.glob("*/*.gguf"))
    if CONFIG in names and (not models or any(name.endswith(".safetensors") for name in names)):
        return path.resolve()
    if len(models) > 1:
        raise RapidMoEError(f"{path} holds several models. Name one: {', '.join(f[0] for f in models.values())}.")
    if not models:
        raise RapidMoEError(f"{path} is not a model: it has no config.json, no .gguf file and no manifest.json.")
    return source_path(path / next(iter(models.values()))[0])


def hub_folder(repo: str) -> Path:
    """Returns the place of a repository in Hugging Face's cache."""
    from huggingface_hub import constants  # This module alone is quick to import.

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def open_source(path: Path) -> Source:
    return Checkpoint(found) if (found := source_path(path)).is_dir() else GgufModel(found)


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
