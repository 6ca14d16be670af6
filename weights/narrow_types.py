"""Defines the numbers of 8 and 4 bits in which checkpoints are published. Their scales are tensors of their own."""

import numpy as np
from numpy.typing import NDArray

FP8 = "F8_E4M3"
E8M0 = "F8_E8M0"  # It is a power of two, and serves only as a scale.
FP4 = "F4_E2M1"  # MXFP4 and NVFP4 differ only in their scales.
INT4 = "INT4"


def _fp8_values() -> NDArray[np.float64]:
    """Returns the value of each FP8 byte, which has a sign, four bits of exponent and three of mantissa."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    # The exponent's bias is 7. An exponent of 0 marks a subnormal, mantissa / 8 x 2^-6, which is mantissa / 4 x 2^-7.
    magnitudes = np.where(exponents > 0, 1 + mantissas / 8, mantissas / 4) * 2.0 ** (exponents - 7)
    magnitudes[-1] = np.nan  # The format has no infinity, and all ones is NaN.
    return np.concatenate([magnitudes, -magnitudes])


def _two_to_a_byte(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns each byte's two values, given those of the 16 nibbles. The low nibble comes first."""
    high, low = np.divmod(np.arange(256), 16)
    return np.stack([values[low], values[high]], axis=1)


_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = {
    FP8: _fp8_values(),
    E8M0: np.append(2.0 ** np.arange(-127, 128), np.nan),
    FP4: _two_to_a_byte(np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])),
    INT4: _two_to_a_byte(np.arange(-8.0, 8.0)),
}

# This maps each type to a table [256, values in a byte].
NARROW_TYPES: dict[str, NDArray[np.float32]] = {
    name: values.astype(np.float32).reshape(256, -1) for name, values in _VALUES.items()
}
