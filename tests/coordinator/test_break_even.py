import pytest

from rapidmoe.coordinator.break_even import break_even


@pytest.mark.parametrize(
    ("split_s", "streamed_s", "expected"),
    [
        (1 / 128, {512: 9.0, 2048: 12.0}, 1366),  # 8 s, and then 1/512 s a row
        (1 / 128, {512: 8.5, 2048: 8.0}, 1024),  # noise must not make rows pay
        (1.0, {512: 9.0, 2048: 12.0}, 512),  # nothing shorter was timed
        (1 / 400, {512: 9.0, 2048: 12.0}, None),  # only past a chunk's length
        (1 / 512, {512: 9.0, 2048: 12.0}, None),
    ],
)
def test_prompts_are_streamed_from_where_the_two_times_cross(split_s, streamed_s, expected):
    assert break_even(split_s, streamed_s, chunk_rows=8192) == expected
