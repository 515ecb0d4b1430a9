"""Limits on what a client can make the server hold. docs/reference/limits.md lists them, with the answer past each."""

from typing import Final

KIB: Final = 1 << 10
MIB: Final = 1 << 20

MAX_HEADER_BYTES: Final = 64 * KIB
MAX_MESSAGE_BYTES: Final = 2**31 - 1  # a body with binary tensors, or a gRPC message
DEFAULT_MAX_INPUT_BYTES: Final = 64 * MIB  # JSON, a raw body, or anything decompressed: --http-max-input-size
MAX_BODY_CHUNKS: Final = 65_536
MAX_JSON_DEPTH: Final = 100
MAX_JSON_OBJECTS: Final = 65_536
MAX_JSON_KEYS: Final = 262_144
MAX_JSON_DIGITS_IN_A_ROW: Final = 512  # an integer takes quadratic time, and FP64's largest has 309
# These three do not apply to infer and generate, which make no Python object of each element of a tensor.
MAX_JSON_ARRAYS: Final = 65_536
MAX_JSON_VALUES: Final = 1_048_576
MAX_JSON_DIGITS: Final = 8 * MAX_JSON_VALUES  # of all numbers together
MAX_RANK: Final = 32  # the most that NumPy 1.26 can hold
MAX_DESCRIPTION_BYTES: Final = 4 * MIB  # all of a request that is not tensor data: names, shapes, parameters
MAX_MESSAGE_FIELDS: Final = 65_536  # at the top level of a gRPC infer request
MAX_PARTS: Final = 16_384  # that split_batches cuts one request into
MAX_CONCURRENT_STREAMS: Final = 1024
