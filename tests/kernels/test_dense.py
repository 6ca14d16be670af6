import numpy as np
import pytest
import torch

from rapidmoe.kernels.cpu import _native, panels
from rapidmoe.kernels.cpu.dense import CpuDense
from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.kernels.cpu.results import Results
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import MixedMatrix, quantize_matrix
from rapidmoe.weights.kinds import FLOAT_KINDS, Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.kernels import error, linear_by_gguf, make_device, make_host, unrounded_by_any_type


def test_an_instruction_set_can_be_forced(isa):
    assert make_host().stream.instruction_set == isa


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("RAPIDMOE_ISA", "mmx")
    with pytest.raises(RapidMoEError, match=r"runs only: .*portable"):
        instruction_set()


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 32, 1), (1, 352, 77), (15, 96, 48), (300, 1024, 35)])
def test_linear_matches_its_reference(isa, reference, rows, inputs, outputs):
    # The smallest rows have subnormal fp16 scales.
    blocks = quantize_matrix((torch.randn(outputs, inputs) * torch.logspace(0, -4, outputs)[:, None]).numpy())
    device, exact, real = make_device(), unrounded_by_any_type(rows, inputs), torch.randn(rows, inputs)
    ours, theirs = device.dense.load_matrix(blocks), reference.dense.load_matrix(blocks)
    sizes = theirs.norm(dim=1)
    torch.testing.assert_close(
        device.dense.linear(exact, ours) / sizes, reference.dense.linear(exact, theirs) / sizes, atol=2e-5, rtol=0
    )
    torch.testing.assert_close(
        device.dense.linear(real, ours) / sizes, reference.dense.linear(real, theirs) / sizes, atol=0.03, rtol=0
    )


@pytest.mark.parametrize("rows", [1, 21])
def test_linear_gives_each_head_its_own_matrix(isa, reference, rows):
    device, blocks = make_device(), quantize_matrix(torch.randn(23 * 48, 96).numpy())
    x = unrounded_by_any_type(rows, 25, 96)[:, 2:]
    assert (
        error(
            device.dense.linear(x, device.dense.load_matrix(blocks)),
            reference.dense.linear(x, reference.dense.load_matrix(blocks)),
        )
        < 1e-6
    )


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("rows", "heads", "inputs", "outputs"),
    [(1, 1, 512, 35), (15, 3, 352, 48), pytest.param(300, 1, 1056, 531, marks=pytest.mark.sweep)],
)
def test_linear_multiplies_by_the_weights_that_gguf_decodes(isa, reference, kind, rows, heads, inputs, outputs):
    matrix = synthetic.matrix(np.random.default_rng(0), heads * outputs, inputs, kind)
    x = unrounded_by_any_type(rows, heads, inputs)
    for dense in (make_device().dense, reference.dense):
        assert error(dense.linear(x, dense.load_matrix(matrix)), linear_by_gguf(x, matrix)) < 5e-6


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
def test_linear_gives_a_row_the_same_bits_in_any_batch(isa, kind):
    """With one thread, a task has two panels of this matrix. With three, it has one."""
    x, matrix = torch.randn(15, 352), synthetic.matrix(np.random.default_rng(0), 515, 352, kind)
    results = []
    for threads, batch_rows in ((1, 15), (3, 1), (1, 6)):
        dense = make_device(threads=threads).dense
        loaded = dense.load_matrix(matrix)
        results.append(torch.cat([dense.linear(rows, loaded) for rows in x.split(batch_rows)]))
    assert all(torch.equal(result, results[0]) for result in results)


def mixed_matrix():
    parts = ((Kind.Q4_K, 37), (Kind.F32, 4), (Kind.NVFP4, 531), (Kind.BF16, 16), (Kind.Q6_K, 1))
    return MixedMatrix(tuple(synthetic.matrix(np.random.default_rng(0), rows, 256, kind) for kind, rows in parts))


@pytest.mark.parametrize("rows", [1, 7])
def test_linear_joins_the_parts_of_a_mixed_matrix_in_one_job(isa, rows):
    host, matrix, x = make_host(), mixed_matrix(), torch.randn(rows, 256)
    dense = CpuDense(host, Results(host.stream))
    joined = dense.linear(x, dense.load_matrix(matrix))
    assert host.stream.jobs == 1
    assert torch.equal(joined, torch.cat([dense.linear(x, dense.load_matrix(part)) for part in matrix.parts], dim=1))


def test_a_mixed_matrix_is_not_divided_among_heads():
    dense = make_device().dense
    with pytest.raises(ValueError, match="must have one type"):
        dense.linear(torch.ones(1, 2, 256), dense.load_matrix(mixed_matrix()))


@pytest.mark.parametrize("kind", FLOAT_KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("rows", [1, 7])
def test_a_matrix_of_floats_rounds_no_input(isa, kind, rows):
    dense, x = make_device().dense, torch.randn(rows, 1, 301)
    matrix = synthetic.matrix(np.random.default_rng(0), 35, 301, kind)
    assert error(dense.linear(x, dense.load_matrix(matrix)), linear_by_gguf(x, matrix)) < 1e-6


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize("rows", [[], [530, 0, 17, 17, 512]])
def test_the_rows_of_a_loaded_matrix_can_be_read_back(kind, rows):
    matrix = synthetic.matrix(np.random.default_rng(0), 531, 512, kind)
    found = panels.read_rows(panels.load_matrix(make_host(1).allocate, matrix), rows)
    assert found.format == matrix[rows].format
    np.testing.assert_array_equal(found.data, matrix[rows].data)
    np.testing.assert_array_equal(found.row_scales, matrix[rows].row_scales)


@pytest.mark.parametrize("row", [-1, 30])
def test_a_row_that_the_matrix_lacks_is_not_read(row):
    loaded = panels.load_matrix(make_host(1).allocate, synthetic.matrix(np.random.default_rng(0), 30, 64))
    with pytest.raises(IndexError, match="no such row"):
        panels.read_rows(loaded, [0, row])


@pytest.mark.parametrize(("x", "complaint"), [((1, 96), "x must be"), ((1, 2, 64), "a multiple of 16")])
def test_linear_refuses_an_input_that_does_not_fit_the_matrix(x, complaint):
    dense = make_device().dense
    matrix = dense.load_matrix(synthetic.matrix(np.random.default_rng(0), 30, 64))
    with pytest.raises(ValueError, match=complaint):
        dense.linear(torch.ones(x), matrix)


def test_linear_neither_saturates_nor_overflows_half_precision(isa):
    device = make_device()
    matrix = device.dense.load_matrix(quantize_matrix(np.full((16, 4096), -127, np.float32)))
    assert device.dense.linear(torch.full((2, 4096), 1e6), matrix) == pytest.approx(-127 * 4096e6, rel=1e-5)


@pytest.mark.parametrize("rows", [1, 70])
def test_row_kernels_match_their_reference(isa, reference, rows):
    device, (x, y), weight = make_device(), torch.randn(2, rows, 768), torch.randn(768)
    for name, *args in (
        ("rms_norm", x[:, :101], weight[:101], 0.1),
        ("rms_norm", x.view(rows, 8, 96)[:, 1:6], weight.view(8, 96)[:5], 0.1),
        ("add", x, y, 0.22),
        ("add", x, weight.expand_as(x)),
        ("gate", y, x, weight / 20),
        ("activate", *x.chunk(2, 1), 1.0),
        ("rotate", x, weight.sign()),
    ):
        found, expected = (
            getattr(d.experts if name == "rotate" else d.dense, name)(*args) for d in (device, reference)
        )
        assert error(found, expected) < 1e-6, name
    assert error(device.experts.rotate(device.experts.rotate(x, weight.sign()), weight.sign(), inverse=True), x) < 1e-6


@pytest.mark.parametrize(
    ("x", "weight"),
    [
        (torch.ones(2, 8), torch.ones(9)),
        (torch.ones(2, 8).double(), torch.ones(8)),
        (torch.ones(8, 2).T, torch.ones(8)),
        (torch.ones(2, 8, 1), torch.ones(8)),
    ],
)
def test_a_wrong_shape_type_or_stride_never_reaches_a_kernel(x, weight):
    with pytest.raises(ValueError, match="must be a contiguous float32 array of shape"):
        make_device().dense.rms_norm(x, weight, 1e-6)


def test_a_graph_replays_on_what_its_inputs_hold_now(reference):
    device, x, weight = make_device(), torch.zeros(3, 256), torch.randn(256)
    replay = device.capture(lambda: device.dense.add(x, device.dense.rms_norm(x, weight * 2, 1e-6)))
    for _ in range(3):
        x.normal_()
        torch.randn(3, 256)  # would take a temporary's place, had the graph let go of it
        assert error(replay(), x + reference.dense.rms_norm(x, weight * 2, 1e-6)) < 1e-6


def test_a_crowded_pool_runs_every_task_of_every_job():
    device, x = make_device(threads=16), torch.zeros(40, 4096)
    for step in range(1, 1500):
        x = device.dense.add(x, torch.ones_like(x))
        assert x[:, 0].tolist() == [step] * 40


@pytest.mark.parametrize("count", [0, 31, (1 << 21) + 77])
def test_the_measure_of_bandwidth_reads_every_word(isa, count):
    words = np.random.default_rng(0).integers(1 << 32, size=count, dtype=np.uint32)
    assert _native.read_through(make_host().stream, words) == words.sum(dtype=np.uint32)


@pytest.mark.parametrize("width", [7, 128])
def test_layer_norm_takes_a_column_slice_whose_mean_is_far_from_zero(isa, reference, width):
    operands = 20 + torch.randn(5, width + 3)[:, 1:-2], torch.randn(width), torch.randn(width), 0.01
    assert error(make_device().dense.layer_norm(*operands), reference.dense.layer_norm(*operands)) < 1e-5


def test_the_similarity_gate_matches_the_reference_and_is_a_half_for_a_key_of_zeros(isa, reference):
    y = torch.randn(7, 400)[:, 3:334]
    queries, keys = torch.randn(2, 7, 3, 331)
    keys[0, 1] = 0
    found = make_device().dense.similarity_gate(y, queries, keys)
    assert error(found, reference.dense.similarity_gate(y, queries, keys)) < 1e-5
    assert torch.equal(found[0, 1], y[0] / 2)
