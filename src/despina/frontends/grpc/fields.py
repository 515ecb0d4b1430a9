"""The outermost level of a protobuf message, read and written by hand.

The protobuf library would copy each tensor in and out. This leaves tensors where they are, and
leaves everything else to the library.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid
from despina.core.limits import MAX_MESSAGE_FIELDS

# A tag is a field's number times 8, plus its wire type. The same field holds the id in both directions.
ID_TAG = 0x1A
RAW_OUTPUT_TAG = 0x32
_RAW_INPUT_TAG = 0x3A
_INPUTS_OR_CONTENTS_TAG = 0x2A  # field 5 of a request, and of each of its inputs

_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class Cut(NamedTuple):
    """Where a ModelInferRequest has its id and its raw contents."""

    # Of the message's pieces: what stays the same from one request to the next, a value that does not, and so on.
    lengths: list[int]
    id_index: int | None  # among the values
    description: bytes  # the message without those fields


def cut_infer_request(message: Buffer) -> Cut:
    lengths: list[int] = []
    id_index = None
    description: list[Buffer] = []
    position = piece_start = 0
    try:
        for _ in range(MAX_MESSAGE_FIELDS + 1):
            if position >= len(message):
                break
            tag, start, length = _read_field(message, position)
            if tag in (_RAW_INPUT_TAG, ID_TAG):
                if tag == ID_TAG:
                    if id_index is not None:
                        raise invalid("the request has more than one id")
                    id_index = len(lengths) // 2
                description.append(message[piece_start:position])
                lengths += (start - piece_start, length)
                piece_start = start + length
            position = start + length
        else:
            raise invalid(f"the request has more than {MAX_MESSAGE_FIELDS} fields")
    except IndexError:
        raise malformed() from None
    if position > len(message):
        raise malformed()
    description.append(message[piece_start:])
    return Cut([*lengths, len(message) - piece_start], id_index, b"".join(description))


def splitter(cut: Cut) -> Callable[[Buffer], tuple[Buffer, ...]]:
    """A function from a message to the pieces that `cut` describes."""
    bounds = list(itertools.accumulate([0, *cut.lengths]))
    if len(cut.lengths) == 1:
        return lambda message: (message,)
    return operator.itemgetter(*map(slice, bounds, bounds[1:]))


def typed_contents_size(description: bytes) -> int:
    """How many bytes of a ModelInferRequest are its inputs' `contents`, found without parsing it."""
    size = position = input_end = 0
    try:
        for _ in range(MAX_MESSAGE_FIELDS):
            if position >= len(description):
                return size
            tag, start, length = _read_field(description, position)
            if tag == _INPUTS_OR_CONTENTS_TAG and position >= input_end:
                position, input_end = start, start + length
            else:
                size += start + length - position if tag == _INPUTS_OR_CONTENTS_TAG else 0
                position = start + length
    except IndexError:
        raise malformed() from None
    raise invalid(f"the request has more than {MAX_MESSAGE_FIELDS} fields")


@functools.lru_cache(1024)
def field_start(tag: int, length: int) -> bytes:
    """What goes before a field's `length` bytes."""
    encoded = [tag]
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    encoded.append(length)
    return bytes(encoded)


def malformed(name: str = "inference.ModelInferRequest") -> ServingError:
    return invalid(f"the request is not a valid {name} message")


def _read_field(message: Buffer, position: int) -> tuple[int, int, int]:
    """A field's tag, and its value's start and length."""
    tag, start = _read_varint(message, position)
    wire_type = tag & 7
    if wire_type in _FIXED_SIZES:
        return tag, start, _FIXED_SIZES[wire_type]
    value, after = _read_varint(message, start)
    if wire_type == _LENGTH_DELIMITED:
        return tag, after, value
    if wire_type == 0:
        return tag, start, after - start
    raise malformed()


def _read_varint(message: Buffer, position: int) -> tuple[int, int]:
    if message[position] < 0x80:
        return message[position], position + 1
    value = 0
    for index in range(10):
        byte = message[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise malformed()
