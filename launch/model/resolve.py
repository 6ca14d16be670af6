"""Resolves a model's name to something that can be planned, and later makes that ready to serve."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rapidmoe.convert.cost import require_room
from rapidmoe.launch.downloads.hub_model import HubModel
from rapidmoe.launch.model import cache
from rapidmoe.launch.model.conversion import prepare_conversion
from rapidmoe.launch.model.conversion_process import run_in_subprocess
from rapidmoe.launch.model.sources import DEFAULT_RECIPE, NamedSource, find_bundle
from rapidmoe.models.common.registry import recognize
from rapidmoe.moe.recipes import RECIPES, ServedRecipe, SplitRecipe
from rapidmoe.protocols.printing import printable
from rapidmoe.protocols.topology import DeviceInfo
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.gguf_store import GgufStore
from rapidmoe.store.model_store import ModelSpec, ModelStore

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PendingModel:
    """A model that can be planned, but has to be downloaded or converted before it is served."""

    source: NamedSource
    spec: ModelSpec


def resolve_model(name: str, recipe: ServedRecipe | None = None) -> ModelStore | PendingModel:
    """Reads a bundle's manifest or a source's headers, and downloads no weights. A `ModelStore` is ready to serve."""
    if bundle := find_bundle(name, recipe):
        return bundle
    source = NamedSource(name)
    if RECIPES[recipe or DEFAULT_RECIPE].has_residuals:
        spec = ModelSpec(recognize(source.headers).config, recipe or DEFAULT_RECIPE)
        return PendingModel(source=source, spec=spec)
    store = GgufStore(source.headers, _served_name(source))
    if notice := store.widening():
        log.warning("%s", notice)
    return store if source.is_on_disk() else PendingModel(source=source, spec=store.spec)


def fetch_or_convert(model: PendingModel, *, gpus: Sequence[DeviceInfo], cores: int, agreed: bool) -> ModelStore:
    """Downloads the model's weights and, unless they are served as they are, converts them into the cache.

    A conversion may use one of the `gpus`. If it would take long on this many `cores`, it asks first unless `agreed`.
    """
    source = model.source
    recipe = model.spec.recipe
    if not isinstance(recipe, SplitRecipe):
        require_room(source.missing_bytes())
        return GgufStore(source.fetch(), _served_name(source))
    folder = cache.folder_for(source.location, recipe.name)
    job = prepare_conversion(
        source, out=folder, recipe=recipe.name, calibration=None, gpus=gpus, cores=cores, agreed=agreed
    )
    if job:
        run_in_subprocess(job)
    return Bundle(folder)


def _served_name(source: NamedSource) -> str:
    """Returns the name under which clients see a model that is served without a bundle."""
    return str(source.location) if isinstance(source.location, HubModel) else printable(source.location.name)
