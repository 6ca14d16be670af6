"""Checks a bundle's contents against its config. Checksums cannot do that, since a stranger may have written both."""

from pathlib import Path

import numpy as np

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import TensorSpecs
from rapidmoe.moe.arbiter import full_refine
from rapidmoe.moe.profile import Profile
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.files import ALIGNMENT_BYTES, Part, part_metadata
from rapidmoe.weights.gguf_header import read_header


def has_tensors(path: Path, specs: TensorSpecs) -> bool:
    """Tells whether a GGUF file has exactly these tensors and their metadata. It reads only the header."""
    try:
        with path.open("rb") as file:
            header = read_header(file, path, kinds={spec.kind for spec in specs.values()})
    except RapidMoEError:
        return False
    found = sorted((tensor.name, tensor.kind, tensor.shape) for tensor in header.tensors)
    declared = sorted((name, spec.kind.name, spec.shape) for name, spec in specs.items())
    is_aligned = all(tensor.offset % ALIGNMENT_BYTES == 0 for tensor in header.tensors)
    return found == declared and is_aligned and header.values == part_metadata(specs)


def has_finite_arrays(part: Part) -> bool:
    """Tells whether the unquantized tensors are finite. With an infinite bias, a router would pick an expert twice."""
    return all(np.isfinite(array).all() for array in part.arrays.values())


def profile_fits(profile: Profile, config: ModelConfig) -> bool:
    """Tells whether a profile gives a threshold for each of the model's MoE layers, at every amount to refine."""
    layers = len(config.moe_layers)
    points = len(profile.refine_grid)
    has_every_row = len(profile.scores) == len(profile.layer_factors) == layers
    if not has_every_row or points < 2 or any(len(row) != points for row in profile.scores):
        return False
    return bool(
        0 <= profile.default_refine <= full_refine(config.top_k, [True])
        and np.all(np.diff(profile.refine_grid) >= 0)
        and min(*profile.layer_factors, profile.decode_factor) > 0
    )
