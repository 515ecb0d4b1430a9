"""Values as the C code in sdk/c reads them, for the embedded server and for compiled backends alike."""

import math
import struct
from collections.abc import Iterable, Mapping

from despina.core import datatypes
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.log import logger
from despina.core.requests import Scalar
from despina.core.tensors import Shape, TensorSpec

Chunk = tuple[int, int, int]  # of an input: its address, its size, and its GPU or -1
Input = tuple[str, int, Shape]  # its name, its datatype's code, its shape
CSpec = tuple[bytes, int, bytes]  # the same as C takes it, with the shape as 64-bit integers
CParameters = tuple[tuple[bytes, bool | int | float | bytes], ...]


def describe_error(error: BaseException) -> tuple[int, bytes]:
    """Returns the code and the message of the C error object for an exception."""
    if isinstance(error, UnicodeDecodeError):
        error = invalid(f"names, ids and parameters must be UTF-8, got {quote(error.object)}")
    if not isinstance(error, ServingError):
        logger.error("cannot handle a call", exc_info=error)
        error = ServingError(Code.INTERNAL, f"{type(error).__name__}: {error}")
    code = error.code if error.code <= Code.CANCELLED else Code.UNAVAILABLE
    return int(code), error.message.encode(errors="backslashreplace")


def describe_specs(specs: Iterable[TensorSpec]) -> tuple[CSpec, ...]:
    return tuple((name.encode(), type.code, struct.pack(f"{len(shape)}q", *shape)) for name, type, shape in specs)


def describe_parameters(parameters: Mapping[str, Scalar]) -> CParameters:
    return tuple((name.encode(), each.encode() if isinstance(each, str) else each) for name, each in parameters.items())


def check_size(described: Input, size: int) -> None:
    """Checks that a numeric input has as many bytes as its shape says. Raises ServingError."""
    name, code, shape = described
    expected = math.prod(shape) * datatypes.BY_CODE[code].size
    if datatypes.BY_CODE[code].size and min(shape, default=0) >= 0 and size != expected:
        raise invalid(f"input byte size mismatch for {quote(name)} {list(shape)}: expected {expected}, got {size}")


def version_text(version: int) -> str:
    return "" if version == -1 else str(version)
