"""Reads the body of a generate request: one JSON object, whose keys are inputs and parameters alike."""

import math
import re
from collections import Counter

import msgspec

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.errors import ServingError, invalid, listing, quote, suggestion
from despina.core.limits import MAX_DESCRIPTION_BYTES, MAX_JSON_KEYS
from despina.core.memo import Memo
from despina.core.requests import Buffers, RequestHeader, read_parameters
from despina.core.signature import Signature, TensorSignature
from despina.core.tensors import Shape, TensorSpec, pack_strings
from despina.engine.inference.request import DecodedRequest
from despina.frontends.checks import description_too_large
from despina.frontends.http.json import scan
from despina.frontends.http.json import text as json_text
from despina.frontends.http.json.tensors import count_elements, decode_data

MAX_KEYS = 65_536

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
# A language model's inputs that are one string of JSON. People write that JSON in place, as for OpenAI's API.
_JSON_INPUTS = (
    *("messages", "sampling_parameters", "structured_outputs", "guided_json"),
    *("tools", "tool_choice", "chat_template_kwargs"),
)
_HOLDS_OBJECTS = re.compile(rb"(\[\s*)?\{")


class _Key:
    """An object's key that equals no other, so that a dict keeps each of those that repeat."""

    def __init__(self, text: str) -> None:
        self.text = text


_EVERY_KEY = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=lambda _, text: _Key(text))


class GenerateReader:
    """Decodes the bodies of generate requests, with a memo of their headers."""

    def __init__(self) -> None:
        self._headers: Memo[tuple[str, str, tuple[TensorSpec, ...]], RequestHeader] = Memo()

    def read(self, signature: Signature, version: str, body: Buffer) -> DecodedRequest:
        """Decodes a body: a key that names one of the model's inputs is a tensor, and any other a parameter."""
        members = _read_object(bytes(body), MAX_KEYS)
        request_id = _request_id(members, signature)

        specs: list[TensorSpec] = []
        buffers: Buffers = []
        others: list[tuple[str, bytes]] = []
        size = 0
        for name, value in _flatten_members(members, signature):
            if tensor := signature.inputs.get(name):
                spec, buffer = _read_tensor(tensor, value)
                specs.append(spec)
                buffers.append(buffer)
                size += len(name)
            else:
                others.append((name, value))
                size += len(name) + len(value)
        if size > MAX_DESCRIPTION_BYTES:
            raise description_too_large(size)

        parameters = read_parameters({name: _read_parameter(name, value, signature) for name, value in others})
        key = (signature.model_name, version, tuple(specs))
        header = self._headers.get(key) or self._headers.remember(key, RequestHeader(*key), len(repr(key)))
        return header, request_id, parameters, buffers


def _read_object(text: bytes, most_keys: int) -> dict[str, bytes]:
    """Returns an object's members, with their values as text. Raises ServingError, also for a key that repeats."""
    members = {name: bytes(value) for name, value in json_text.decode(text, _OBJECT, True, most_keys).items()}
    # A member that a later one has replaced leaves a colon over. So does a key with a colon in it.
    surplus = text.count(b":") - len(members)
    if surplus and surplus != sum(value.count(b":") for value in members.values()):
        counts = Counter(key.text for key in json_text.decode(text, _EVERY_KEY, True, most_keys))
        name, count = counts.most_common(1)[0]
        if count > 1:
            raise invalid(f"the key {quote(name)} is given twice; give each key once")
    return members


def _request_id(members: dict[str, bytes], signature: Signature) -> bytes:
    """Returns the body's `id`, unless that is an input. As in Triton, it stays a parameter as well."""
    if "id" not in members or "id" in signature.inputs:
        return b""
    text = members["id"]
    try:
        return msgspec.json.decode(text, type=str).encode()
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise invalid(f"'id' must be a string, got {_excerpt(text)}") from None


def _flatten_members(members: dict[str, bytes], signature: Signature) -> list[tuple[str, bytes]]:
    """Returns the body's members together with those under `parameters`, where a key means the same as at the top."""
    flat = [*members.items()]
    if "parameters" not in members or "parameters" in signature.inputs:
        return flat
    text = members["parameters"]
    if not text.startswith(b"{"):
        raise invalid(f"'parameters' must be an object, got {_excerpt(text)}")
    position = [*members].index("parameters")  # in place, since of a parameter at both levels the later one counts
    flat[position : position + 1] = _read_object(text, MAX_JSON_KEYS).items()
    return flat


def _read_parameter(name: str, text: bytes, signature: Signature) -> object:
    if text.startswith((b"[", b"{", b"null")):
        raise invalid(
            f"parameter {quote(name)} has invalid type: it must be a string, a number or a boolean, "
            f"got {_excerpt(text)}. Only an input takes an array{suggestion(name, signature.inputs)}, "
            f"and those of model '{signature.model_name}' are {listing(signature.inputs)}"
        )
    return json_text.decode_parameter(name, text)


def _read_tensor(tensor: TensorSignature, text: bytes) -> tuple[TensorSpec, bytes]:
    """Converts an input's JSON value, a scalar or an array, to its spec and its bytes. Raises ServingError."""
    if tensor.name in _JSON_INPUTS and tensor.datatype is datatypes.BYTES and _HOLDS_OBJECTS.match(text):
        return TensorSpec(tensor.name, tensor.datatype, _infer_shape(tensor, 1)), pack_strings([text])
    if not text.startswith(b"["):
        text, count = b"[%b]" % text, 1
    else:
        if tensor.client_shape.count(-1) > 1 and scan.count(text, b"[") > 1:
            raise invalid(
                f"input {quote(tensor.name)} has the shape {list(tensor.client_shape)}, and generate fills only its "
                "last variable dimension; give a flat array, or use the infer route, which takes a shape"
            )
        count = count_elements(text)
    spec = TensorSpec(tensor.name, tensor.datatype, _infer_shape(tensor, count))
    try:
        return spec, decode_data(spec, text)
    except ServingError as error:
        raise invalid(error.message.removeprefix("'data' of ")) from None


def _infer_shape(tensor: TensorSignature, count: int) -> Shape:
    """Returns an input's shape for `count` elements. The last variable dimension takes the rest; others are 1."""
    dims = tensor.client_shape
    shape = [abs(size) for size in dims]
    fixed = math.prod(shape)
    if -1 in dims and fixed:
        shape[len(dims) - 1 - dims[::-1].index(-1)] = count // fixed
    if math.prod(shape) != count:
        wanted = f"a multiple of {fixed}" if -1 in dims else fixed
        raise invalid(
            f"input {quote(tensor.name)} has the shape {list(dims)}, so it takes {wanted} elements, got {count}"
        )
    return tuple(shape)


def _excerpt(text: bytes) -> str:
    return text[:100].decode(errors="replace")
