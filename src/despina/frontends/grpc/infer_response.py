"""Writes a ModelInferResponse, all but its id and its tensors' bytes."""

from typing import Any

from despina.core.memo import Memo
from despina.core.requests import ResponseHeader, Scalar
from despina.schema import message_class


class Descriptions(Memo[ResponseHeader, bytes]):
    """Fields may come in any order, so the id and the tensors follow a description that is encoded once."""

    __slots__ = ()

    def make(self, header: ResponseHeader) -> bytes:
        description = describe(header)
        return self.remember(header, description, len(description))


def describe(header: ResponseHeader) -> bytes:
    encoded: bytes = message_class("inference.ModelInferResponse")(
        model_name=header.model_name,
        model_version=header.model_version,
        parameters={name: _parameter(value) for name, value in header.parameters.items()},
        outputs=[{"name": name, "datatype": datatype.name, "shape": shape} for name, datatype, shape in header.outputs],
    ).SerializeToString()
    return encoded


def _parameter(value: Scalar) -> dict[str, Any]:
    kind = {bool: "bool", float: "double", str: "string"}.get(type(value))
    return {f"{kind or ('int64' if int(value) < 2**63 else 'uint64')}_param": value}
