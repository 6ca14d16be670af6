import pytest
import torch

from rapidmoe.gpu_worker.selftest.check import worst_error

from support.cuda import results
from support.delta import SLOTS, STEPS, Convolution, DeltaRule, Piece, batch_of_pieces

pytestmark = pytest.mark.cuda
CONVOLUTION = Convolution(channels=157, taps=4)
DELTA_RULE = DeltaRule(key_heads=2, value_heads=4, key_dim=32, value_dim=64)
BY_CHANNEL = DeltaRule(key_heads=1, value_heads=2, key_dim=32, value_dim=32, lower_bound=-5.0)
OTHER_SHAPES = [
    Convolution(channels=32, taps=2),
    Convolution(channels=32, taps=11),
    Convolution(channels=70, taps=4, dilation=3),
    DeltaRule(key_heads=2, value_heads=6, key_dim=96, value_dim=32, tiled=True),
    DeltaRule(key_heads=1, value_heads=1, key_dim=160, value_dim=96),
    DeltaRule(key_heads=1, value_heads=2, key_dim=128, value_dim=128),
    DeltaRule(key_heads=2, value_heads=2, key_dim=96, value_dim=64, lower_bound=-2.5),
]
TOLERANCES = {Convolution: 5e-6, DeltaRule: 5e-3}  # Prefill multiplies in TF32, which has 10 bits of mantissa.
each_kind = pytest.mark.parametrize("operation", [CONVOLUTION, DELTA_RULE], ids=["convolution", "delta rule"])


def upload_weights(device, weights):
    if isinstance(weights, torch.Tensor):
        return device.upload(weights)
    return weights._replace(decay_rate=device.upload(weights.decay_rate), dt_bias=device.upload(weights.dt_bias))


def run_step(device, operation, x, weights, state, pieces):
    def run(device, x, batch):
        return operation.run(device.dense, x, upload_weights(device, weights), state, batch)

    return results(device, run, x, batch_of_pieces(pieces))


def run_first_step(device, operation, x, weights, pieces):
    return run_step(device, operation, x, weights, device.dense.new_state(0, operation.state_shape), pieces)


@pytest.mark.parametrize(
    "operation",
    [CONVOLUTION, DELTA_RULE, BY_CHANNEL, *(pytest.param(each, marks=pytest.mark.sweep) for each in OTHER_SHAPES)],
    ids=str,
)
def test_mixed_steps_and_snapshots_match_the_reference(device, reference, operation):
    weights = operation.weights()
    states = {each: each.dense.new_state(SLOTS, operation.state_shape) for each in (device, reference)}
    states[device].fill_(torch.nan)
    for pieces in STEPS:
        x = operation.inputs(sum(piece.rows for piece in pieces))
        found, expected = (run_step(each, operation, x, weights, state, pieces) for each, state in states.items())
        assert worst_error(found, expected) < TOLERANCES[type(operation)]


def test_decode_keeps_the_precision_of_float32(device, reference):
    operands = DELTA_RULE.inputs(2), DELTA_RULE.weights()
    before, pieces = torch.randn(3, *DELTA_RULE.state_shape), [Piece(1, 0, 2), Piece(1, 1, 1)]
    ours, theirs = device.upload(before), before.clone()
    found = run_step(device, DELTA_RULE, *operands, ours, pieces)
    expected = run_step(reference, DELTA_RULE, *operands, theirs, pieces)
    assert worst_error([*found, device.download(ours)], [*expected, theirs]) < 5e-6


def test_prefill_stays_accurate_when_the_keys_are_alike(device, reference):
    x, weights = DELTA_RULE.inputs(40), DELTA_RULE.weights()
    q, k, _, _, b = DELTA_RULE.split(x)
    shared = 10 * torch.randn(k.shape[1:])
    q += shared
    k += shared
    b += 5
    found, expected = (
        run_first_step(each, DELTA_RULE, x, weights, [Piece(40, -1, -1)]) for each in (device, reference)
    )
    assert worst_error(found, expected) < 0.02


def test_prefill_stays_accurate_when_every_channel_decays_as_fast_as_it_may(device, reference):
    x, weights = BY_CHANNEL.inputs(32), BY_CHANNEL.weights()
    weights.dt_bias.fill_(1e5)
    q, k, *_ = BY_CHANNEL.split(x)
    q += 2 * k  # A row's output is now nearly q . k times its own value, and that product must not cancel.
    found, expected = (
        run_first_step(each, BY_CHANNEL, x, weights, [Piece(32, -1, -1)]) for each in (device, reference)
    )
    assert worst_error(found, expected) < TOLERANCES[DeltaRule]


def test_a_lower_bound_at_which_prefill_would_overflow_is_refused(device):
    rule = BY_CHANNEL._replace(lower_bound=-6.0)
    with pytest.raises(ValueError, match="lower bound"):
        run_first_step(device, rule, rule.inputs(2), rule.weights(), [Piece(2, -1, -1)])


@each_kind
def test_a_failed_sequence_does_not_reach_its_neighbours(device, operation):
    x = operation.inputs(9)
    x[3:6] = torch.nan
    (found,) = run_first_step(device, operation, x, operation.weights(), [Piece(3, -1, -1)] * 3)
    assert found.isfinite().flatten(1).all(1).tolist() == [True] * 3 + [False] * 3 + [True] * 3


@each_kind
@pytest.mark.parametrize("rows", [1, 3])
def test_a_slot_that_the_state_lacks_is_neither_read_nor_written(device, reference, operation, rows):
    operands = operation.inputs(2 * rows), operation.weights()
    state = device.dense.new_state(2, operation.state_shape).fill_(torch.nan)
    found = run_step(device, operation, *operands, state, [Piece(rows, 2, -7), Piece(rows, -7, 2)])
    expected = run_first_step(reference, operation, *operands, [Piece(rows, -1, -1)] * 2)
    assert worst_error(found, expected) < TOLERANCES[type(operation)]
    assert device.download(state).isnan().all()


def test_each_of_many_sequences_finds_its_chunks(device, reference):
    pieces = [Piece(1 + index * 7 % 19, -1, -1) for index in range(37)]
    operands = CONVOLUTION.inputs(sum(piece.rows for piece in pieces)), CONVOLUTION.weights()
    found, expected = (run_first_step(each, CONVOLUTION, *operands, pieces) for each in (device, reference))
    assert worst_error(found, expected) < TOLERANCES[Convolution]


@each_kind
def test_a_graph_follows_the_slots_that_its_batch_holds_at_each_replay(device, reference, operation):
    x, weights = operation.inputs(2), operation.weights()
    ours, theirs = (each.dense.new_state(3, operation.state_shape) for each in (device, reference))
    batch = batch_of_pieces([Piece(1, -1, -1)] * 2).map(device.upload)
    uploaded_x = device.upload(x)
    uploaded = upload_weights(device, weights)
    replay = device.capture(lambda: operation.run(device.dense, uploaded_x, uploaded, ours, batch))
    for pieces in ([Piece(1, -1, 2), Piece(1, -1, 0)], [Piece(1, 0, 0), Piece(1, 2, 1)]):
        for tensor, values in zip(batch.tensors, batch_of_pieces(pieces).tensors, strict=True):
            tensor.copy_(values)
        assert (
            worst_error([device.download(replay())], run_step(reference, operation, x, weights, theirs, pieces)) < 5e-6
        )


@each_kind
def test_a_state_of_another_shape_is_refused(device, operation):
    state = device.dense.new_state(1, operation.state_shape[::-1])
    with pytest.raises(ValueError, match="state must be"):
        run_step(device, operation, operation.inputs(1), operation.weights(), state, [Piece(1, 0, 0)])
