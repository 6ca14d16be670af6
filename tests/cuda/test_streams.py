import pytest
import torch

from rapidmoe.gpu_worker.selftest.check import worst_error

from support.cuda import results
from support.streams import CALLS, operands_for

pytestmark = pytest.mark.cuda

SHAPES = [
    (17, 3, 96),  # Neither the rows, the streams nor the columns fill their tiles.
    pytest.param(1, 4, 288, marks=pytest.mark.sweep),
    pytest.param(2, 8, 64, marks=pytest.mark.sweep),
    pytest.param(2, 1, 64, marks=pytest.mark.sweep),
    pytest.param(1, 4, 7168, marks=pytest.mark.sweep),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("rows", "count", "size"), SHAPES)
def test_the_operations_on_streams_match_their_reference(device, reference, call, rows, count, size):
    by_row, weights = operands_for(call, rows, count, size)
    assert worst_error(*(results(each, CALLS[call], *by_row, *weights) for each in (device, reference))) < 2e-5


def test_huge_logits_give_a_finite_mix_and_a_nan_stays_in_its_row(device):
    (streams, y), (projection, *weights) = operands_for("block", rows=3, count=3, size=96)
    streams[1, 2, 7] = torch.nan
    for output in results(device, CALLS["block"], streams, y, 1e4 * projection, *weights):
        assert output[0::2].isfinite().all()
        assert output[1].isnan().all()
