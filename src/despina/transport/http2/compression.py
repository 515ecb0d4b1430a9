"""HPACK (RFC 7541), on the `hpack` library's Huffman code and static table.

The library's own decoder takes longer over one block than a whole request may, and a cache cannot hide that: a
gRPC client with a deadline changes the dynamic table on nearly every call. So the fields are walked here.
"""

from hpack import HPACKError
from hpack.huffman_table import decode_huffman
from hpack.table import HeaderTable

from despina.transport.http2.frames import ErrorCode, ProtocolError

# Text is Latin-1, so that its length is its size on the wire.
Field = tuple[str, str]

FIELD_OVERHEAD = 32
TABLE_BYTES = 4096  # the protocol's default, so it needs no setting

_STATIC = [("", ""), *((name.decode(), value.decode()) for name, value in HeaderTable.STATIC_TABLE)]
_FIRST_DYNAMIC = len(_STATIC)
_STATIC_INDEX = {field: index for index, field in enumerate(_STATIC)}
_EMPTY_TABLE = b"\x20"
_REMEMBERED_STRINGS = 32
_LONGEST_REMEMBERED = 1024


def encode(*fields: Field) -> bytes:
    """A header block that is valid at any point of any connection.

    It begins by sizing the dynamic table to nothing, which satisfies every SETTINGS_HEADER_TABLE_SIZE.
    """
    block = bytearray(_EMPTY_TABLE)
    for field in fields:
        if field in _STATIC_INDEX:
            block.append(0x80 | _STATIC_INDEX[field])
            continue
        block.append(0)
        for text in field:
            block += _encode_length(len(text)) + text.encode("latin-1")
    return bytes(block)


def _encode_length(length: int) -> bytes:
    if length < 0x7F:
        return bytes([length])
    octets = [0x7F]
    length -= 0x7F
    while length >= 0x80:
        octets.append(0x80 | length & 0x7F)
        length >>= 7
    return bytes([*octets, length])


class Decoder:
    """Decodes the header blocks of one connection, which must all pass through it, in order."""

    __slots__ = ("_capacity", "_strings", "_table", "_used", "version")

    def __init__(self) -> None:
        self.version = 0  # while this stays the same, so does the meaning of a block
        self._table = list(_STATIC)  # by HPACK's index: the static entries, then the dynamic ones, newest first
        self._used = 0
        self._capacity = TABLE_BYTES
        self._strings: dict[bytes, str] = {}

    def decode(self, block: bytes) -> list[Field]:
        """Indexed fields are shared, not copied, so the result's memory is in proportion to the block's."""
        try:
            return self._decode(block)
        except IndexError:
            raise _undecodable("it ends early or refers past the header table") from None
        except HPACKError:
            raise _undecodable("it has an invalid Huffman code") from None

    def _decode(self, block: bytes) -> list[Field]:
        table = self._table
        fields: list[Field] = []
        at, end = 0, len(block)
        while at < end:
            octet = block[at]
            if 0x80 < octet < 0xFF:
                fields.append(table[octet - 0x80])
                at += 1
            elif octet & 0x80:
                index, at = _integer(block, at, 0x7F)
                if not index:
                    raise _undecodable("it refers to index 0")
                fields.append(table[index])
            elif octet & 0xE0 == 0x20:
                capacity, at = _integer(block, at, 0x1F)
                if fields or capacity > TABLE_BYTES:
                    raise _undecodable(f"it resizes the header table after a field, or past {TABLE_BYTES} bytes")
                self._capacity = capacity
                self._evict()
            else:
                index, at = _integer(block, at, 0x3F if octet & 0x40 else 0x0F)
                if index:
                    name = table[index][0]
                else:
                    name, at = self._string(block, at)
                value, at = self._string(block, at)
                field = (name, value)
                fields.append(field)
                if octet & 0x40:
                    table.insert(_FIRST_DYNAMIC, field)
                    self._used += len(name) + len(value) + FIELD_OVERHEAD
                    self._evict()
        return fields

    def _string(self, block: bytes, at: int) -> tuple[str, int]:
        length, start = block[at] & 0x7F, at + 1
        if length == 0x7F:
            length, start = _integer(block, at, 0x7F)
        stop = start + length
        if stop > len(block):
            raise _undecodable("it ends inside a string")
        octets = block[start:stop]
        if block[at] < 0x80:
            return octets.decode("latin-1"), stop
        text = self._strings.get(octets)
        if text is None:
            text = decode_huffman(octets).decode("latin-1")
            if len(self._strings) == _REMEMBERED_STRINGS:
                self._strings.clear()
            if length <= _LONGEST_REMEMBERED:
                self._strings[octets] = text
        return text, stop

    def _evict(self) -> None:
        self.version += 1
        while self._used > self._capacity:
            name, value = self._table.pop()
            self._used -= len(name) + len(value) + FIELD_OVERHEAD


def _integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    value = block[at] & mask
    if value < mask:
        return value, at + 1
    for shift in range(0, 35, 7):
        at += 1
        value += (block[at] & 0x7F) << shift
        if block[at] < 0x80:
            return value, at + 1
    raise _undecodable("it has an overlong integer")


def _undecodable(why: str) -> ProtocolError:
    return ProtocolError(f"cannot decode a header block: {why}", ErrorCode.COMPRESSION_ERROR)
