"""Resolves a model's name to something that can be planned."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

from rapidmoe.launch.model import cache
from rapidmoe.launch.model.hub_bundle import HubBundle
from rapidmoe.launch.model.sources import (
    DEFAULT_RECIPE,
    NamedSource,
    RecipeChoice,
    convert_command,
    find_bundle,
    find_hub_bundle,
    is_gguf,
    locate,
)
from rapidmoe.models.common.registry import recognize
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import UNFINISHED
from rapidmoe.store.gguf_store import GgufStore
from rapidmoe.store.model_store import ModelSpec, ModelStore
from rapidmoe.weights.gguf_model import GgufModel

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PendingModel:
    """Describes a model that can be planned, but has to be downloaded or converted before it is served."""

    source: NamedSource | HubBundle
    spec: ModelSpec


def resolve_model(name: str, recipe: RecipeChoice = "auto") -> ModelStore | PendingModel:
    """Reads a bundle's manifest or a source's headers, and downloads no weights. A `ModelStore` is ready to serve.

    `auto` takes the bundle if there is one. Without one, it serves a GGUF as it is, and converts a checkpoint.
    """
    if bundle := find_bundle(name, recipe):
        if recipe == "auto" and is_gguf(locate(name)):
            log.info("Using the cached %s bundle of %s. --recipe exact takes the GGUF as it is.", bundle.recipe, name)
        return bundle
    if hub_bundle := find_hub_bundle(name, recipe):
        return PendingModel(source=hub_bundle, spec=hub_bundle.spec)
    source = NamedSource(name)
    if recipe == "auto" and isinstance(source.headers, GgufModel):
        _explain_unused_bundles(source)
        recipe = "exact"
    elif recipe == "auto":
        recipe = DEFAULT_RECIPE
    if recipe != "exact":
        model = recognize(source.headers)
        config = model.config if isinstance(source.headers, GgufModel) else model.config.narrowed()
        spec = ModelSpec.of_bundle(config, recipe, has_mtp=model.mtp_layers > 0)
        return PendingModel(source=source, spec=spec)
    store = GgufStore(source.headers, source.served_name)
    return store if source.is_on_disk() else PendingModel(source=source, spec=store.spec)


def unconverted_spec(name: str) -> ModelSpec | None:
    """Returns the spec of a GGUF as it is, or None if `name` is not a GGUF whose headers can be read."""
    try:
        return resolve_model(name, "exact").spec if is_gguf(locate(name)) else None
    except RapidMoEError:  # The hub may be out of reach, since a cached bundle does not need it.
        return None


def _explain_unused_bundles(source: NamedSource) -> None:
    """Warns of each bundle in the cache that the user may expect to be served instead of this GGUF."""
    if (cache.folder_for(source.location, DEFAULT_RECIPE) / UNFINISHED).exists():
        log.warning(
            "The conversion of %s is unfinished, so the GGUF is served as it is. To finish it: %s",
            source.name,
            convert_command(source.name, DEFAULT_RECIPE),
        )
    if isinstance(source.location, Path):
        for folder in cache.bundles_of_file(source.location, DEFAULT_RECIPE):
            log.warning(
                "The size or the modification time of %s has changed since it was converted, so it is served as it "
                "is. To serve the old bundle: --model %s. To delete it: rapidmoe cache rm %s",
                source.name,
                shlex.quote(str(folder)),
                shlex.quote(folder.name),
            )
