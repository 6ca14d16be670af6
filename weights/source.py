"""Finds and opens a source, which is the checkpoint or the GGUF model that a bundle is converted from."""

from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel, gguf_models, shards_of

Source = Checkpoint | GgufModel


def source_path(path: Path) -> Path:
    """Returns the one path that identifies a source: a checkpoint's folder, or a GGUF model's first shard."""
    if not path.is_dir():
        # Only the folder is resolved, because a link's target may have lost the shard's name.
        return shards_of(path.parent.resolve() / path.name)[0]
    names = [file.name for file in path.iterdir()]
    models = gguf_models(names) or gguf_models(str(file.relative_to(path)) for file in path.glob("*/*.gguf"))
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    if CONFIG in names and (has_safetensors or not models):
        return path.resolve()
    first_shards = [shards[0] for shards in models.values()]
    if len(first_shards) > 1:
        raise RapidMoEError(f"{path} holds several models. Name one: {', '.join(first_shards)}.")
    if not first_shards:
        raise RapidMoEError(f"{path} is not a model: it has no config.json, no .gguf file and no manifest.json.")
    return source_path(path / first_shards[0])


def hub_folder(repo: str) -> Path:
    """Returns a repository's folder in Hugging Face's cache."""
    from huggingface_hub import constants  # This module alone is quick to import.

    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def open_source(path: Path) -> Source:
    """Reads config.json or the GGUF headers, and no weights."""
    path = source_path(path)
    return Checkpoint(path) if path.is_dir() else GgufModel(path)
