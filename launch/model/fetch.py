"""Makes a pending model ready to serve."""

from collections.abc import Sequence

from rapidmoe.convert.cost import require_room
from rapidmoe.launch.model import cache
from rapidmoe.launch.model.conversion import prepare_conversion
from rapidmoe.launch.model.conversion_process import run_in_subprocess
from rapidmoe.launch.model.hub_bundle import HubBundle
from rapidmoe.launch.model.resolve import PendingModel
from rapidmoe.moe.recipes import SplitRecipe
from rapidmoe.protocols.topology import DeviceInfo
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.gguf_store import GgufStore
from rapidmoe.store.model_store import ModelStore


def fetch_or_convert(model: PendingModel, *, gpus: Sequence[DeviceInfo], cores: int, agreed: bool) -> ModelStore:
    """Downloads the model's weights and, unless they are served as they are, converts them into the cache.

    A conversion may use one of the `gpus`. If it would take long on this many `cores`, it asks first unless `agreed`.
    """
    source = model.source
    if isinstance(source, HubBundle):
        return source.fetch()
    recipe = model.spec.recipe
    if not isinstance(recipe, SplitRecipe):
        require_room(source.missing_bytes())
        return GgufStore(source.fetch(), source.served_name)
    folder = cache.folder_for(source.location, recipe.name)
    job = prepare_conversion(
        source, out=folder, recipe=recipe.name, calibration=None, gpus=gpus, cores=cores, agreed=agreed
    )
    if job:
        run_in_subprocess(job)
    return Bundle(folder)
