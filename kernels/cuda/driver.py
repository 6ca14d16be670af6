"""Makes the few calls into the CUDA driver that torch does not offer. The tests compare this file with cuda.h."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

from rapidmoe.protocols.errors import RapidMoEError

# The keys are exported names. Where one ends in _v2, the plain name is an older call. Each returns a CUresult.
SIGNATURES: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemHostGetDevicePointer_v2": [POINTER(c_ulonglong), c_void_p, c_uint],
    "cuStreamWriteValue32_v2": [c_void_p, c_ulonglong, c_uint, c_uint],
    "cuStreamWaitValue32_v2": [c_void_p, c_ulonglong, c_uint, c_uint],
}
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2
CU_STREAM_WRITE_VALUE_DEFAULT = 0  # This puts a memory barrier before the write.
CU_STREAM_WAIT_VALUE_EQ = 1


def register(address: int, size_bytes: int) -> int:
    """Pins host memory and maps it for the GPU. Returns its address there."""
    _call("cuMemHostRegister_v2", address, size_bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)
    mapped = c_ulonglong()
    _call("cuMemHostGetDevicePointer_v2", ctypes.byref(mapped), address, 0)
    return mapped.value


def unregister(address: int) -> None:
    _call("cuMemHostUnregister", address)


def write_flag(stream: int, address: int, value: int) -> None:
    """Has the stream write a 32-bit value, after all that is queued on it."""
    _call("cuStreamWriteValue32_v2", stream, address, value, CU_STREAM_WRITE_VALUE_DEFAULT)


def await_flag(stream: int, address: int, value: int) -> None:
    """Has the stream wait, without a timeout, until the flag equals `value`. The caller does not wait."""
    _call("cuStreamWaitValue32_v2", stream, address, value, CU_STREAM_WAIT_VALUE_EQ)


def _call(name: str, *arguments: object) -> None:
    result = _function(name)(*arguments)
    if result:
        raise RapidMoEError(f"{name} failed with {_error_name(result)}")


def _error_name(result: int) -> str:
    text = c_char_p()
    _function("cuGetErrorName")(result, ctypes.byref(text))
    return text.value.decode() if text.value else f"error {result}"


@cache
def _function(name: str) -> Any:
    """Looks up one of the driver's functions, and gives it its signature from `SIGNATURES`."""
    try:
        function = _library()[name]
    except (OSError, AttributeError) as error:
        raise RapidMoEError(f"the CUDA driver lacks {name} ({error})") from None
    function.argtypes = SIGNATURES[name]
    function.restype = c_int
    return function


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
