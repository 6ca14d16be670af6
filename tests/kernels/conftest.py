import pytest

from rapidmoe.kernels.cpu import _native


@pytest.fixture(params=["avx512", "avx2", "portable"])
def isa(request, monkeypatch):
    """Forces each instruction set in turn. A CPU without AVX-512 runs that source on emulated instructions."""
    usable = [name for name in _native.instruction_sets() if name.removesuffix("-emulated") == request.param]
    if not usable:
        pytest.skip(f"this CPU lacks {request.param}; for AVX-512, install SIMDe (libsimde-dev) and build again")
    monkeypatch.setenv("RAPIDMOE_ISA", usable[0])
    return usable[0]
