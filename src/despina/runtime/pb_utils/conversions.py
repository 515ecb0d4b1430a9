"""Conversions between Triton's datatypes and NumPy's, and of string tensors to and from the wire format."""

import struct
from typing import Any

import numpy as np

from despina.core import datatypes
from despina.core.errors import ServingError
from despina.core.tensors import NUMPY_TYPES, Array, object_array, pack_strings, unpack_strings

_IN_NUMPY = {datatype: dtype.type for datatype, dtype in NUMPY_TYPES.items() if datatype is not datatypes.BF16}

TRITON_STRING_TO_NUMPY: dict[str, type[Any]] = {
    **{datatype.config_name: numpy_type for datatype, numpy_type in _IN_NUMPY.items()},
    "TYPE_BOOL": bool,
}


def triton_string_to_numpy(triton_type_string: str) -> type[Any]:
    """Returns the NumPy type for a config's `data_type`, such as "TYPE_FP32"."""
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type[Any] | None:
    """Returns the NumPy type for a datatype's number, as `Tensor.triton_dtype` gives it, or None if there is none."""
    return next((numpy_type for datatype, numpy_type in _IN_NUMPY.items() if datatype.code == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    """Returns the number of the datatype for a NumPy type, or None if there is none."""
    try:
        dtype = np.dtype("V" if data_type is None else data_type)  # to NumPy, None is float64
    except TypeError:
        return None
    if dtype.kind in "SU":
        return datatypes.BYTES.code
    return next((datatype.code for datatype, numpy_type in _IN_NUMPY.items() if dtype == numpy_type), None)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    """Encodes an array of strings in the wire format: each element after its 4-byte length. None for other arrays."""
    if input_tensor.size and input_tensor.dtype.kind not in "OSU":
        return None
    return pack_strings(input_tensor.ravel().tolist())


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    """Decodes the wire format of strings into a flat object array of `bytes`."""
    try:
        elements = unpack_strings(bytes(encoded_tensor))
    except ServingError as error:
        raise struct.error(error.message) from None
    return object_array(elements, (len(elements),))
