"""Each type's unpacking function, bit for bit against `ggufs.decoded`, and what a type takes in memory."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rapidmoe.kernels.cuda.formats.table import BLOCKS
from rapidmoe.kernels.cuda.formats.tiles import as_tile
from rapidmoe.kernels.cuda.ptx import load_four
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

from support import ggufs
from support.cuda import only_simulated

pytestmark = pytest.mark.cuda
each_kind = pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
ROWS, ROW_BLOCKS, LANES = 512, 3, 128


@triton.jit
def decode(
    words,
    block_scales,
    table,
    out,
    groups,
    unpack: tl.constexpr,
    FLOATS: tl.constexpr,
    OFFSET: tl.constexpr,
    LANES: tl.constexpr,
):
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    unpacked = unpack(words, block_scales, table, lane // groups, lane % groups, groups)
    weights = as_tile(unpacked, FLOATS, OFFSET, LANES, tl.float32)
    tl.store(out + lane[:, None] * weights.shape[1] + tl.arange(0, weights.shape[1]), weights)


def every_byte_everywhere(kind):
    """Each byte of the block takes all 256 values, so every sign pattern and every code of a scale occurs.

    Among the fp16 scales are negative, subnormal and infinite ones. The first block is all zeros.
    """
    quant_type, random = QUANT_TYPES[kind], np.random.default_rng(0)
    counting = np.arange(1, ROWS * ROW_BLOCKS).astype(np.uint8)
    blocks = np.zeros((ROWS * ROW_BLOCKS, quant_type.block_bytes), np.uint8)
    blocks[1:] = random.permuted(counting[:, None].repeat(quant_type.block_bytes, 1), axis=0)
    row_scales = random.standard_normal(ROWS, np.float32) if quant_type.has_row_scales else None
    return QuantMatrix(kind, blocks.reshape(ROWS, -1), ROW_BLOCKS * quant_type.block_weights, row_scales)


def bits(weights):
    """All NaNs count as one."""
    return np.where(np.isnan(weights), np.float32("nan"), weights).view(np.uint32)


@each_kind
@np.errstate(all="ignore")
def test_a_type_decodes_to_the_same_bits_as_in_ggml(device, kind):
    matrix = every_byte_everywhere(kind)
    with mock.patch.object(np, "take_along_axis", wraps=np.take_along_axis) as look_up:
        expected = ggufs.decoded(matrix)
    if QUANT_TYPES[kind].has_grid:
        grid_indices = [call.args[1].ravel() for call in look_up.call_args_list if call.args[0].dtype == np.float32]
        assert len(np.unique(np.concatenate(grid_indices))) == len(QUANT_TYPES[kind].lookup_table)

    (packed,) = device.dense.load_matrix(matrix)
    out = device.upload(torch.zeros(expected.shape))
    decode[(ROWS * packed.groups // LANES,)](
        words=packed.words,
        block_scales=packed.block_scales,
        table=packed.table,
        out=out,
        groups=packed.groups,
        unpack=packed.format.unpack,
        FLOATS=packed.format.floats,
        OFFSET=packed.format.offset,
        LANES=LANES,
    )
    found = device.download(out).numpy()
    if packed.row_scales is not None:
        found *= device.download(packed.row_scales).numpy().T
    np.testing.assert_array_equal(bits(found), bits(expected))


@each_kind
def test_matrices_and_experts_take_as_much_memory_as_in_a_file(device, kind):
    def file_bytes(matrix):
        return matrix.data.nbytes + (0 if matrix.row_scales is None else matrix.row_scales.nbytes)

    def device_bytes(stack):
        planes = stack.words, stack.block_scales, stack.row_scales
        return sum(plane.nbytes for plane in planes if plane is not None)

    experts = synthetic.block_experts(np.random.default_rng(0), (3, 256, 256), (kind, kind, kind))
    base = device.experts.load_base(experts)
    assert sum(map(device_bytes, [*base.inward, base.down])) == 3 * file_bytes(experts.gate)
    assert device_bytes(*device.dense.load_matrix(experts.gate[0])) == file_bytes(experts.gate[0])


def test_a_device_holds_each_lookup_table_once(device):
    experts = synthetic.block_experts(np.random.default_rng(0), (1, 8, 256), (Kind.IQ1_S, Kind.IQ2_XS, Kind.IQ1_M))
    base = device.experts.load_base(experts)
    gate, up = base.inward
    (dense,) = device.dense.load_matrix(experts.up[0])
    assert dense.table is up.table
    assert gate.table is base.down.table  # IQ1_S and IQ1_M have one grid.
    assert gate.table is not up.table


@triton.jit
def load_as_if_aligned(words, out, step):
    first, second, third, fourth = load_four(words + tl.multiple_of(step * tl.arange(0, 128), 4))
    tl.store(out + tl.arange(0, 128), first + second + third + fourth)


@only_simulated
def test_the_simulated_gpu_faults_on_a_misaligned_vector_load_as_a_real_one_does(gpu):
    words = torch.ones(1024, dtype=torch.int32, device=gpu.device)
    out = words.new_empty(128)
    load_as_if_aligned[(1,)](words, out, 4)
    assert out.tolist() == [4] * 128
    load_as_if_aligned[(1,)](words, out, 5)
    with pytest.raises(RuntimeError, match="misaligned"):
        out.tolist()


@triton.jit
def first_weights_of_row(words, out, row, groups, unpack: tl.constexpr):
    lane = tl.arange(0, 32)
    weights = unpack(words, None, None, row + 0 * lane, lane, groups)
    tl.store(out + lane, weights[0])


def test_floats_past_two_billion_words_of_one_matrix_are_found(device):
    """The memory before the last row is never touched."""
    rows, columns = 2**18 + 1, 2**13
    words = device.upload(torch.zeros(1)).new_empty(rows, columns)
    words[-1] = device.upload(torch.arange(columns, dtype=torch.float32))
    out = device.upload(torch.zeros(32))
    first_weights_of_row[(1,)](words.view(torch.int32), out, rows - 1, columns // 8, BLOCKS[Kind.F32].unpack)
    assert device.download(out).tolist() == list(range(0, 256, 8))
