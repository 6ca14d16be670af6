"""What a conversion will take, from the config alone."""

import math
import shutil
from pathlib import Path

from rapidmoe.convert.texts import MAX_TOKENS
from rapidmoe.layers.config import ModelConfig
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.layout import bundle_slots, layer_slots, total_bytes

# Of one core, fitted to the conversions in docs/performance.md.
_PRODUCTS_PER_S = 30e9
_TOKENS = 18_000


def conversion_seconds(config: ModelConfig, recipe: RecipeName, cores: int) -> float:
    others = sum(math.prod(slot.shape) for n in range(config.layers) for slot in layer_slots(config, n).values())
    products = _TOKENS * (others + config.expert_weights * config.top_k // config.experts)
    products += len(config.moe_layers) * SPLIT_RECIPES[recipe].conversion_products(config.expert_shape, _TOKENS)
    quantizing_s = config.expert_weights / SPLIT_RECIPES[recipe].quantized_weights_per_s
    return (products / _PRODUCTS_PER_S + quantizing_s) / cores


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.0f} hours" if seconds > 2 * 3600 else f"{max(seconds / 60, 2):.0f} minutes"


def conversion_bytes(config: ModelConfig, recipe: RecipeName) -> int:
    """The bundle, and two copies of the hidden states beside it."""
    files = bundle_slots(config, SPLIT_RECIPES[recipe])
    return sum(map(total_bytes, files.values())) + 2 * MAX_TOKENS * config.hidden * 4


def gpu_bytes(config: ModelConfig) -> int:
    """A generous estimate: hidden states and their statistics, the covariance's factors, an expert, and attention."""
    return 4 * config.hidden * (5 * MAX_TOKENS + 16 * config.hidden + 32 * config.expert_width) + (4 << 30)


def missing_bytes(config: ModelConfig, recipe: RecipeName, out: Path) -> int:
    return max(conversion_bytes(config, recipe) - sum(path.stat().st_size for path in out.glob("*.gguf")), 0)


def require_room(needs: dict[Path, int]) -> None:
    """The folders need not exist yet, and may share a disk."""
    homes = {
        folder: next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        for folder in needs
    }
    for home in homes.values():
        sharing = [folder for folder in needs if homes[folder].stat().st_dev == home.stat().st_dev and needs[folder]]
        if (needed := sum(needs[folder] for folder in sharing)) > (free := shutil.disk_usage(home).free):
            raise RapidMoEError(
                f"This needs {needed / 1e9:.2f} GB more in {' and '.join(map(str, sharing))}, and {free / 1e9:.2f} GB "
                "are free. Make room, or choose another disk: --out or RAPIDMOE_HOME for bundles, HF_HUB_CACHE for "
                "downloads."
            )
