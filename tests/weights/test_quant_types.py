"""The table of quant types, and what follows from it."""

import gguf
import numpy as np
import pytest

from rapidmoe.kernels.cpu import _native, panels
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import BlockExperts, QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import expert_bytes
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.ggufs import decoded
from support.kernels import make_host

each_type = pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)


def test_the_cpu_kernels_have_the_tables_types_with_the_same_sizes():
    in_kernels = [
        (each.id, each.block_weights, each.block_bytes, each.table_words, each.has_row_scales)
        for each in _native.quant_types()
    ]
    in_table = [
        (
            int(kind),
            row.block_weights,
            row.block_bytes,
            len(row.lookup_table) if row.has_grid else 0,
            row.has_row_scales,
        )
        for kind, row in QUANT_TYPES.items()
    ]
    assert sorted(in_kernels) == sorted(in_table)


def test_the_gpu_kernels_have_a_format_for_each_of_the_tables_types():
    pytest.importorskip("triton")
    from rapidmoe.kernels.cuda.formats.table import BLOCKS

    assert BLOCKS.keys() == QUANT_TYPES.keys()


def test_a_matrix_of_a_type_without_kernels_is_refused_by_name():
    with pytest.raises(ValueError, match="no kernel reads a matrix of type Q8_K"):
        QuantMatrix(kind=gguf.GGMLQuantizationType.Q8_K, data=np.zeros((1, 292), np.uint8), columns=256)


@each_type
def test_an_experts_planes_give_back_its_gguf_bytes(kind):
    experts = synthetic.block_experts(np.random.default_rng(0), (1, 300, 256), (kind, kind, kind))
    planes = experts.planes(0)
    assert [(plane.dtype, plane.shape) for plane in planes] == experts.format.plane_specs
    again = BlockExperts.of_one(experts.format, planes)
    for name, matrix in vars(experts).items():
        np.testing.assert_array_equal(getattr(again, name).data, matrix.data)
        np.testing.assert_array_equal(getattr(again, name).row_scales, matrix.row_scales)


@each_type
def test_the_cpu_holds_matrices_and_experts_in_as_many_bytes_as_a_gguf(kind):
    random, host = np.random.default_rng(0), make_host(1)
    row_scale_bytes = 4 if kind == Kind.NVFP4 else 0
    matrix = synthetic.matrix(random, 48, 96, kind)
    panels.load_matrix(host.allocate, matrix)
    assert host.allocated_bytes == matrix.data.nbytes + 48 * row_scale_bytes == matrix.format.size_bytes

    experts = synthetic.block_experts(random, (2, 96, 256), (kind, kind, kind))
    stored_bytes = experts.gate.data.nbytes + experts.up.data.nbytes + experts.down.data.nbytes
    stored_bytes += 2 * (96 + 96 + 256) * row_scale_bytes
    host.hold_experts(experts)
    assert host.allocated_bytes - matrix.format.size_bytes == stored_bytes == 2 * expert_bytes(experts.format)


@each_type
def test_random_weights_average_zero_and_keep_the_size_of_an_input(kind):
    weights = synthetic.matrix(np.random.default_rng(0), 64, 512, kind).dequantize()
    assert abs(weights.mean()) < 0.1 * weights.std()
    assert 0.3 < weights.std() * 512**0.5 < 3


@each_type
@pytest.mark.parametrize("tokens", [[], [3], [19, 0, 3, 3]])
def test_an_embedding_of_any_type_gives_the_rows_that_gguf_decodes(kind, tokens):
    matrix = synthetic.matrix(np.random.default_rng(0), 20, 96, kind)
    np.testing.assert_array_equal(matrix[tokens].dequantize(), decoded(matrix)[tokens])
