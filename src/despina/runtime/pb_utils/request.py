"""`pb_utils.InferenceRequest`: one that `execute` receives, or one with which a model calls another."""

import threading
from collections.abc import Coroutine, Iterable
from typing import Any, Literal, overload

from despina.core.errors import quote
from despina.core.ipc.wire import TRACED, split_id, traced_id
from despina.core.requests import NO_PARAMETERS, RequestParameters
from despina.runtime.backend import Batch, WorkerRequest, to_array
from despina.runtime.bls.calls import ServerLink
from despina.runtime.bls.request import CallRequest
from despina.runtime.pb_utils import context
from despina.runtime.pb_utils.arguments import INT64, UINT32, UINT64, Text, to_integer, to_text
from despina.runtime.pb_utils.errors import TritonModelException
from despina.runtime.pb_utils.memory import PreferredMemory
from despina.runtime.pb_utils.parameters import Parameters, check_parameters, dump_parameters
from despina.runtime.pb_utils.response import InferenceResponse, build_response
from despina.runtime.pb_utils.streams import InferenceResponseSender, ResponseIterator, iterate_call
from despina.runtime.pb_utils.tensor import Tensor, check_tensors, find_by_name, to_named_arrays

RELEASE_RESCHEDULE = 2

_TIMEOUTS = range(-(2**63), 2**64)  # a negative one is none
_opening_sender = threading.RLock()  # a thread of the model's may ask just as `execute` returns
_ZERO = 0
_new = object.__new__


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
        # Identity is quickest, and unlike `==` it works on an array. Any other zero gives the same parameters.
        if parameters is not None or timeout is not _ZERO or flags is not _ZERO or correlation_id is not _ZERO:
            self._parameters = RequestParameters(
                check_parameters(parameters),
                0,
                to_integer("timeout", 0 if timeout is None else timeout, _TIMEOUTS),
                _check_correlation_id(correlation_id),
                to_integer("flags", 0 if flags is None else flags, UINT32),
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
        self._inputs = check_tensors("inputs", inputs)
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
        return dump_parameters(self._parameters.for_model)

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
            return iterate_call(server.begin_call(self._to_call_request(), streamed=True), self._preferred)
        return build_response(server.call(self._to_call_request()), self._preferred)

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
                return iterate_call(call, self._preferred)
            return build_response(call.next_response(), self._preferred)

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
        inputs = to_named_arrays(self._inputs)
        return CallRequest(name, version, self._id, self._parameters, inputs, (*sorted(self._outputs),))

    def __repr__(self) -> str:
        return f"InferenceRequest(request_id={self.request_id()!r}, inputs={self._inputs})"


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """Returns the request's input of that name, or None if it has none."""
    if type(inference_request) is not InferenceRequest:
        return find_by_name(inference_request.inputs(), name)
    for tensor in inference_request._inputs:
        if tensor._name == name:
            return tensor
    return None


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


def _check_correlation_id(given: Any) -> int | str:
    """Returns a plain string or number. Each mistake raises the type of exception that it does in Triton."""
    if isinstance(given, Text):
        return to_text("correlation_id", given)
    try:
        return to_integer("correlation_id", given, UINT64)
    except TypeError:
        kind = TypeError if given is None else RuntimeError if isinstance(given, int) else TritonModelException
        raise kind(f"correlation_id must be a string, or a number from 0 to 2^64-1, got {quote(given)}") from None
