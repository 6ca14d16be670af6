"""One file per architecture. Each fulfils `Architecture`, and knows nothing of transport or quantization."""

import msgspec

from rapidmoe.models import granite
from rapidmoe.models.common import Architecture
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.config import ModelConfig

_ARCHITECTURES: dict[str, Architecture] = {"granitemoe": granite}


def architecture(name: str) -> Architecture:
    if name not in _ARCHITECTURES:
        raise RapidMoEError(f"The architecture {name!r} is not supported. Supported: {', '.join(_ARCHITECTURES)}.")
    return _ARCHITECTURES[name]


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    path = checkpoint.folder / "config.json"
    try:
        fields = architecture(str(checkpoint.config["model_type"])).read_config(checkpoint.config)
        return msgspec.convert(fields, ModelConfig)
    except KeyError as error:
        raise RapidMoEError(f"{path} lacks the key {error}.") from None
    except (msgspec.ValidationError, AttributeError, TypeError, ZeroDivisionError) as error:
        raise RapidMoEError(f"{path} has an impossible value: {error}") from None
