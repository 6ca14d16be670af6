import pytest
import torch

from support.kernels import error, make_device
from support.streams import CALLS, operands_for

each_call = pytest.mark.parametrize("call", CALLS)


@each_call
@pytest.mark.parametrize(("rows", "count", "size"), [(1, 4, 2560), (19, 3, 101), (2, 8, 32), (3, 1, 96)])
def test_the_operations_on_streams_match_their_reference(isa, reference, call, rows, count, size):
    by_row, weights = operands_for(call, rows, count, size)
    found, expected = (CALLS[call](device, *by_row, *weights) for device in (make_device(), reference))
    assert max(map(error, found, expected)) < 5e-6


@each_call
def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(call):
    by_row, weights = operands_for(call, rows=19, count=4, size=288)
    together = CALLS[call](make_device(threads=3), *by_row, *weights)
    alone = CALLS[call](make_device(threads=1), *(each[11:12] for each in by_row), *weights)
    assert all(torch.equal(whole[11:12], single) for whole, single in zip(together, alone, strict=True))


def test_huge_logits_give_a_finite_mix_and_a_nan_stays_in_its_row():
    (streams, y), (projection, *weights) = operands_for("block", rows=3, count=4, size=64)
    streams[1, 2, 7] = torch.nan
    for output in CALLS["block"](make_device(), streams, y, 1e4 * projection, *weights):
        assert output[0::2].isfinite().all()
        assert output[1].isnan().all()


def test_operands_of_the_wrong_shape_are_refused():
    device = make_device()
    (streams, y), (projection, *weights) = operands_for("block", rows=2, count=4, size=64)
    with pytest.raises(ValueError, match=r"projection must be .* \(24, 256\)"):
        CALLS["block"](device, streams, y, projection[:-1], *weights)
    with pytest.raises(ValueError, match="mix must be"):
        device.dense.write_streams(streams, y[:, 5:], torch.ones(2, 4), torch.ones(2, 4, 3), 1.0)
    with pytest.raises(ValueError, match="from 1 to 8 streams"):
        device.dense.average_streams(torch.ones(1, 9, 32))
