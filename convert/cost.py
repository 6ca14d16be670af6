"""Estimates the time, disk and memory that a conversion takes, from the config alone."""

import math
import shutil
from pathlib import Path

from rapidmoe.convert.texts import MAX_TOKENS
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import total_bytes
from rapidmoe.moe.recipes import NEURON, SPLIT_RECIPES, RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.layout import bundle_tensors, residual_file
from rapidmoe.weights.kinds import Kind

# This is the speed of one middling core. docs/planning.md compares the estimate with measured times.
_MULTIPLY_ADDS_PER_S = 30e9
_TABLE_WEIGHTS_PER_S = 30e6  # One core rounds a table from bf16 to Q8_0 at this rate.
_CALIBRATION_TOKENS = 18_000
_FLOAT_BYTES = 4
_GPU_ATTENTION_BYTES = 4 << 30


def conversion_seconds(config: ModelConfig, recipe_name: RecipeName, cores: int) -> float:
    """Estimates how long a conversion takes on this many CPU cores, with the built-in calibration text.

    It adds up running the source on that text, the recipe's own matrix products, and quantizing experts and tables.
    """
    recipe = SPLIT_RECIPES[recipe_name]
    per_token = sum(map(config.layer_multiply_adds, range(config.num_layers)))
    per_token += config.expert_weights * config.top_k // config.num_experts
    multiply_adds = _CALIBRATION_TOKENS * per_token
    multiply_adds += len(config.moe_layers) * recipe.conversion_products(config.expert_shape, _CALIBRATION_TOKENS)
    quantizing_s = config.expert_weights / recipe.quantized_weights_per_s
    rounded_tables = [table.spec for table in config.tables.values() if table.spec.kind == Kind.Q8_0]
    quantizing_s += sum(math.prod(spec.shape) for spec in rounded_tables) / _TABLE_WEIGHTS_PER_S
    return (multiply_adds / _MULTIPLY_ADDS_PER_S + quantizing_s) / cores


def duration(seconds: float) -> str:
    """Words an estimate in hours or minutes. It never promises less than two minutes."""
    return f"{seconds / 3600:.0f} hours" if seconds > 2 * 3600 else f"{max(seconds / 60, 2):.0f} minutes"


def conversion_bytes(config: ModelConfig, recipe: RecipeName, stages: int) -> int:
    """Returns the disk space for the bundle, and for two copies of the hidden states that are saved for resuming."""
    files = bundle_tensors(config, SPLIT_RECIPES[recipe], stages)
    return sum(map(total_bytes, files.values())) + _progress_bytes(config)


def _progress_bytes(config: ModelConfig) -> int:
    return 2 * MAX_TOKENS * sum(config.intermediate_widths) * _FLOAT_BYTES


def gpu_bytes(config: ModelConfig) -> int:
    """Returns a generous estimate of the memory that a conversion takes on a GPU."""
    # Each factor allows for that many float32 tensors of the size, temporaries included.
    hidden_states_and_statistics = MAX_TOKENS * (2 * sum(config.intermediate_widths) + 3 * config.hidden_size)
    covariance_and_factors = 16 * config.hidden_size**2
    one_expert = 32 * config.expert_width * config.hidden_size
    return _FLOAT_BYTES * (hidden_states_and_statistics + covariance_and_factors + one_expert) + _GPU_ATTENTION_BYTES


def missing_bytes(config: ModelConfig, recipe: RecipeName, stages: int, out: Path, mtp_bytes: int) -> int:
    """Returns the disk space that a conversion still needs, given what it has already written to `out`.

    `mtp_bytes` is the size of any head for multi-token prediction, which the config does not describe.
    """
    written_bytes = sum(path.stat().st_size for path in out.glob("*.gguf"))
    return max(conversion_bytes(config, recipe, stages) + mtp_bytes - written_bytes, 0)


def missing_second_stage_bytes(config: ModelConfig, out: Path) -> int:
    """Returns the disk space that adding the second stage to the bundle in `out` still needs."""
    missing_layers = sum(not (out / residual_file(layer, stage=2)).exists() for layer in config.moe_layers)
    return missing_layers * total_bytes(NEURON.host_tensors(config.expert_shape, stage=2)) + _progress_bytes(config)


def require_room(needs: dict[Path, int]) -> None:
    """Raises unless each folder's disk has room for these bytes. The folders need not exist, and may share a disk."""
    folders_by_disk: dict[int, list[Path]] = {}
    for folder, size_bytes in needs.items():
        if size_bytes:
            folders_by_disk.setdefault(_nearest_existing(folder).stat().st_dev, []).append(folder)
    for folders in folders_by_disk.values():
        needed_bytes = sum(needs[folder] for folder in folders)
        free_bytes = shutil.disk_usage(_nearest_existing(folders[0])).free
        if needed_bytes > free_bytes:
            raise RapidMoEError(
                f"This needs {needed_bytes / 1e9:.2f} GB more in {' and '.join(map(str, folders))}, and "
                f"{free_bytes / 1e9:.2f} GB are free. Make room, or choose another disk: --out or RAPIDMOE_HOME for "
                "bundles, HF_HUB_CACHE for downloads."
            )


def _nearest_existing(folder: Path) -> Path:
    """Returns the folder or its nearest parent that exists, which shows the disk that it will be on."""
    absolute = folder.absolute()
    return next(path for path in (absolute, *absolute.parents) if path.exists())
