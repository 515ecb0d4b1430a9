"""Runs batches on one instance of a compiled backend. sdk/c/backend/requests.c is the other end."""

import contextlib
import math
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from time import monotonic_ns
from typing import Any

from numpy import ndarray

from despina.core import c_api, datatypes, log
from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError
from despina.core.ipc.headers import WorkHeader
from despina.core.ipc.wire import TRACED, split_id
from despina.core.limits import MAX_RANK
from despina.core.memo import Memo
from despina.core.requests import NO_PARAMETERS, Scalar
from despina.core.tensors import NUMPY_TYPES, TensorSpec, check_strings
from despina.runtime.backend import Batch, Deferred, ModelResponse, Outcome, ResponseSender, WorkerRequest, to_array
from despina.runtime.backends.compiled.library import BackendLibrary, to_error

# A response as C gives it: its tensors by name and its parameters, or None and an error's code and message.
CResponse = tuple[dict[bytes, tuple[c_api.CSpec, bytes]] | None, Any]
# A header's inputs and requested outputs as C takes them, and the positions of its BYTES inputs.
CHeader = tuple[tuple[c_api.CSpec, ...], tuple[bytes, ...], list[int]]


class CompiledInstance:
    """An InstanceRunner that lends each batch to the backend's TRITONBACKEND_ModelInstanceExecute."""

    needs_own_thread = True
    keeps_outputs = False
    takes_gpu_inputs = False

    def __init__(
        self,
        library: BackendLibrary,
        address: int,
        config: ModelConfig,
        device_lock: "threading.Lock | None",
        close: Callable[[int], None],
    ) -> None:
        self.hooks: Mapping[str, Callable[..., object]] = {}
        self.library_name = library.name
        self._execute = library.api.execute
        self._address = address
        self._output_names = sorted(output.name for output in config.output)  # a state is not a requested output
        self._device_lock = device_lock or contextlib.nullcontext()
        self._close = close
        self._headers: Memo[WorkHeader, CHeader] = Memo()
        self._outputs: Memo[c_api.CSpec, tuple[TensorSpec, int]] = Memo()

    def execute(self, batch: Batch) -> Sequence[Outcome]:
        outcomes: list[Any] = [Deferred.WITH_SENDER] * len(batch.requests)
        sources = []
        for position, request in enumerate(batch.requests):
            try:
                sources.append(self._describe(request, position))
            except ServingError as error:
                outcomes[position] = error.detached()
        if not sources:
            return outcomes
        running = RunningBatch(batch, self)
        with self._device_lock:
            began_ns = monotonic_ns()
            answers, start_ns, end_ns = self._execute(self._address, running, sources, log.verbosity)
        now_ns = monotonic_ns()
        is_reported = began_ns <= start_ns <= end_ns <= now_ns
        batch.started_ns, batch.ended_ns = (start_ns, end_ns) if is_reported else (began_ns, now_ns)
        for source, answer in zip(sources, answers, strict=True):
            position = source[-1]
            if type(answer) is tuple:
                outcomes[position] = self.read_response(answer)
                if running.senders and (sender := running.senders.get(position)):
                    sender.discard()
            else:
                running.sender_for(position)  # now, since the batch is about to close
                if answer:
                    outcomes[position] = Deferred.RESCHEDULED
        return outcomes

    def close(self) -> None:
        self._close(self._address)

    def read_response(self, response: CResponse) -> ModelResponse | ServingError:
        """Converts a response from C. An output whose bytes do not match its shape makes it an error."""
        tensors, rest = response
        if tensors is None:
            return to_error(*rest)
        outputs = []
        for described, data in tensors.values():
            spec, size = self._outputs.get(described) or self._read_spec(described)
            name, datatype, shape = spec
            try:
                if datatype is datatypes.BYTES and size == 0:
                    outputs.append((name, datatype, to_array(spec, data)))
                    continue
                if len(data) == size:
                    outputs.append((name, datatype, ndarray(shape, NUMPY_TYPES[datatype], data)))
                    continue
            except (ServingError, ValueError):
                pass
            problem = f"{self.library_name} gave output {spec} a buffer of {len(data)} bytes"
            return ServingError(Code.INTERNAL, f"{problem}, which does not hold the elements of that shape")
        return outputs, rest

    def _read_spec(self, described: c_api.CSpec) -> tuple[TensorSpec, int]:
        """Returns an output's spec, and its size in bytes: 0 for BYTES, and -1 if no tensor can have its shape."""
        name, code, packed = described
        datatype, shape = datatypes.BY_CODE[code], struct.unpack(f"{len(packed) // 8}q", packed)
        size = math.prod(shape) * datatype.size if min(shape, default=0) >= 0 and len(shape) <= MAX_RANK else -1
        spec = TensorSpec(name.decode(errors="replace"), datatype, shape)
        return self._outputs.remember(described, (spec, size), len(name) + len(packed))

    def _describe(self, request: WorkerRequest, position: int) -> tuple[Any, ...]:
        """Returns a request as C reads it. Raises ServingError for malformed BYTES, which a backend would overrun."""
        header, given, id = request.header, request.parameters, request.id
        specs, outputs, strings = self._headers.get(header) or self._describe_header(header)
        for at in strings:
            check_strings(request.inputs[at], header.inputs[at])
        parameters = None
        if given is not NO_PARAMETERS:
            sequence = given.correlation_id
            sequence_id = sequence.encode() if isinstance(sequence, str) else sequence
            values = {name: _within_c_types(value) for name, value in given.for_model.items()}
            parameters = sequence_id, given.flags, given.timeout_us, c_api.describe_parameters(values)
        return specs, outputs, split_id(id)[2] if id[:1] == TRACED else id, request.inputs, parameters, position

    def _describe_header(self, header: WorkHeader) -> CHeader:
        outputs = tuple(name.encode() for name in self._output_names if name in header.outputs)
        strings = [at for at, spec in enumerate(header.inputs) if spec.datatype is datatypes.BYTES]
        described = c_api.describe_specs(header.inputs), outputs, strings
        return self._headers.remember(header, described, len(repr(described)))


def _within_c_types(value: Scalar) -> Scalar:
    """Returns a parameter's value, as a float if it is a whole number that an int64_t would wrap around."""
    return float(str(value)) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


class RunningBatch:
    """The Python end of a batch's requests, which may outlive the batch. C calls it from any thread, by position."""

    __slots__ = ("_batch", "_instance", "_lock", "senders")

    def __init__(self, batch: Batch, instance: CompiledInstance) -> None:
        self._batch = batch
        self._instance = instance
        self._lock = threading.Lock()
        self.senders: dict[int, ResponseSender | None] = {}  # None once a rescheduled request is let go of

    def sender_for(self, position: int) -> ResponseSender | None:
        with self._lock:
            if position not in self.senders:
                self.senders[position] = self._batch.owner.open_sender(self._batch, position)
            return self.senders[position]

    def send(self, position: int, response: CResponse | None, final: int) -> None:
        sender = self.sender_for(position)
        assert sender
        sender.send(response and self._instance.read_response(response), bool(final))

    def is_cancelled(self, position: int) -> bool:
        sender = self.senders.get(position)
        return sender.is_cancelled() if sender else self._batch.owner.is_cancelled(self._batch, position)

    def abandon(self, position: int, is_rescheduled: int) -> None:
        """Handles a request that the backend has let go of without a final response: unless rescheduled, it fails."""
        if is_rescheduled:
            with self._lock:
                sender, self.senders[position] = self.senders.get(position), None
            if sender:
                sender.mark_rescheduled()
        elif sender := self.sender_for(position):
            problem = f"{self._instance.library_name} released a request without ending it"
            sender.send(ServingError(Code.INTERNAL, f"{problem} by TRITONSERVER_RESPONSE_COMPLETE_FINAL"), True)
