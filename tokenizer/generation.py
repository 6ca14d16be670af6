"""Reads the publisher's sampling defaults, from generation_config.json or from a GGUF header."""

from collections.abc import Mapping
from typing import Annotated, Any, get_type_hints

from msgspec import Meta

from rapidmoe.protocols.api import SamplingOptions
from rapidmoe.protocols.keys import KeyTable, Only, read_keys

# A model's files may ask for whatever a request may. They also write a negative `top_k` for no cut-off.
_SAMPLING_KEYS: KeyTable = {
    **get_type_hints(SamplingOptions, include_extras=True),
    "top_k": Annotated[int, Meta(le=1 << 32)],
}

# The keys that are not listed choose how fast transformers runs, what it reports, or where it cuts an answer short.
_GENERATION_KEYS: KeyTable = {
    **_SAMPLING_KEYS,
    "do_sample": bool | None,
    # These keys choose other samplers.
    "typical_p": Only(1),
    "top_h": Only(),
    "epsilon_cutoff": Only(0),
    "eta_cutoff": Only(0),
    # These keys choose other search methods.
    "num_beams": Only(1),
    "num_beam_groups": Only(1),
    "penalty_alpha": Only(0),
    "dola_layers": Only(),
    "guidance_scale": Only(1),
    "assistant_ensemble_weight": Only(),
    "constraints": Only(),
    "force_words_ids": Only(),
    # These keys change the logits.
    "min_length": Only(0, 1),
    "min_new_tokens": Only(0),
    "no_repeat_ngram_size": Only(0),
    "encoder_no_repeat_ngram_size": Only(0),
    "encoder_repetition_penalty": Only(1),
    "exponential_decay_length_penalty": Only(),
    "bad_words_ids": Only(),
    "suppress_tokens": Only(),
    "begin_suppress_tokens": Only(),
    "sequence_bias": Only(),
    "forced_bos_token_id": Only(),
    "forced_eos_token_id": Only(),
    "watermarking_config": Only(),
    # These keys change the text.
    "stop_strings": Only(),
    "token_healing": Only(False),
}

_GGUF_PREFIX = "general.sampling."
_OPTION_BY_GGUF_KEY = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_GGUF_KEYS: KeyTable = {
    **{key: _SAMPLING_KEYS[option] for key, option in _OPTION_BY_GGUF_KEY.items()},
    "penalty_last_n": int,
    "sequence": Only(),
    "xtc_probability": Only(0),
    "mirostat": Only(0),
}


def checkpoint_sampling(settings: Mapping[str, Any], where: object) -> SamplingOptions:
    """Returns the defaults in a generation config. `do_sample: false` makes them greedy."""
    options = read_keys(settings, _GENERATION_KEYS, where)
    if not options.pop("do_sample", True):
        options["temperature"] = 0.0
    return _sampling_options(options)


def gguf_sampling(settings: Mapping[str, Any], where: object) -> SamplingOptions:
    """Returns the defaults in a header's `general.sampling` keys."""
    keys = read_keys(settings, _GGUF_KEYS, where, _GGUF_PREFIX, strict=True)
    if keys.get("penalty_last_n") == 0:  # This is llama.cpp's way to switch the penalty off.
        keys.pop("penalty_repeat", None)
    if keys.get("penalty_repeat", 1) != 1:
        # Our penalty covers the whole sequence, which llama.cpp writes as a window of -1. Any other is refused.
        read_keys(settings, {"penalty_last_n": Only(-1)}, where, _GGUF_PREFIX)
    options = {option: _undo_float32_rounding(keys[key]) for key, option in _OPTION_BY_GGUF_KEY.items() if key in keys}
    return _sampling_options(options)


def _undo_float32_rounding(value: float) -> float:
    """Returns the decimal that the publisher wrote. A header stores 0.6 as 0.60000002."""
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _sampling_options(options: dict[str, Any]) -> SamplingOptions:
    """Builds the record, in which no cut-off is a `top_k` of 0 and never a negative one."""
    if "top_k" in options:
        options["top_k"] = max(options["top_k"], 0)
    return SamplingOptions(**options)
