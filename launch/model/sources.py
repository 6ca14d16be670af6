"""From the model that the user named to its bundle or its source."""

import logging
import os
import shlex
import tomllib
from pathlib import Path
from typing import Annotated

import msgspec

from rapidmoe.convert.cost import require_room
from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub import HubModel
from rapidmoe.launch.model import cache
from rapidmoe.models.architectures import recognize
from rapidmoe.moe.recipes import RECIPES, RecipeName, ServedRecipe, SplitRecipe
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.protocols.text import read_text
from rapidmoe.store.bundle import UNFINISHED, Bundle, is_bundle
from rapidmoe.store.gguf_store import GgufStore
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.source import Source, open_source, source_path

log = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_RECIPE: RecipeName = "neuron"


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    model: Annotated[str, msgspec.Meta(min_length=1)] | None = None


def default_model() -> str:
    if model := os.environ.get("RAPIDMOE_MODEL"):
        log.info("Model: %s, from RAPIDMOE_MODEL.", model)
        return model
    if (path := Path("rapidmoe.toml")).exists():
        try:
            model = msgspec.convert(tomllib.loads(read_text(path)), _Settings).model
        except (ValueError, msgspec.ValidationError) as error:
            raise RapidMoEError(f'Cannot use {path.absolute()}: {error}. It should say: model = "..."') from None
        if model:
            log.info("Model: %s, from %s.", model, path)
            return model
    log.info("Model: %s, the default. Choose another with --model.", DEFAULT_MODEL)
    return DEFAULT_MODEL


def locate(model: str) -> Path | HubModel:
    """A path is a bundle, a checkpoint's folder or a GGUF model's first shard."""
    path = cache.expanded(model)
    if is_bundle(path):
        return path.resolve()
    if (path / UNFINISHED).exists():
        raise RapidMoEError(f"{path} is an unfinished bundle. Run its `rapidmoe convert` again to resume.")
    if path.is_file() and path.suffix in (".safetensors", ".json"):
        raise RapidMoEError(f"{path} is only a part of a model. Name its folder.")
    if path.exists():
        return source_path(path)
    if (remote := HubModel.parse(model)) and not remote.repo.endswith(".gguf"):
        return remote
    raise RapidMoEError(f"There is no file or folder {model}, and it is not a Hugging Face id such as {DEFAULT_MODEL}.")


def find_bundle(model: str, recipe: ServedRecipe | None) -> Bundle | None:
    """The bundle that `model` is, or its conversion in the cache. Touches neither the network nor torch."""
    if isinstance(place := locate(model), Path) and is_bundle(place):
        if recipe not in (None, (bundle := Bundle(place)).recipe.name):
            raise RapidMoEError(f"{place} has the {bundle.recipe} recipe. For {recipe}, name its source model instead.")
        return bundle
    if not isinstance(chosen := RECIPES[recipe or DEFAULT_RECIPE], SplitRecipe):
        return None
    folder = cache.folder_for(place, chosen.name)
    if not is_bundle(folder):
        return None
    bundle = Bundle(folder)
    if isinstance(place, HubModel):
        _warn_if_outdated(bundle, place)
    return bundle


def _warn_if_outdated(bundle: Bundle, model: HubModel) -> None:
    """A conversion can take days, so it is not thrown away when another program downloads a later commit."""
    converted = HubModel.parse(bundle.source)
    if not converted or converted == model:  # the bundle does not record its commit
        return
    if (copy := hub.downloaded(model)) and copy.commit != converted.revision:
        log.warning(
            "This bundle is of %s, but %s has been downloaded again since, at commit %s. To convert that instead, "
            "first run: rapidmoe cache rm %s",
            converted,
            model,
            copy.commit,
            model,
        )


def converted_bundle(model: str, recipe: RecipeName | None) -> Bundle:
    if bundle := find_bundle(model, recipe):
        return bundle
    recipe = recipe or DEFAULT_RECIPE
    raise RapidMoEError(
        f"{model} is not a bundle, and has not been converted with the {recipe} recipe. "
        f"First run: rapidmoe convert {shlex.quote(model)} --recipe {recipe}"
    )


def locate_source(model: str) -> Path | HubModel:
    if isinstance(place := locate(model), Path) and is_bundle(place):
        raise RapidMoEError(f"{place} is already a bundle, and this needs the model that it was converted from.")
    return place


def peek(model: str, recipe: ServedRecipe | None = None) -> ModelSpec:
    """Downloads no weights."""
    place = locate_source(model)
    source = open_source(place) if isinstance(place, Path) else hub.peek(place)
    if RECIPES[recipe or DEFAULT_RECIPE].has_residuals:
        return ModelSpec(recognize(source).config, recipe or DEFAULT_RECIPE)
    exact = GgufStore(source, model)
    if notice := exact.widening():
        log.warning("%s", notice)
    return exact.spec


def fetch_exact(model: str) -> GgufStore:
    if isinstance(place := locate_source(model), HubModel):
        require_room(hub.missing_bytes(place))
    return GgufStore(fetch(model), str(place) if isinstance(place, HubModel) else printable(place.name))


def fetch(model: str) -> Source:
    place = locate_source(model)
    return open_source(place if isinstance(place, Path) else hub.download(place))


def source_of(bundle: Bundle) -> str:
    if (path := Path(bundle.source)).is_absolute() and not path.exists():
        raise RapidMoEError(f"{bundle.folder} was converted from {path}, which is gone. Say where with --source.")
    return bundle.source
