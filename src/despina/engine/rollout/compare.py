"""Compares a shadow version's answer with the real one."""

from collections.abc import Container, Sequence

import numpy as np

from despina.core import datatypes
from despina.core.errors import quote
from despina.core.requests import ResponseHeader
from despina.core.tensors import TensorSpec, as_numbers, unpack_strings

Response = tuple[ResponseHeader, list[bytes]]

_FLOATS = (datatypes.FP16, datatypes.BF16, datatypes.FP32, datatypes.FP64)


def find_difference(
    expected: Sequence[Response], actual: Sequence[Response], classified: Container[str], tolerance: float
) -> str:
    """Returns the first way in which two answers differ, or "". It quotes no values, since they are clients' data."""
    if len(expected) != len(actual):
        return f"it gave {len(actual)} responses, and not {len(expected)}"
    for responses in zip(expected, actual, strict=True):
        real, shadow = (dict(zip(header.outputs, buffers, strict=True)) for header, buffers in responses)
        if lacking := real.keys() - shadow.keys():
            return f"it gave no output {min(map(str, lacking))}"
        for spec, data in real.items():
            if data != shadow[spec] and not _are_close(spec, data, shadow[spec], spec.name in classified, tolerance):
                return f"its output {quote(spec.name)} has other values"
    return ""


def _are_close(spec: TensorSpec, real: bytes, shadow: bytes, is_classified: bool, tolerance: float) -> bool:
    """Returns whether two tensors of different bytes agree: floats within `tolerance`, and classes but for scores."""
    if is_classified:
        first, second = ([each.partition(b":")[2] for each in unpack_strings(data)] for data in (real, shadow))
        return first == second
    if spec.datatype not in _FLOATS:
        return False
    values = (as_numbers(spec.datatype, data).astype(np.float64) for data in (shadow, real))
    return bool(np.allclose(next(values), next(values), rtol=tolerance, atol=tolerance, equal_nan=True))
