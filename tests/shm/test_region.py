import os

import pytest

from rapidmoe.shm.region import create_shared, map_shared


def test_a_region_is_shared_under_a_python_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    fd = create_shared("test", 4096)
    writer = map_shared(fd)
    reader = map_shared(fd)
    writer[-1] = 7
    assert reader.tolist() == [0] * 4095 + [7]
    assert not os.get_inheritable(fd)
    os.close(fd)


def test_a_region_that_the_kernel_refuses_is_an_error_with_its_cause():
    with pytest.raises(OSError, match="Cannot create shared memory: Invalid argument"):
        create_shared("x" * 300, 4096)
