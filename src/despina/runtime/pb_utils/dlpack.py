"""DLPack for tensors in main memory. NumPy does the work; this adds BF16 and bare capsules, which it refuses."""

import ctypes
from typing import Any

import numpy as np

from despina.core.tensors import Array
from despina.runtime.pb_utils.errors import TritonModelException, unsupported

CPU_DEVICE = (1, 0)

_HOST_DEVICE_TYPES = (1, 3)  # plain and pinned
_UNSIGNED, _BFLOAT = 1, 4


class _DLTensor(ctypes.Structure):
    """The start of what a "dltensor" capsule points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: object) -> _DLTensor:
    try:
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"expected an unused DLPack capsule or an object with __dlpack__, got {type(capsule).__name__}"
        ) from None


class _Exporter:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE


class _Writable:
    """The same memory without the read-only flag, which NumPy sets on what it imports and refuses to export."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = interface = array.__array_interface__
        interface["data"] = (interface["data"][0], False)


def to_capsule(array: Array, is_bfloat16: bool) -> object:
    capsule = (array if array.flags.writeable else np.asarray(_Writable(array))).__dlpack__()
    if is_bfloat16:
        _contents(capsule).type_code = _BFLOAT
    return capsule


def from_producer(producer: Any) -> tuple[Array, bool]:
    """An array over the producer's memory, and whether it holds the bits of BF16 values."""
    if isinstance(producer, np.ndarray):
        return producer, False
    capsule = producer.__dlpack__() if hasattr(producer, "__dlpack__") else producer
    contents = _contents(capsule)
    if contents.device_type not in _HOST_DEVICE_TYPES:
        raise unsupported("a tensor in GPU memory (move it to the CPU first)")
    is_bfloat16 = contents.type_code == _BFLOAT and contents.type_bits == 16
    if is_bfloat16:
        contents.type_code = _UNSIGNED
    exporter: Any = _Exporter(capsule)
    return np.asarray(_Writable(np.from_dlpack(exporter))), is_bfloat16
