import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from rapidmoe.kernels.cpu.dense import CpuDense
from rapidmoe.kernels.cpu.results import Results

from support.delta import SLOTS, STEPS, Convolution, DeltaRule, Piece, batch_of_pieces
from support.kernels import error, make_device, make_host

OPERATIONS = [
    Convolution(channels=301, taps=4),
    Convolution(channels=32, taps=2),
    DeltaRule(key_heads=2, value_heads=4, key_dim=32, value_dim=96),
    DeltaRule(key_heads=2, value_heads=6, key_dim=160, value_dim=32, tiled=True),
    DeltaRule(key_heads=1, value_heads=1, key_dim=64, value_dim=160),
    Convolution(channels=150, taps=4, dilation=3),
    DeltaRule(key_heads=2, value_heads=4, key_dim=96, value_dim=64, lower_bound=-5.0),
]
each_kind = pytest.mark.parametrize("operation", [OPERATIONS[0], OPERATIONS[2]], ids=["convolution", "delta rule"])


def in_two_steps(dense, operation, x, weights):
    state = dense.new_state(1, operation.state_shape)
    first = operation.run(dense, x[:70], weights, state, batch_of_pieces([Piece(70, -1, 0)]))
    second = operation.run(dense, x[70:], weights, state, batch_of_pieces([Piece(len(x) - 70, 0, 0)]))
    return torch.cat([first, second]), state


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("shared_part", [0, 30], ids=["random keys", "similar keys"])
def test_the_reference_matches_the_recurrence_of_transformers(reference, tiled, shared_part):
    rule = DeltaRule(key_heads=2, value_heads=6, key_dim=32, value_dim=64, tiled=tiled)
    x, weights = rule.inputs(200), rule.weights()
    q, k, v, a, b = rule.split(x)
    k += shared_part * torch.randn(k.shape[1:])
    a[::50] += 100
    if tiled:
        q, k = q.repeat(1, 3, 1), k.repeat(1, 3, 1)
    log_decay = weights.decay_rate * softplus(a + weights.dt_bias)
    expected, expected_state = qwen.torch_recurrent_gated_delta_rule(
        *(each[None] for each in (q, k, v, log_decay, b.sigmoid())),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    found, state = in_two_steps(reference.dense, rule, x, weights)
    assert error(found, expected[0]) < 1e-5
    assert error(state[0], expected_state[0]) < 1e-5


def test_with_a_decay_for_each_channel_the_reference_matches_transformers_too(reference):
    from transformers.models.glm5_next.modeling_glm5_next import recurrent_kimi_delta_attention

    rule = DeltaRule(key_heads=3, value_heads=3, key_dim=32, value_dim=64, lower_bound=-5.0)
    x, weights = rule.inputs(200), rule.weights()
    q, k, v, a, b = rule.split(x)
    log_decay = -5 * (-weights.decay_rate[:, None] * (a + weights.dt_bias)).sigmoid()
    expected, expected_state = recurrent_kimi_delta_attention(
        *(each[None] for each in (q, k, v, log_decay, b.sigmoid())),
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    found, state = in_two_steps(reference.dense, rule, x, weights)
    assert error(found, expected[0]) < 1e-5
    assert error(state[0], expected_state[0]) < 1e-5


def test_the_reference_matches_the_convolution_of_transformers(reference):
    convolution = Convolution(channels=20, taps=4)
    x, weights = convolution.inputs(75), convolution.weights()
    expected = qwen.causal_conv1d_fn(x[:, 1:-2].T[None], weights.T, activation="silu")[0].T
    assert error(in_two_steps(reference.dense, convolution, x, weights)[0], expected) < 1e-6


@pytest.mark.parametrize("operation", OPERATIONS, ids=str)
def test_mixed_steps_and_snapshots_match_the_reference(isa, reference, operation):
    dense, weights = make_device().dense, operation.weights()
    ours, theirs = (each.new_state(SLOTS, operation.state_shape) for each in (dense, reference.dense))
    ours[:] = torch.nan  # A failed request may leave that behind.
    for pieces in STEPS:
        batch = batch_of_pieces(pieces)
        x = operation.inputs(len(batch.positions))
        expected = operation.run(reference.dense, x, weights, theirs, batch)
        assert error(operation.run(dense, x, weights, ours, batch), expected) < 1e-5


@pytest.mark.parametrize("operation", [OPERATIONS[0], OPERATIONS[2], OPERATIONS[-1]], ids=str)
def test_no_bit_depends_on_chunking_batching_or_threads(isa, operation):
    x, weights, alone = operation.inputs(140), operation.weights(), make_device(threads=1).dense
    expected_state = alone.new_state(1, operation.state_shape)
    expected = operation.run(alone, x, weights, expected_state, batch_of_pieces([Piece(140, -1, 0)]))
    for threads, size in ((2, 1), (5, 2), (13, 67)):
        dense = make_device(threads=threads).dense
        state, found = dense.new_state(2, operation.state_shape), []
        for rows in x.split(size):
            batch = batch_of_pieces([Piece(3, 0, 0), Piece(len(rows), 1, 1)])
            neighbour = torch.full((3, x.shape[1]), torch.nan)
            found.append(operation.run(dense, torch.cat([neighbour, rows]), weights, state, batch)[3:])
        assert torch.equal(torch.cat(found), expected)
        assert torch.equal(state[1], expected_state[0])


@each_kind
def test_a_graph_follows_the_rows_and_slots_that_its_batch_holds_at_each_replay(reference, operation):
    device, x, weights = make_device(), operation.inputs(4), operation.weights()
    ours, theirs = (each.dense.new_state(3, operation.state_shape) for each in (device, reference))
    batch = batch_of_pieces([Piece(2, -1, -1)] * 2)
    replay = device.capture(lambda: operation.run(device.dense, x, weights, ours, batch))
    for pieces in (
        [Piece(1, -1, 2), Piece(3, -1, 0)],
        [Piece(4, 0, 0), Piece(0, 2, 1)],
        [Piece(2, 1, 1), Piece(2, 0, 2)],
    ):
        for tensor, values in zip(batch.tensors, batch_of_pieces(pieces).tensors, strict=True):
            tensor.copy_(values)
        x.normal_()
        assert error(replay(), operation.run(reference.dense, x, weights, theirs, batch)) < 1e-5


@each_kind
def test_a_step_that_keeps_no_state_needs_no_slot(reference, operation):
    operands = operation.inputs(7), operation.weights()
    batch = batch_of_pieces([Piece(3, -1, -1), Piece(4, -1, -1)])
    found, expected = (
        operation.run(dense, *operands, dense.new_state(0, operation.state_shape), batch)
        for dense in (make_device().dense, reference.dense)
    )
    assert error(found, expected) < 1e-5


@each_kind
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("read_slots", [0, 3]),
        ("read_slots", [-2, 1]),
        ("write_slots", [0, 3]),
        ("write_slots", [2, 2]),
        ("write_slots", [1, 2]),
        ("row_starts", [-1, 2, 4]),
        ("row_starts", [0, 5, 4]),
        ("row_starts", [0, 2, 5]),
    ],
)
def test_rows_or_slots_that_do_not_exist_or_that_collide_are_refused(operation, field, values):
    dense, batch = make_device().dense, batch_of_pieces([Piece(2, 0, 0), Piece(2, 1, 1)])
    getattr(batch, field)[:] = torch.tensor(values)
    with pytest.raises(IndexError):
        operation.run(dense, operation.inputs(4), operation.weights(), dense.new_state(3, operation.state_shape), batch)


@each_kind
def test_a_state_of_another_shape_is_refused(operation):
    dense, batch = make_device().dense, batch_of_pieces([Piece(1, 0, 0)])
    state = dense.new_state(1, operation.state_shape[::-1])
    with pytest.raises(ValueError, match="state must be"):
        operation.run(dense, operation.inputs(1), operation.weights(), state, batch)


def test_new_state_is_zero_and_counts_as_the_hosts_memory():
    host = make_host()
    state = CpuDense(host, Results(host.stream)).new_state(3, (5, 7))
    assert torch.equal(state, torch.zeros(3, 5, 7))
    assert host.allocated_bytes == state.nbytes
