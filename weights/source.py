"""What a bundle is converted from."""

from pathlib import Path

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel, gguf_models, shards_of

Source = Checkpoint | GgufModel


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
