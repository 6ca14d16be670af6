"""Our ctypes declarations, against the cuda.h that Triton ships."""

import ctypes
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from rapidmoe.kernels.cuda import driver
from rapidmoe.protocols.errors import RapidMoEError

HEADERS = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
PRELUDE = """
#include <cuda.h>
#include <string_view>
#include <type_traits>
#define SPELLING(name) #name
#define EXPORTED(name) std::string_view(SPELLING(name))
// How a type is passed: as an integer of some size, as a pointer to an output of some size, or as an opaque pointer.
template <class T> constexpr int passing() {
  if constexpr (std::is_same_v<T, void*> || std::is_same_v<T, CUstream>) return 100;
  else if constexpr (std::is_pointer_v<T>) return 100 + sizeof(std::remove_pointer_t<T>);
  else return std::is_integral_v<T> || std::is_enum_v<T> ? sizeof(T) : -1;
}
template <int...> struct List {};
template <class... Arguments> List<passing<Arguments>()...> describe(CUresult(Arguments...));
static_assert(sizeof(CUresult) == sizeof(int) && CUDA_SUCCESS == 0);
"""


def passing(kind):
    if kind is ctypes.c_void_p:
        return 100
    return 100 + ctypes.sizeof(kind._type_) if issubclass(kind, ctypes._Pointer) else ctypes.sizeof(kind)


def agrees(signatures, constants):
    """The header's macros turn each call's plain name into its current symbol."""
    claims = [f"{name} == {value}" for name, value in constants.items()]
    for symbol, arguments in signatures.items():
        name, passed = symbol.removesuffix("_v2"), ", ".join(str(passing(kind)) for kind in arguments)
        claims += [f'EXPORTED({name}) == "{symbol}"', f"std::is_same_v<decltype(describe({name})), List<{passed}>>"]
    source = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{HEADERS}", "-xc++", "-"]
    errors = subprocess.run(command, input=source, capture_output=True, text=True, check=False).stderr
    assert not errors or "static assertion failed" in errors, errors
    return not errors


def test_every_symbol_argument_and_constant_agrees_with_the_header():
    constants = {name: value for name, value in vars(driver).items() if name.startswith("CU_")}
    assert len(constants) == 4
    assert agrees(driver.SIGNATURES, constants)


def test_that_check_catches_an_old_symbol_a_narrow_argument_and_a_wrong_constant():
    right = driver.SIGNATURES["cuStreamWaitValue32_v2"]
    assert not agrees({"cuStreamWaitValue32": right}, {})
    assert not agrees({"cuStreamWaitValue32_v2": [right[0], ctypes.c_uint, *right[2:]]}, {})
    assert not agrees({}, {"CU_STREAM_WAIT_VALUE_EQ": 0})


def test_a_driver_without_a_call_is_an_error_that_names_it(monkeypatch):
    monkeypatch.setattr(driver, "_library", lambda: ctypes.CDLL(None))
    driver._function.cache_clear()
    with pytest.raises(RapidMoEError, match="the CUDA driver lacks cuStreamWaitValue32_v2"):
        driver.await_flag(0, 0, 1)
