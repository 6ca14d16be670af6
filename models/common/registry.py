"""Finds the families in `rapidmoe.models`, and tells which of them a source belongs to."""

import copy
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn

import msgspec

from rapidmoe import models
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.models.common.family import Family, Settings
from rapidmoe.models.common.keys import CONFIG_KEYS, GGUF_GLOBAL_KEYS, GGUF_KEYS, GGUF_LAYOUT_KEYS, MTP_KEYS, ROPE_KEYS
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, read_keys
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.source import Source

# Users may expect these to work. Each is listed by how its `model_type` or its architecture in GGUF begins.
_UNSUPPORTED = {"deepseek_v41": "DeepSeek-V4.1", "deepseek41": "DeepSeek-V4.1", "gemma4": "Gemma-4"}


class RecognizedModel(NamedTuple):
    """Holds what a source's config.json or GGUF header says."""

    family: Family
    config: ModelConfig
    interleaved_rope: bool  # The source orders its rows so that RoPE pairs element 2i with 2i + 1.
    mtp_layers: int  # This many layers for multi-token prediction follow the model's own.


class _CheckedSettings(dict[str, Any]):
    """Tells a key that the source lacks from one that was dropped because the family does not list it."""

    def __init__(self, values: Settings, table: KeyTable) -> None:
        super().__init__(values)
        self._table = table

    def __missing__(self, key: str) -> NoReturn:
        if key in self._table:
            raise KeyError(key)
        raise RapidMoEError(f"This family's `build_config` reads the key {key!r}, which is not in its `config_keys`.")


@cache
def families() -> list[Family]:
    """Returns the `FAMILY` of each module in `rapidmoe.models`."""
    names = sorted(module.name for module in pkgutil.iter_modules(models.__path__) if not module.ispkg)
    return [importlib.import_module(f"{models.__name__}.{name}").FAMILY for name in names]


def recognize(source: Source) -> RecognizedModel:
    """Reads config.json or the GGUF header, and no tensor. Refuses a model that would not run as it should."""
    where = source.path if isinstance(source, GgufModel) else source.path / CONFIG
    try:
        family, settings = _read_gguf(source) if isinstance(source, GgufModel) else _read_checkpoint(source)
        # msgspec checks the bounds of fields only when it converts.
        config = msgspec.convert(msgspec.to_builtins(family.build_config(settings)), ModelConfig)
    except KeyError as error:
        raise RapidMoEError(f"{where} lacks the key {error}.") from None
    except (msgspec.ValidationError, ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise RapidMoEError(f"{where} has an impossible value: {error}") from None
    return RecognizedModel(
        family=family,
        config=config,
        interleaved_rope=settings.get("rope_interleave", False),
        mtp_layers=max(settings.get(key, 0) for key in MTP_KEYS),
    )


def _read_gguf(model: GgufModel) -> tuple[Family, Settings]:
    """Returns a GGUF's family, and the checked keys of the config.json that its header stands for."""
    by_architecture = {
        name: family
        for family in families()
        if family.gguf
        for name in (family.gguf.architecture, *family.gguf.aliases)
    }
    family = _choose("general.architecture", model.architecture, by_architecture)
    assert family.gguf is not None
    model = _with_usual_keys(model, family.gguf.key_aliases)
    _refuse_variants(family.gguf.variant_keys, model.get)
    read_keys(model.settings, GGUF_GLOBAL_KEYS, model.path)
    model.check_keys({**GGUF_KEYS, **family.gguf.keys})
    stated = {**family.defaults, "model_type": family.model_types[0], **family.gguf.settings(model)}
    return family, _checked(
        stated, {**CONFIG_KEYS, **family.config_keys, **GGUF_LAYOUT_KEYS}, family.rope_keys, model.path
    )


def _with_usual_keys(model: GgufModel, key_aliases: Mapping[str, str]) -> GgufModel:
    """Returns a copy of the model in which a key that the header lacks has the value of its alias."""
    from_aliases = {
        f"{model.architecture}.{key}": model[alias]
        for key, alias in key_aliases.items()
        if model.get(alias) is not None
    }
    completed = copy.copy(model)
    completed.settings = from_aliases | model.settings
    return completed


def _read_checkpoint(checkpoint: Checkpoint) -> tuple[Family, Settings]:
    """Returns a checkpoint's family, and the checked keys of its config.json, with the family's defaults."""
    where = checkpoint.path / CONFIG
    model_type = str(checkpoint.settings["model_type"])
    by_model_type = {name: family for family in families() for name in family.model_types}
    family = _choose("model_type", model_type, by_model_type)
    # A multimodal checkpoint nests the keys of its text model.
    text_settings = read_keys(checkpoint.settings, {"text_config": dict[str, Any]}, where).get("text_config", {})
    stated = {**family.defaults, **checkpoint.settings, **text_settings, "model_type": model_type}
    _refuse_variants(family.variant_keys, stated.get)
    checkpoint.check_quantization()
    return family, _checked(stated, {**CONFIG_KEYS, **family.config_keys}, family.rope_keys, where)


def _choose(key: str, name: str, known: Mapping[str, Family]) -> Family:
    """Returns the family that `name` stands for, or refuses the model. `key` is the setting that gave the name."""
    if name not in known:
        title = next((title for prefix, title in _UNSUPPORTED.items() if name.startswith(prefix)), None)
        subject = f"{title} ({key} {name!r})" if title else f"A model with {key} {name!r}"
        raise RapidMoEError(f"{subject} is not supported. Supported: {', '.join(known)}.")
    return known[name]


def _refuse_variants(variant_keys: Mapping[str, str], value_of: Callable[[str], Any]) -> None:
    """Refuses by name a variant that comes under its family's `model_type` or architecture."""
    for key, title in variant_keys.items():
        if value_of(key):
            raise RapidMoEError(f"{title} (it has the key {key}) is not supported.")


def _checked(stated: Settings, table: KeyTable, rope_keys: KeyTable, where: object) -> Settings:
    """Returns the keys that the table lists, each as its type, and refuses the values that are not supported.

    `where` names the file in error messages.
    """
    settings = _CheckedSettings(read_keys(stated, table, where), table)
    # This key may stand beside RoPE's settings or among them.
    rope_table = {**ROPE_KEYS, **rope_keys, "partial_rotary_factor": table["partial_rotary_factor"]}
    for key in ("rope_parameters", "rope_scaling"):
        if key in settings:
            settings[key] = read_keys(settings[key], rope_table, f"the {key} of {where}")
    return settings
