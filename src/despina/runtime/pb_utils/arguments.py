"""Converts a model's arguments as pybind11 does for Triton, and like it raises TypeError for those that do not fit."""

import enum
from typing import Any, TypeVar

from despina.core.errors import listing, quote
from despina.core.requests import exact_text

Text = str | bytes | bytearray

UINT32 = range(2**32)
UINT64 = range(2**64)
INT64 = range(-(2**63), 2**63)

E = TypeVar("E", bound=enum.Enum)


def to_text(argument: str, value: object) -> str:
    """Returns a plain `str` for a string or for bytes, in which whatever is not UTF-8 is escaped."""
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be str or bytes, got {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TypeError(f"{argument} has a lone surrogate, which UTF-8 cannot encode: {value[:100]!a}") from None
    return exact_text(value)


def to_message(value: object) -> str:
    """Returns the text of any object, for a log line or an error."""
    return to_text("message", value) if isinstance(value, (bytes, bytearray)) else str(value)


def to_integer(argument: str, value: Any, allowed: range) -> int:
    """Returns a plain `int` for anything that converts to one, such as a NumPy integer or an array of one element."""
    try:
        number = value if type(value) is int else int(_unwrap(value))
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{argument} must be an integer, got {quote(value)}") from None
    if not allowed.start <= number < allowed.stop:  # `in` divides, which is slow for 64 bits
        raise TypeError(f"{argument} must be from {allowed.start} to {allowed.stop - 1}, got {number}")
    return number


def to_float(argument: str, value: Any) -> float:
    try:
        if type(value) is int:
            return float(value)
        if not isinstance(value, (str, bytes, bytearray)):
            return float(_unwrap(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{argument} must be a number, got {quote(value)}")


def to_member(argument: str, value: object, members: type[E]) -> E:
    """Returns the member of an enumeration that `value` is, or is the number of."""
    if type(value) is members:
        return value
    try:
        return members(value)
    except ValueError:
        raise TypeError(f"{argument} must be one of {listing(members.__members__)}, got {quote(value)}") from None


def _unwrap(value: Any) -> Any:
    """Returns the element of an array that has just one. NumPy 1, which Triton has, converts such an array itself."""
    return value.item() if getattr(value, "size", 0) == 1 else value
