"""The parameters of a model's requests and responses: their checks, and their JSON."""

import json
from collections.abc import Mapping

from despina.core.errors import quote
from despina.core.requests import Scalar, exact_scalar, exact_text
from despina.runtime.pb_utils.errors import TritonModelException

Parameters = Mapping[str, Scalar] | str  # a string is JSON, as `parameters()` returns it

_encode_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def check_parameters(parameters: Parameters | None) -> dict[str, Scalar]:
    if parameters is None or (isinstance(parameters, (dict, str)) and not parameters):
        return {}
    try:
        checked = dict(json.loads(parameters) if isinstance(parameters, str) else parameters)
    except (TypeError, ValueError):
        raise TritonModelException(f"parameters must be a dict or a JSON object, got {quote(parameters)}") from None
    for name, value in checked.items():
        fits = -(2**63) <= value < 2**64 if isinstance(value, int) else isinstance(value, (float, str))
        if not (isinstance(name, str) and fits):
            raise TritonModelException(
                f"parameters map strings to strings, booleans or 64-bit numbers, got {name!r}: {value!r}"
            )
    dump_parameters(checked).encode()  # raises on lone surrogates, which no protocol can send
    return {exact_text(name): exact_scalar(value) for name, value in checked.items()}


def dump_parameters(parameters: Mapping[str, Scalar]) -> str:
    return _encode_json(parameters) if parameters else "{}"
