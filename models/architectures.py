"""The architectures that are supported, and which of them a source has."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import msgspec

from rapidmoe.layers.config import ModelConfig
from rapidmoe.models import deepseek, granite, mixtral, qwen2, qwen3
from rapidmoe.models.keys import GGUF_GLOBAL_KEYS, GGUF_KEYS
from rapidmoe.models.names import Names
from rapidmoe.models.settings import Settings, checked_settings, require
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import read_keys
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.source import Source


class Architecture(Protocol):
    MODEL_TYPES: list[str]  # in config.json
    GGUF_NAME: str
    DEFAULTS: dict[str, Any]  # for keys that config.json may leave out
    NAMES: Names  # where its checkpoints depart from `USUAL_NAMES`

    def config_fields(self, settings: Settings, /) -> dict[str, Any]:
        """The fields of a `ModelConfig`, from config.json."""

    def gguf_settings(self, model: GgufModel, /) -> dict[str, Any]:
        """The config.json that a GGUF header stands for."""


ARCHITECTURES: list[Architecture] = [deepseek, granite, mixtral, qwen2, qwen3]


class Recognized(NamedTuple):
    architecture: Architecture
    config: ModelConfig
    adjacent_pairs: bool  # the source's rope turns element 2i with 2i + 1
    spare_layers: int  # after the last, for multi-token prediction


def recognize(source: Source) -> Recognized:
    """Needs only config.json, or the GGUF headers."""
    where = source.path if isinstance(source, GgufModel) else source.path / CONFIG
    try:
        architecture, settings = _read_gguf(source) if isinstance(source, GgufModel) else _read_checkpoint(source)
        config = msgspec.convert(architecture.config_fields(settings), ModelConfig)
        spare_layers = settings.get("num_nextn_predict_layers") or settings.get("num_mtp_layers", 0)
        return Recognized(architecture, config, bool(settings.get("rope_interleave")), spare_layers)
    except KeyError as error:
        raise RapidMoEError(f"{where} lacks the key {error}.") from None
    except (msgspec.ValidationError, ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise RapidMoEError(f"{where} has an impossible value: {error}") from None


def _read_gguf(model: GgufModel) -> tuple[Architecture, Settings]:
    by_name = {each.GGUF_NAME: each for each in ARCHITECTURES}
    architecture = _choose("general.architecture", model.architecture, by_name)
    read_keys(model.settings, GGUF_GLOBAL_KEYS, model.path)
    model.check_keys(GGUF_KEYS)
    stated = {"model_type": architecture.MODEL_TYPES[0]} | architecture.gguf_settings(model)
    return architecture, checked_settings(architecture.DEFAULTS | stated, model.path)


def _read_checkpoint(checkpoint: Checkpoint) -> tuple[Architecture, Settings]:
    by_type = {name: each for each in ARCHITECTURES for name in each.MODEL_TYPES}
    architecture = _choose("model_type", str(checkpoint.settings["model_type"]), by_type)
    settings = checked_settings(architecture.DEFAULTS | checkpoint.settings, checkpoint.path / CONFIG)
    if settings["model_type"] != "deepseek_v3":  # For the others, transformers has only one order.
        require(settings, "rope_interleave", architecture.DEFAULTS.get("rope_interleave", False))
    return architecture, settings


def _choose(key: str, name: str, known: Mapping[str, Architecture]) -> Architecture:
    if name not in known:
        raise RapidMoEError(f"A model with {key} {name!r} is not supported. Supported: {', '.join(known)}.")
    return known[name]
