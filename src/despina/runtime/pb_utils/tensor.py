"""`pb_utils.Tensor`, and the conversion of a model's values to tensors."""

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from despina.core import datatypes
from despina.core.datatypes import ElementType
from despina.core.tensors import NUMPY_TYPES, Array
from despina.runtime.backend import NamedArray
from despina.runtime.gpu.arrays import GpuArray
from despina.runtime.pb_utils import dlpack
from despina.runtime.pb_utils.arguments import Text, to_text
from despina.runtime.pb_utils.errors import TritonModelException

_DATATYPES = {dtype: datatype for datatype, dtype in NUMPY_TYPES.items() if datatype is not datatypes.BF16}
_BYTES = datatypes.BYTES
_NO_DATA = np.empty(0)


class Tensor:
    """A named input or output. It refers to the array that it was made from, which is copied when `execute` returns.

    As in Triton, strings and strided arrays are copied at once, so a model may refill them for its next request.
    """

    __slots__ = ("__weakref__", "_array", "_datatype", "_name")

    _name: str
    _array: Any  # an ndarray, or a GpuArray

    def __init__(self, name: Text, array: Array) -> None:
        if type(name) is not str:
            name = to_text("a tensor's name", name)
        datatype = _DATATYPES.get(array.dtype) if type(array) is ndarray else None
        if datatype is None:
            datatype, array = _convert_array(name, array)
        if not name:
            raise TritonModelException("a tensor's name must be a non-empty string")
        self._name = name
        self._datatype = datatype
        is_copied = type(array) is ndarray and (datatype is _BYTES or not array.flags.c_contiguous)
        self._array = array.copy() if is_copied else array

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        """Returns the datatype's number, as `triton_to_numpy_type` takes it."""
        return self._datatype.code

    def is_cpu(self) -> bool:
        return type(self._array) is not GpuArray

    def as_numpy(self) -> Array:
        """Returns the tensor's array, not a copy. BYTES inputs are object arrays of `bytes`; BF16 needs `ml_dtypes`."""
        array: Array = self._array
        if type(array) is not ndarray:
            raise TritonModelException(
                f"Tensor is stored in GPU and cannot be converted to NumPy: use torch.from_dlpack on '{self._name}', "
                "or call its model with preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU)"
            )
        return array.view(_import_bfloat16(self._name)) if self._datatype is datatypes.BF16 else array

    def to_dlpack(self) -> Any:
        """Returns a DLPack capsule over the tensor's memory. A tensor of strings has none."""
        return self._to_capsule(None)

    @staticmethod
    def from_dlpack(name: Text, producer: Any) -> "Tensor":
        """Returns a tensor over the memory of a DLPack capsule, or of any object with `__dlpack__`."""
        array: Any
        array, is_bfloat16 = dlpack.from_producer(producer)
        tensor = Tensor(name, _NO_DATA)  # the constructor would copy a strided array
        tensor._datatype, tensor._array = _convert_array(tensor._name, array)
        if is_bfloat16:
            tensor._datatype = datatypes.BF16
        return tensor

    def __dlpack__(self, stream: object = None, **options: object) -> Any:
        if not options.get("copy"):
            return self._to_capsule(stream)
        copy = Tensor(self._name, self._array.copy())
        copy._datatype = self._datatype
        return copy._to_capsule(stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE if self.is_cpu() else self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._datatype} {self.shape()})"

    def _to_capsule(self, stream: object) -> Any:
        if self._datatype is datatypes.BYTES:
            raise TritonModelException(f"tensor '{self._name}' holds strings, which DLPack cannot; use as_numpy()")
        if type(self._array) is GpuArray:
            return self._array.to_capsule(self._datatype is datatypes.BF16, stream)
        return dlpack.to_capsule(self._array, self._datatype is datatypes.BF16)


def as_tensor_value(name: str, value: Any) -> tuple[ElementType, Any]:
    """Returns the datatype and the array of a value that is an array, or anything with DLPack."""
    if type(value) is ndarray and (datatype := _DATATYPES.get(value.dtype)):
        return datatype, value
    if isinstance(value, (ndarray, GpuArray)) or not hasattr(value, "__dlpack__"):
        return _convert_array(name, value)
    tensor = Tensor.from_dlpack(name, value)
    return tensor._datatype, tensor._array


def check_tensors(argument: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = [*given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            if tensor is None:  # pybind11 lets None through, so Triton refuses it with its own exception
                raise TritonModelException(f"{argument} holds None; leave out a tensor that was not found")
            raise TypeError(f"{argument} must be a list of pb_utils.Tensor, but holds {type(tensor).__name__}")
    return tensors


def find_by_name(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    """Finds a tensor by name through public methods alone, which is all that a unit test's stand-ins have."""
    return next((tensor for tensor in tensors if tensor.name() == name), None)


def to_named_arrays(tensors: list[Tensor]) -> list[NamedArray]:
    outputs = []
    for tensor in tensors:  # for a few tensors, `map` and comprehensions take twice as long
        outputs.append((tensor._name, tensor._datatype, tensor._array))
    return outputs


def _convert_array(name: str, value: object) -> tuple[ElementType, Any]:
    if isinstance(value, GpuArray):
        if value.dtype not in _DATATYPES:
            raise TritonModelException(f"tensor {name!r} has the dtype {value.dtype}, which no client can receive")
        return _DATATYPES[value.dtype], value
    if not isinstance(value, (np.ndarray, np.generic)):
        raise TypeError(
            f"tensor {name!r} needs a NumPy array, got {type(value).__name__}; "
            "wrap it in np.array(...), or use Tensor.from_dlpack"
        )
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        return datatypes.BYTES, array
    if array.dtype.name == "bfloat16":
        return datatypes.BF16, array.view(np.uint16)
    native = array.dtype.newbyteorder("=")
    if native not in _DATATYPES:
        raise TritonModelException(f"tensor {name!r} has the dtype {array.dtype}, which no client can receive")
    return _DATATYPES[native], array.astype(native, copy=False)


def _import_bfloat16(name: str) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise TritonModelException(
            f"tensor '{name}' is BF16, which NumPy lacks; use to_dlpack(), or pip install ml_dtypes"
        ) from None
    return dtype
