"""Requests and responses as a model sees them."""

import enum
import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NoReturn

from despina.core.buffers import Buffer
from despina.core.errors import ServingError
from despina.core.requests import Scalar
from despina.core.wire import WorkHeader
from despina.runtime.backend import Batch, Outcome, Work, to_array
from despina.runtime.pb_utils.errors import TritonError, TritonModelException, unsupported
from despina.runtime.pb_utils.tensor import Tensor

Parameters = Mapping[str, Scalar] | str  # a string is JSON, as `parameters()` returns it

_new = object.__new__
_as_output = operator.attrgetter("_name", "_datatype", "_array")


class MemoryType(enum.IntEnum):
    GPU = 0
    CPU = 1


class PreferredMemory:
    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = preferred_memory_type
        self.preferred_device_id = preferred_device_id


class InferenceTrace:
    def get_context(self, mode: str = "opentelemetry") -> str | None:
        """None, as whenever a request is not traced."""
        return None


class InferenceRequest:
    """What `execute` receives. A unit test makes its own: `InferenceRequest(inputs=[Tensor("X", array)])`."""

    __slots__ = ("__weakref__", "_batch", "_header", "_id", "_inputs", "_position")

    _batch: Batch | None
    _id: Buffer
    _position: int

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        encoded = _dump(_checked(parameters))
        self._header = WorkHeader((), frozenset(requested_output_names), 1, encoded, timeout, correlation_id, flags)
        self._id = request_id.encode()
        self._inputs = _tensors("inputs", inputs)
        self._batch = None

    def inputs(self) -> list[Tensor]:
        return self._inputs[:]

    def request_id(self) -> str:
        return str(self._id, "utf-8")

    def correlation_id(self) -> int | str:
        return self._header.correlation_id

    def flags(self) -> int:
        return self._header.flags

    def set_flags(self, flags: int) -> None:
        self._header = replace(self._header, flags=flags)

    def timeout(self) -> int:
        """In microseconds; 0 if the client set none."""
        return self._header.timeout_us

    def parameters(self) -> str:
        """The request's parameters, as a JSON object."""
        return self._header.parameters

    def requested_output_names(self) -> set[str]:
        return set(self._header.outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        """Whether the client has hung up or cancelled its call."""
        return self._batch is not None and self._batch.is_cancelled(self._position)

    def exec(self, decoupled: bool = False) -> NoReturn:
        raise unsupported("calling another model (BLS)")

    async def async_exec(self, decoupled: bool = False) -> NoReturn:
        self.exec(decoupled)

    def get_response_sender(self) -> NoReturn:
        raise unsupported("a response sender (return the responses from execute)")

    def set_release_flags(self, flags: int) -> NoReturn:
        raise unsupported("rescheduling a request")

    def __repr__(self) -> str:
        return f"InferenceRequest(request_id={self.request_id()!r}, inputs={self._inputs})"


class InferenceResponse:
    """The answer to one request: its outputs, or its error."""

    __slots__ = ("__weakref__", "_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._tensors = [] if output_tensors is None else _tensors("output_tensors", output_tensors)
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = _checked(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return self._tensors[:]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """The response's parameters, as a JSON object."""
        return _dump(self._parameters or {})

    def __repr__(self) -> str:
        return f"InferenceResponse({self._error or self._tensors})"


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    # Unit tests pass stand-ins, which have only the public methods.
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def received_request(work: Work, batch: Batch, position: int) -> InferenceRequest:
    """Raises ServingError if an input is malformed."""
    request = _new(InferenceRequest)
    request._header, request._id, buffers = work
    request._batch = batch
    request._position = position
    inputs: list[Tensor] = []
    request._inputs = inputs
    for spec in request._header.inputs:
        tensor = _new(Tensor)
        tensor._name, tensor._datatype, _ = spec
        tensor._array = to_array(spec, buffers[len(inputs)])
        inputs.append(tensor)
    return request


def outcome_of(response: InferenceResponse) -> Outcome:
    if response._error is not None:
        return ServingError(response._error.code(), response._error.message())
    return map(_as_output, response._tensors), response._parameters


def _tensors(argument: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = [*given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(
                f"{argument} must be a list of pb_utils.Tensor, but holds {type(tensor).__name__}"
            )
    return tensors


def _checked(parameters: Parameters | None) -> dict[str, Scalar]:
    checked = dict(json.loads(parameters or "{}") if isinstance(parameters, str) else parameters or {})
    for name, value in checked.items():
        fits = -(2**63) <= value < 2**64 if isinstance(value, int) else isinstance(value, (float, str))
        if not (isinstance(name, str) and fits):
            raise TritonModelException(
                f"parameters map strings to strings, booleans or 64-bit numbers, got {name!r}: {value!r}"
            )
    _dump(checked).encode()  # raises on lone surrogates, which no protocol can send
    return checked


def _dump(parameters: Mapping[str, Scalar]) -> str:
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)
