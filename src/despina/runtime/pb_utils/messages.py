"""Requests and responses as a model sees them."""

import enum
import json
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Literal, overload

from despina.core.errors import ServingError, quote
from despina.core.ipc.frames import CREDIT_WINDOW, FINAL
from despina.core.ipc.wire import TRACED, split_id, traced_id
from despina.core.requests import NO_PARAMETERS, RequestParameters, Scalar, exact_scalar, exact_text
from despina.runtime.backend import Batch, ModelResponse, NamedArray, ResponseSender, WorkerRequest, to_array
from despina.runtime.bls.calls import BlsCall, ServerLink
from despina.runtime.bls.request import CallRequest
from despina.runtime.gpu.output_placement import HOST, move_outputs
from despina.runtime.pb_utils import context
from despina.runtime.pb_utils.arguments import INT64, UINT32, Text, to_integer, to_member, to_text
from despina.runtime.pb_utils.errors import TritonError, TritonModelException
from despina.runtime.pb_utils.tensor import Tensor

RELEASE_RESCHEDULE = 2

Parameters = Mapping[str, Scalar] | str  # a string is JSON, as `parameters()` returns it

_TIMEOUTS = range(-(2**63), 2**64)  # a negative one is none
_opening_sender = threading.RLock()  # a thread of the model's may ask just as `execute` returns
_new = object.__new__
_encode_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class MemoryType(enum.IntEnum):
    """Where a tensor lies: TRITONSERVER_MEMORY_GPU or TRITONSERVER_MEMORY_CPU."""

    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """The memory in which a BLS request wants its outputs: the CPU's, or that of one GPU."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = to_member("preferred_memory_type", preferred_memory_type, MemoryType)
        self.preferred_device_id = to_integer("preferred_device_id", preferred_device_id, INT64)


class InferenceTrace:
    """A request's trace. Pass it to a BLS request as `trace`, and the call becomes a part of that trace."""

    def __init__(self, span: int = 0, context: bytes = b"") -> None:
        self._span = span
        self._context = context

    def get_context(self, mode: str = "opentelemetry") -> str | None:
        """Returns the W3C headers of the request's span as a JSON object, or None unless OpenTelemetry traces it."""
        return self._context.decode() or None


_UNTRACED = InferenceTrace()


class InferenceRequest:
    """A request: one that `execute` receives, or one that a model builds to call another model with `exec`.

    A unit test makes its own: `InferenceRequest(inputs=[Tensor("X", array)])`.
    """

    __slots__ = (
        "__weakref__", "_batch", "_id", "_inputs", "_link", "_outputs", "_parameters", "_position", "_preferred",
        "_sender", "_target",
    )  # fmt: skip

    _batch: Batch | None
    _id: bytes
    _link: ServerLink | None
    _outputs: Iterable[str]
    _position: int
    _sender: "InferenceResponseSender | None"

    def __init__(
        self,
        request_id: Text = "",
        correlation_id: int | Text = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[Text] = (),
        model_name: Text = "",
        model_version: int | str = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._parameters = NO_PARAMETERS
        if parameters is not None or timeout or flags or correlation_id != 0:
            self._parameters = RequestParameters(
                _check_parameters(parameters),
                0,
                to_integer("timeout", timeout or 0, _TIMEOUTS),
                _check_correlation_id(correlation_id),
                to_integer("flags", flags or 0, UINT32),
            )
        if isinstance(requested_output_names, str) and requested_output_names:
            raise TypeError(f"requested_output_names must be a list, such as [{requested_output_names!r}]")
        outputs = self._outputs = set()
        for name in requested_output_names:
            outputs.add(name if type(name) is str and name.isascii() else to_text("an output's name", name))
        if type(model_name) is not str or not model_name.isascii():
            model_name = to_text("model_name", model_name)
        if type(request_id) is not str or not request_id.isascii():
            request_id = to_text("request_id", request_id)
        self._id = request_id.encode()
        if trace is not None and isinstance(trace, InferenceTrace) and trace._span:
            self._id = traced_id(trace._span, trace._context, self._id)
        self._inputs = _check_tensors("inputs", inputs)
        self._batch = self._sender = None
        self._link = context.link or context.find_link()  # now, since a thread pool may be the one to call `exec`
        if preferred_memory is not None and not isinstance(preferred_memory, PreferredMemory):
            raise TypeError(f"preferred_memory must be a pb_utils.PreferredMemory, got {quote(preferred_memory)}")
        self._preferred = preferred_memory
        if type(model_version) is not int or model_version != -1:
            model_version = to_integer("model_version", model_version, INT64)
        self._target = model_name, model_version

    def inputs(self) -> list[Tensor]:
        return self._inputs[:]

    def request_id(self) -> str:
        return split_id(self._id)[2].decode() if self._id[:1] == TRACED else str(self._id, "utf-8")

    def correlation_id(self) -> int | str:
        """Returns the id of the request's sequence, or 0 if it is not part of one."""
        return self._parameters.correlation_id

    def flags(self) -> int:
        """Returns the bits TRITONSERVER_REQUEST_FLAG_SEQUENCE_START and _END that are set on the request."""
        return self._parameters.flags

    def set_flags(self, flags: int) -> None:
        self._parameters = self._parameters.with_sequence(self.correlation_id(), to_integer("flags", flags, UINT32))

    def timeout(self) -> int:
        """Returns the request's timeout in microseconds, or 0 if the client set none."""
        return self._parameters.timeout_us

    def parameters(self) -> str:
        """Returns the request's parameters, as the text of a JSON object."""
        return _dump_parameters(self._parameters.for_model)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(*split_id(self._id)[:2]) if self._id[:1] == TRACED else _UNTRACED

    def is_cancelled(self) -> bool:
        """Returns whether the client has hung up or cancelled its call."""
        if self._sender:
            return self._sender.is_cancelled()
        return self._batch is not None and self._batch.owner.is_cancelled(self._batch, self._position)

    @overload
    def exec(self, decoupled: Literal[False] = False) -> "InferenceResponse": ...
    @overload
    def exec(self, decoupled: Literal[True]) -> "ResponseIterator": ...
    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        """Calls the model that this request names (BLS), and returns its response, or if `decoupled` an iterator.

        A failure is in the response, and is not raised.
        """
        server = self._link or context.require_link("exec()")
        if decoupled:
            return _iterate(server.begin_call(self._to_call_request(), streamed=True), self._preferred)
        return _build_response(server.call(self._to_call_request()), self._preferred)

    @overload
    def async_exec(self, decoupled: Literal[False] = False) -> "Coroutine[Any, Any, InferenceResponse]": ...
    @overload
    def async_exec(self, decoupled: Literal[True]) -> "Coroutine[Any, Any, ResponseIterator]": ...
    def async_exec(self, decoupled: bool = False) -> "Coroutine[Any, Any, InferenceResponse | ResponseIterator]":
        """Calls a model like `exec`, but is awaited. The request is sent at once, so several can run together.

        A stream's iterator comes with its first response, so that other tasks start their calls before `for` blocks.
        """
        from despina.runtime.pb_utils.call_task import start_if_loop_runs

        server = self._link or context.require_link("async_exec()")
        call = server.begin_call(self._to_call_request(), bool(decoupled))

        async def answer() -> InferenceResponse | ResponseIterator:
            try:
                await call.wait_for_response()
            except BaseException:
                call.cancel()  # now, since a cancelled task may be kept, and this frame with it
                raise
            if decoupled:
                return _iterate(call, self._preferred)
            return _build_response(call.next_response(), self._preferred)

        awaitable: Coroutine[Any, Any, InferenceResponse | ResponseIterator] = start_if_loop_runs(answer())
        return awaitable

    def get_response_sender(self) -> "InferenceResponseSender":
        """Returns the sender through which this request can be answered, also after `execute` has returned."""
        with _opening_sender:
            if self._sender is None:
                batch = self._require_running_batch("get_response_sender()")
                assert batch.senders is not None
                sender = batch.senders[self._position] = batch.owner.open_sender(batch, self._position)
                self._sender = InferenceResponseSender(sender, decoupled=False)
            return self._sender

    def set_release_flags(self, flags: int) -> None:
        """Has the request come again in a later batch, if `flags` is TRITONSERVER_REQUEST_RELEASE_RESCHEDULE."""
        flags = to_integer("flags", flags, UINT32)
        if self._sender and self._sender._set_rescheduled:
            self._sender._set_rescheduled(flags == RELEASE_RESCHEDULE)
            return
        batch = self._require_running_batch("set_release_flags()")
        others = tuple(position for position in batch.rescheduled if position != self._position)
        batch.rescheduled = (*others, self._position) if flags == RELEASE_RESCHEDULE else others

    def _require_running_batch(self, what: str) -> Batch:
        if self._batch is None or self._batch.senders is None:
            raise TritonModelException(f"{what} works only on a request that `execute` was given, before it returns")
        return self._batch

    def _to_call_request(self) -> CallRequest:
        if self._batch is not None:
            raise TritonModelException("to call a model, make an InferenceRequest with its model_name")
        name, version = self._target
        inputs = _to_named_arrays(self._inputs)
        return CallRequest(name, version, self._id, self._parameters, inputs, (*sorted(self._outputs),))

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
        self._tensors = [] if output_tensors is None else _check_tensors("output_tensors", output_tensors)
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = None if parameters is None else _check_parameters(parameters) or None

    def output_tensors(self) -> list[Tensor]:
        return self._tensors[:]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """Returns the response's parameters, as the text of a JSON object."""
        return _dump_parameters(self._parameters or {})

    def __repr__(self) -> str:
        return f"InferenceResponse({self._error or self._tensors})"


class InferenceResponseSender:
    """Sends the responses to one request, from any thread, and after `execute` has returned too."""

    def __init__(self, sender: ResponseSender, decoupled: bool) -> None:
        self._sender = sender
        self._decoupled = decoupled
        self._has_answered = False  # without the final flag, by a model that is not decoupled
        self._set_rescheduled: Callable[[bool], None] | None = None  # while a coroutine outlives its batch

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Sends a response. The last call has TRITONSERVER_RESPONSE_COMPLETE_FINAL; others wait for a slow client."""
        if not (response is None or isinstance(response, InferenceResponse)):
            raise TypeError(f"send takes an InferenceResponse, the final flag, or both; got {type(response).__name__}")
        if type(flags) is not int or flags < 0:
            flags = to_integer("flags", flags, UINT32)
        if flags > FINAL or not (flags or response):
            raise TritonModelException("Unable to send response: send takes a response, the final flag, or both")
        if self._sender.ended and not self._has_answered:
            raise TritonModelException("Unable to send response: this sender has been closed by its final flag")
        if self._decoupled:
            self._sender.send(None if response is None else outcome_of(response), bool(flags))
        elif (response is not None) == self._has_answered:
            raise TritonModelException(
                "Unable to send response: a model that is not decoupled sends exactly one response, with the final "
                "flag or before it; for more, set model_transaction_policy { decoupled: true }"
            )
        else:
            self._has_answered = not flags
            if response is not None:  # no other can follow, so the client need not wait for the flag
                self._sender.send(outcome_of(response), True)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()


class ResponseIterator:
    """The responses of a BLS call, for `for` or `async for`. As in Triton, the last one may have no outputs.

    Once it has ended, another `for` starts from the first response, unless the stream was too long to keep.
    """

    _call: BlsCall | None = None
    _preferred: PreferredMemory | None = None

    def __init__(self, response: InferenceResponse) -> None:
        if not isinstance(response, InferenceResponse):
            raise TypeError(f"ResponseIterator takes an InferenceResponse, got {type(response).__name__}")
        self._kept: list[InferenceResponse] | None = [response]
        self._again: list[InferenceResponse] = [response]  # what is left of a pass over those, last first

    def __iter__(self) -> "ResponseIterator":
        if self._kept and not self._again and (self._call is None or self._call.ended):
            self._again = self._kept[::-1]
        return self

    def __next__(self) -> InferenceResponse:
        call = self._call
        if call is None or call.ended:
            if not self._again:
                raise StopIteration
            return self._again.pop()
        response = _build_response(call.next_response(), self._preferred)
        if self._kept is not None:
            self._kept.append(response)
            if call.credits_read > CREDIT_WINDOW:
                self._kept = None
        return response

    def __aiter__(self) -> "ResponseIterator":
        return self

    async def __anext__(self) -> InferenceResponse:
        if self._call and not self._call.ended:
            await self._call.wait_for_response()
        elif not self._again:
            raise StopAsyncIteration
        return next(self)

    def cancel(self) -> None:
        """Cancels the call. Responses that are on their way still come, and then one with the error CANCELLED."""
        if self._call:
            self._call.cancel()


def _iterate(call: BlsCall, preferred: PreferredMemory | None) -> ResponseIterator:
    responses = _new(ResponseIterator)
    responses._call, responses._preferred, responses._kept, responses._again = call, preferred, [], []
    return responses


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """Returns the request's input of that name, or None if it has none."""
    if type(inference_request) is not InferenceRequest:
        return _find_by_name(inference_request.inputs(), name)
    for tensor in inference_request._inputs:
        if tensor._name == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    """Returns the response's output of that name, or None if it has none."""
    if type(inference_response) is not InferenceResponse:
        return _find_by_name(inference_response.output_tensors(), name)
    for tensor in inference_response._tensors:
        if tensor._name == name:
            return tensor
    return None


def _find_by_name(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    """Finds a tensor by name through public methods alone, which is all that a unit test's stand-ins have."""
    return next((tensor for tensor in tensors if tensor.name() == name), None)


def build_request(received: WorkerRequest, batch: Batch, position: int) -> InferenceRequest:
    """Builds the InferenceRequest that `execute` receives. Raises ServingError if an input is malformed."""
    request = _new(InferenceRequest)
    header, buffers = received.header, received.inputs
    request._id = received.id
    request._parameters = received.parameters
    request._outputs = header.outputs
    request._batch = batch
    request._position = position
    request._sender = request._link = None
    inputs: list[Tensor] = []
    request._inputs = inputs
    for spec in header.inputs:
        tensor = _new(Tensor)
        tensor._name, tensor._datatype, _ = spec
        buffer = buffers[len(inputs)]
        tensor._array = to_array(spec, buffer)
        if header.shares_inputs and type(buffer) is not bytes:
            tensor._array = tensor._array.copy()
        inputs.append(tensor)
    return request


def open_decoupled_sender(request: InferenceRequest) -> InferenceResponseSender:
    """Opens the response sender that every request of a decoupled model has."""
    sender = request.get_response_sender()
    sender._decoupled = True
    return sender


def _build_response(result: ModelResponse | ServingError, preferred: PreferredMemory | None) -> InferenceResponse:
    if isinstance(result, ServingError):
        return InferenceResponse(error=TritonError(result.message, result.code))
    if preferred:
        on_gpu = preferred.preferred_memory_type == MemoryType.TRITONSERVER_MEMORY_GPU
        result = move_outputs(result[0], preferred.preferred_device_id if on_gpu else HOST), result[1]
    response = _new(InferenceResponse)
    response._error, response._tensors = None, []
    response._parameters = dict(result[1]) if result[1] else None
    for output in result[0]:
        tensor = _new(Tensor)
        tensor._name, tensor._datatype, tensor._array = output
        response._tensors.append(tensor)
    return response


def outcome_of(response: InferenceResponse) -> ModelResponse | ServingError:
    """Converts a model's InferenceResponse to the worker's own form: its outputs and parameters, or its error."""
    if response._error is not None:
        return ServingError(response._error.code(), response._error.message())
    return _to_named_arrays(response._tensors), response._parameters


def _to_named_arrays(tensors: list[Tensor]) -> list[NamedArray]:
    outputs = []
    for tensor in tensors:  # for a few tensors, `map` and comprehensions take twice as long
        outputs.append((tensor._name, tensor._datatype, tensor._array))
    return outputs


def _check_tensors(argument: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = [*given]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must be a list of pb_utils.Tensor, but holds {type(tensor).__name__}")
    return tensors


def _check_correlation_id(given: Any) -> int | str:
    """Returns a plain string or number. Each mistake raises the type of exception that it does in Triton."""
    if isinstance(given, Text):
        return to_text("correlation_id", given)
    problem = "correlation_id must be a string, or a number from 0 to 2^64-1, got "
    try:
        return to_integer("correlation_id", given, range(2**64))
    except TypeError:
        kind = TypeError if given is None else RuntimeError if isinstance(given, int) else TritonModelException
        raise kind(problem + quote(given)) from None


def _check_parameters(parameters: Parameters | None) -> dict[str, Scalar]:
    if not parameters:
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
    _dump_parameters(checked).encode()  # raises on lone surrogates, which no protocol can send
    return {exact_text(name): exact_scalar(value) for name, value in checked.items()}


def _dump_parameters(parameters: Mapping[str, Scalar]) -> str:
    return _encode_json(parameters) if parameters else "{}"
