"""HPACK against the `hpack` library's own coder, and the rules for request headers."""

import random

import hpack
import pytest

from despina.core.limits import MAX_HEADER_BYTES
from despina.transport.http2.compression import Decoder, encode
from despina.transport.http2.frames import ErrorCode, ProtocolError, StreamError
from despina.transport.http2.headers import HeaderReader
from tests.transport.http2_peer import block, request_fields

FIELDS = request_fields()


@pytest.mark.parametrize("seed", range(10))
def test_requests_come_out_as_they_were_encoded(seed):
    rng = random.Random(seed)
    encoder, reader = hpack.Encoder(), HeaderReader()
    for _ in range(400):
        if rng.random() < 0.03:
            encoder.header_table_size = rng.choice([0, 70, 500, 4096])
        fields = request_fields(rng.choice(["A", "B"]))
        for name in rng.sample("abcdef", rng.choice([0, 0, 1, 3])):
            value = str(rng.randrange(rng.choice([2, 200]))) * rng.choice([0, 1, 1, 1, 1, 1, 1, 127, 1500])
            fields.append(rng.choice([hpack.HeaderTuple, hpack.NeverIndexedHeaderTuple])(name, value))
        assert reader.request(encoder.encode(fields, huffman=rng.random() < 0.5)) == dict(fields)


def test_damaged_blocks_decode_as_the_library_decodes_them():
    rng = random.Random(1)
    encoder = hpack.Encoder()
    first, second = (encoder.encode([*FIELDS, ("x-id", value)]) for value in ("one", "two" * 70))
    refused = 0
    for _ in range(2000):
        damaged = bytearray(second[: rng.choice([len(second), len(second), rng.randint(1, 12)])])
        damaged[rng.randrange(min(10, len(damaged)))] = rng.randrange(256)
        ours, theirs = Decoder(), hpack.Decoder()
        ours.decode(first)
        theirs.decode(first)
        try:
            expected = [tuple(text.decode("latin-1") for text in field) for field in theirs.decode(damaged, raw=True)]
        except hpack.HPACKError:
            refused += 1
            with pytest.raises(ProtocolError):
                ours.decode(bytes(damaged))
        else:
            assert ours.decode(bytes(damaged)) == expected
    assert 100 < refused < 1900


@pytest.mark.parametrize(
    "damaged", [b"\x80", b"\xbe", b"\x82\x20", b"\x3f\xe2\x1f", b"\xff" * 100, b"\x00\x05ab", b"\x04\x81\x00", b"\x04"]
)
def test_an_undecodable_block(damaged):
    with pytest.raises(ProtocolError) as caught:
        Decoder().decode(damaged)
    assert caught.value.code == ErrorCode.COMPRESSION_ERROR


@pytest.mark.parametrize("length", [0, 126, 127, 128, 254, 255, 6000])
def test_our_blocks_need_no_table(length):
    decoder = hpack.Decoder()
    decoder.max_allowed_table_size = 0
    fields = [(":status", "200"), ("grpc-message", "x" * length)]
    assert decoder.decode(encode(*fields)) == fields


def test_a_repeated_block_shares_its_headers():
    reader = HeaderReader()
    assert reader.request(block(FIELDS)) is reader.request(block(FIELDS))


@pytest.mark.parametrize("read", [HeaderReader.request, HeaderReader.skip])
def test_the_same_block_means_something_else_once_the_table_changes(read):
    reader = HeaderReader()
    newest_entry = block(FIELDS) + b"\xbe"
    for value in "ab":
        read(reader, block(FIELDS) + b"\x40\x01x\x01" + value.encode())
        assert reader.request(newest_entry)["x"] == value


def test_a_block_that_changes_the_table_does_so_every_time():
    reader = HeaderReader()
    for _ in range(2):
        reader.request(block(FIELDS) + b"\x40\x01x\x01a")
    assert reader.request(block(FIELDS) + b"\xbe\xbf")["x"] == "a,a"


@pytest.mark.parametrize(
    "fields",
    [
        FIELDS[1:],
        [FIELDS[0], *FIELDS],
        [*FIELDS, (":authority", "late")],
        [(":status", "200"), *FIELDS],
        [*FIELDS[:2], (":path", "")],
        *([*FIELDS, (name, "x")] for name in ["Upper", "with space", "a:b", "", "é", "connection", "te"]),
        *([*FIELDS, ("x", value)] for value in ["a\0", "a\rb", "a\n"]),
    ],
)
def test_a_malformed_request(fields):
    with pytest.raises(StreamError) as caught:
        HeaderReader().request(block(fields))
    assert caught.value.code == ErrorCode.PROTOCOL_ERROR


def test_the_decoded_size_is_limited_exactly():
    room = MAX_HEADER_BYTES - sum(len(name) + len(value) + 32 for name, value in [*FIELDS, ("x", "")])
    assert len(HeaderReader().request(block([*FIELDS, ("x", "v" * room)]))["x"]) == room
    with pytest.raises(StreamError):
        HeaderReader().request(block([*FIELDS, ("x", "v" * (room + 1))]))
