"""The outermost level of a protobuf message, read and written by hand.

The protobuf library would copy each tensor in and out. This leaves tensors where they are, and
leaves everything else to the library.
"""

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid
from despina.core.limits import MAX_MESSAGE_FIELDS

# A tag is a field's number times 8, plus its wire type. The same field holds the id in both directions.
ID_TAG = 0x1A
RAW_OUTPUT_TAG = 0x32
_RAW_INPUT_TAG = 0x3A
_TAKEN_TAGS = (_RAW_INPUT_TAG, ID_TAG)

_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


def split_infer_request(message: Buffer) -> tuple[bytes, Buffer, list[Buffer]]:
    """A ModelInferRequest's raw contents and its id, and before them the message without those."""
    rest: list[Buffer] = []
    request_id: Buffer = b""
    contents: list[Buffer] = []
    position = kept_from = 0
    end = len(message)
    try:
        for _ in range(MAX_MESSAGE_FIELDS):
            if position >= end:
                break
            tag, length = message[position], message[position + 1]
            if tag & 0x87 == _LENGTH_DELIMITED and length < 0x80:
                start = position + 2
            else:
                tag, start, length = _read_field(message, position)
            if tag in _TAKEN_TAGS:
                rest.append(message[kept_from:position])
                kept_from = start + length
                if tag == ID_TAG:
                    request_id = message[start:kept_from]
                else:
                    contents.append(message[start:kept_from])
            position = start + length
        else:
            raise invalid(f"the request has more than {MAX_MESSAGE_FIELDS} fields")
    except IndexError:
        raise malformed() from None
    if position > end:
        raise malformed()
    if kept_from < end:
        rest.append(message[kept_from:])
    return b"".join(rest), request_id, contents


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
    value = 0
    for index in range(10):
        byte = message[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise malformed()
