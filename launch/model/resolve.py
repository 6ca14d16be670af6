"""Resolves a model's name to something that can be planned."""

from dataclasses import dataclass

from rapidmoe.launch.model.sources import DEFAULT_RECIPE, NamedSource, find_bundle
from rapidmoe.models.common.registry import recognize
from rapidmoe.moe.recipes import RECIPES, ServedRecipe
from rapidmoe.store.gguf_store import GgufStore
from rapidmoe.store.model_store import ModelSpec, ModelStore


@dataclass(frozen=True, kw_only=True)
class PendingModel:
    """Describes a model that can be planned, but has to be downloaded or converted before it is served."""

    source: NamedSource
    spec: ModelSpec


def resolve_model(name: str, recipe: ServedRecipe | None = None) -> ModelStore | PendingModel:
    """Reads a bundle's manifest or a source's headers, and downloads no weights. A `ModelStore` is ready to serve.

    A `recipe` of None means a bundle's own recipe, or the default one for a source.
    """
    if bundle := find_bundle(name, recipe):
        return bundle
    source = NamedSource(name)
    if RECIPES[recipe or DEFAULT_RECIPE].has_residuals:
        spec = ModelSpec(recognize(source.headers).config, recipe or DEFAULT_RECIPE)
        return PendingModel(source=source, spec=spec)
    store = GgufStore(source.headers, source.served_name)
    return store if source.is_on_disk() else PendingModel(source=source, spec=store.spec)
