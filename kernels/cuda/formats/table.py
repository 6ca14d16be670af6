"""Lists the formats: one for each quant type, and one for each of the `neuron` recipe's three codes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rapidmoe.kernels.cuda.formats import codes, floats, grids, k_quants, nonlinear, small_blocks
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import BASE_CODE, FIRST_STAGE_CODE, SECOND_STAGE_CODE, Code

GROUP = 32
_FLOAT_GROUP = 8  # Threads that each read so few floats read neighbouring addresses.


@triton.jit
def same_column(position: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return position


class Format(NamedTuple):
    """Tells the product kernels how to read a matrix.

    Attributes:
        unpack: The format's function.
        column: Maps a position among a row's unpacked weights to that weight's column, given the row's length. All
            quant types unpack in the order of the columns, so that the parts of a mixed matrix can share their inputs.
        offset: This is subtracted from every level.
        many_registers: A thread that unpacked eight groups at once would spill.
        floats: `unpack` gives the weights themselves, and not levels and scales.
        tile_dtype: The type in which the tensor cores get the weights and the inputs. They read float32 as TF32.
    """

    unpack: Any
    column: Any = same_column
    offset: int = 0
    many_registers: bool = False
    floats: bool = False
    tile_dtype: torch.dtype = torch.bfloat16

    @property
    def group_weights(self) -> int:
        return _FLOAT_GROUP if self.floats else GROUP


# This has one entry for each row of weights/quant_types.py.
BLOCKS = {
    Kind.F32: Format(floats.f32, floats=True, tile_dtype=torch.float32, many_registers=True),
    # TF32 holds every fp16 weight, as bf16 does not. In fp16 itself, a large input would overflow.
    Kind.F16: Format(floats.f16, floats=True, tile_dtype=torch.float32),
    Kind.BF16: Format(floats.bf16, floats=True),
    Kind.Q2_0: Format(small_blocks.q2_0, offset=1),
    Kind.Q4_0: Format(small_blocks.q4_0, offset=8),
    Kind.Q4_1: Format(small_blocks.q4_1),
    Kind.Q5_0: Format(small_blocks.q5_0, offset=16),
    Kind.Q5_1: Format(small_blocks.q5_1),
    Kind.Q8_0: Format(small_blocks.q8_0),
    Kind.Q2_K: Format(k_quants.q2_k),
    Kind.Q3_K: Format(k_quants.q3_k, offset=4, many_registers=True),
    Kind.Q4_K: Format(k_quants.q4_k),
    Kind.Q5_K: Format(k_quants.q5_k, many_registers=True),
    Kind.Q6_K: Format(k_quants.q6_k, offset=32, many_registers=True),
    Kind.IQ1_S: Format(grids.iq1_s, offset=grids.IQ1_OFFSET),
    Kind.IQ1_M: Format(grids.iq1_m, offset=grids.IQ1_OFFSET),
    Kind.IQ2_XXS: Format(grids.iq2_xxs),
    Kind.IQ2_XS: Format(grids.iq2_xs),
    Kind.IQ2_S: Format(grids.iq2_s),
    Kind.IQ3_XXS: Format(grids.iq3_xxs),
    Kind.IQ3_S: Format(grids.iq3_s),
    Kind.IQ4_NL: Format(nonlinear.iq4_nl),
    Kind.IQ4_XS: Format(nonlinear.iq4_xs),
    Kind.MXFP4: Format(nonlinear.mxfp4),
    Kind.NVFP4: Format(nonlinear.nvfp4),
}
CODES = {
    BASE_CODE: Format(codes.base_codes, column=codes.base_column, offset=codes.TOP_LEVEL),
    FIRST_STAGE_CODE: Format(codes.first_stage_codes, column=codes.residual_column, offset=codes.TOP_LEVEL),
    SECOND_STAGE_CODE: Format(codes.second_stage_codes, column=codes.residual_column, offset=codes.TOP_LEVEL),
}
# These are for vectors that whole tiles do not fill.
CODES_WITH_TAIL = {
    BASE_CODE: Format(codes.base_codes_with_tail, column=codes.base_column_with_tail, offset=codes.TOP_LEVEL),
    FIRST_STAGE_CODE: Format(
        codes.first_stage_codes_with_tail, column=codes.residual_column_with_tail, offset=codes.TOP_LEVEL
    ),
    SECOND_STAGE_CODE: Format(codes.second_stage_codes, column=codes.residual_column_with_tail, offset=codes.TOP_LEVEL),
}


def coded_format(code: Code, hidden: int) -> Format:
    """Returns the format of vectors of `hidden` weights."""
    return (CODES_WITH_TAIL if code.tail_weights(hidden) else CODES)[code]
