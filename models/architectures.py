"""The architectures that are supported, and which of them a source has."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import msgspec

from rapidmoe.models import deepseek, granite, mixtral, qwen2, qwen3
from rapidmoe.models.names import Names
from rapidmoe.models.settings import Settings
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import CONFIG
from rapidmoe.weights.config import ModelConfig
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
        if isinstance(source, GgufModel):
            architecture = _choose(source.architecture, {each.GGUF_NAME: each for each in ARCHITECTURES})
            stated = {"model_type": architecture.MODEL_TYPES[0]} | architecture.gguf_settings(source)
        else:
            stated = source.settings
            by_type = {name: each for each in ARCHITECTURES for name in each.MODEL_TYPES}
            architecture = _choose(str(stated["model_type"]), by_type)
        settings = architecture.DEFAULTS | stated
        config = msgspec.convert(architecture.config_fields(settings), ModelConfig)
        spare_layers = int(settings.get("num_nextn_predict_layers") or 0)
        return Recognized(architecture, config, bool(settings.get("rope_interleave")), spare_layers)
    except KeyError as error:
        raise RapidMoEError(f"{where} lacks the key {error}.") from None
    except (msgspec.ValidationError, ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise RapidMoEError(f"{where} has an impossible value: {error}") from None


def _choose(name: str, known: Mapping[str, Architecture]) -> Architecture:
    if name not in known:
        raise RapidMoEError(f"The architecture {name!r} is not supported. Supported: {', '.join(known)}.")
    return known[name]
