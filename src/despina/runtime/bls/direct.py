"""Direct calls between the models of a worker group: the only way into a model that bypasses the engine."""

import collections
import contextlib
import threading
from time import monotonic_ns
from typing import Any, Final

from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError
from despina.core.ipc.headers import WorkHeader
from despina.core.memo import Memo
from despina.core.requests import RequestHeader
from despina.core.signature import Signature, reshaped
from despina.core.tensors import TensorSpec, object_array, pack_strings, unpack_strings
from despina.core.validation import TooManyRows, check_request
from despina.runtime import scope
from despina.runtime.backend import Batch, Deferred, InstanceRunner, ModelResponse, Outcome, WorkerRequest
from despina.runtime.bls.request import CallRequest
from despina.runtime.execution.runner import execute
from despina.runtime.gpu import waits
from despina.runtime.gpu.arrays import GpuArray
from despina.runtime.gpu.faults import FaultMonitor

# Recorded in place of the row count, for a call that did not succeed.
FAILED: Final = 0
REFUSED: Final = -1

_BYTES: Final = datatypes.BYTES


class DirectCallee:
    """A model that takes direct calls. It does for them the checks and conversions that the engine would do."""

    def __init__(
        self,
        worker_model: scope.WorkerModel,
        config: ModelConfig,
        instance: InstanceRunner,
        lock: threading.Lock,
        faults: FaultMonitor,
    ) -> None:
        self.worker_model = worker_model
        self.stack_entry = worker_model, worker_model.number  # on the stack of a thread that runs it
        self.instance = instance
        self.lock = lock
        self.faults = faults
        self.signature = Signature.from_config(config, worker_model.source.version)
        self.most_rows = max(config.max_batch_size, 1)
        self.reshapes = any(output.model_shape != output.client_shape for output in self.signature.outputs.values())
        self.headers: Memo[tuple[Any, ...], WorkHeader] = Memo()

    def validate(self, key: tuple[Any, ...], call: CallRequest) -> WorkHeader:
        """Validates a call's tensors against the model, and returns its header, which is remembered under `key`."""
        specs = tuple(TensorSpec(name, datatype, array.shape) for name, datatype, array in call.inputs)
        header = RequestHeader(call.model_name, call.version_text(), specs, call.outputs)
        inputs, rows = check_request(header, self.signature)
        checked = WorkHeader(inputs, set(header.outputs or self.signature.outputs), rows, shares_inputs=True)
        return self.headers.remember(key, checked, 64 * len(inputs))

    def prepare_gpu_input(self, array: GpuArray) -> Any:
        """Returns a GPU input as the callee can use it: copied to the host, or with all writes to it finished."""
        if not self.instance.takes_gpu_inputs:
            return array.to_host()
        if array.staged is None:
            waits.synchronize(array.device)  # the callee may work on a stream of its own
        return array

    def convert_response(self, header: WorkHeader, answer: ModelResponse) -> ModelResponse:
        """Returns the response as the engine would deliver it: only the wanted outputs, copied and reshaped."""
        outputs = []
        for name, datatype, array in answer[0]:
            if name in header.outputs:
                if datatype is _BYTES:
                    array = object_array(unpack_strings(pack_strings(array.ravel().tolist())), array.shape)
                elif self.instance.keeps_outputs:
                    array = array.copy()
                if self.reshapes:
                    output = self.signature.outputs[name]
                    array = array.reshape(reshaped(array.shape, output.model_shape, output.client_shape) or array.shape)
                outputs.append((name, datatype, array))
        return outputs, answer[1]


class _ResponseWaiter:
    """Where the caller of a direct call waits for a response that the callee gives through a response sender."""

    def __init__(self) -> None:
        self.outcome: Outcome = ServingError(Code.INTERNAL, "the model dropped its response sender")
        self.done = threading.Event()


class _DirectSender:
    """The ResponseSender of a direct call. It passes the one response to the waiting caller."""

    def __init__(self, waiter: _ResponseWaiter) -> None:
        self.ended = False
        self._waiter = waiter

    def send(self, outcome: ModelResponse | ServingError | None, final: bool) -> None:
        self.ended = True
        if isinstance(outcome, tuple):
            outcome = [(name, datatype, array.copy()) for name, datatype, array in outcome[0]], outcome[1]
        self._waiter.outcome = outcome or self._waiter.outcome
        self._waiter.done.set()

    def is_cancelled(self) -> bool:
        return False

    def has_room(self) -> bool:
        return True

    def mark_rescheduled(self) -> None:
        """Does nothing: the caller runs a rescheduled request again by itself."""

    def discard(self) -> None:
        """Does nothing: the caller has the response from `execute`."""

    def __del__(self) -> None:
        self._waiter.done.set()


class DirectCalls:
    """Runs calls within a worker group on the caller's thread. It is the BatchOwner of the batches that it makes."""

    def __init__(self, withdrawn: set[int]) -> None:
        self._withdrawn = withdrawn  # the instances that take no more direct calls
        self.models: dict[tuple[str, int], DirectCallee] = {}  # by name, and version or -1
        # Of each call: the callee, its rows or its fault, the caller's instance or -1, and its total and model time.
        self.unreported: collections.deque[tuple[DirectCallee, int, int, int, int]] = collections.deque()
        self._waiters: dict[Batch, _ResponseWaiter] = {}

    def add(self, model: DirectCallee) -> None:
        source = model.worker_model.source
        self.models[source.name, source.version] = model
        if source.is_newest:
            self.models[source.name, -1] = model

    def remove(self, instance: InstanceRunner) -> None:
        self.models = {callee: model for callee, model in self.models.items() if model.instance is not instance}

    def try_call(self, call: CallRequest) -> ModelResponse | ServingError | None:
        """Runs a call directly. Returns None if the callee is absent or busy: the engine then queues it."""
        model = self.models.get((call.model_name, call.version))
        if model is None or (self._withdrawn and model.stack_entry[1] in self._withdrawn):
            return None
        if not model.lock.acquire(False):  # waiting would forgo the engine's batching, and its detection of deadlocks
            return None
        began_ns = monotonic_ns()
        stack = scope.running.stack
        caller = stack[-1][1] if stack else -1
        stack.append(model.stack_entry)
        try:
            key: list[object] = [call.outputs]
            arrays: list[Any] = []
            for name, datatype, array in call.inputs:
                key += (name, datatype, array.shape)
                if datatype is _BYTES:
                    array = pack_strings(array.ravel().tolist())
                elif type(array) is GpuArray:
                    array = model.prepare_gpu_input(array)
                arrays.append(array)
            parameters = call.checked_parameters()
            header = model.headers.get(tuple(key)) or model.validate(tuple(key), call)
            if header.rows > model.most_rows:  # the engine splits it
                return None
            outcome: Outcome = Deferred.RESCHEDULED
            while type(outcome) is Deferred:
                batch = Batch([WorkerRequest(header, call.id, parameters, arrays)], self)
                (outcome,) = execute(model.instance, batch, call.model_name)
                batch.close()
                if self._waiters:
                    outcome = self._await_sender(batch, outcome)
            if type(outcome) is tuple:
                answer = model.convert_response(header, outcome)
                total_ns, infer_ns = monotonic_ns() - began_ns, batch.ended_ns - batch.started_ns
                self.unreported.append((model, header.rows, caller, total_ns, infer_ns))
                return answer
            assert isinstance(outcome, ServingError)
            fault = FAILED
        except TooManyRows:  # the engine refuses it too, and counts that for `explain`
            return None
        except ServingError as error:
            outcome, fault = error.detached(), REFUSED
        finally:
            stack.pop()
            model.lock.release()
        self.unreported.append((model, fault, caller, 0, 0))
        model.faults.end_if_gpu_lost()  # the caller may do without the answer, and report no failure
        return outcome

    def take_totals(self) -> list[Any]:
        """Drains the records into a row for each callee, row count and caller: the calls, total and model time."""
        sums: dict[tuple[DirectCallee, int, int], list[int]] = {}
        with contextlib.suppress(IndexError):
            while True:
                model, rows, caller, total_ns, infer_ns = self.unreported.popleft()
                totals = sums.get((model, rows, caller)) or sums.setdefault((model, rows, caller), [0, 0, 0])
                totals[0] += 1
                totals[1] += total_ns
                totals[2] += infer_ns
        return [
            [model.worker_model.source.name, model.worker_model.source.version, rows, caller, *totals]
            for (model, rows, caller), totals in sums.items()
        ]

    def is_cancelled(self, batch: Batch, position: int) -> bool:
        """Returns whether every request of the caller's batch is cancelled, as for a call through the engine."""
        outer = scope.running_batch()
        if outer is None:
            return False
        return all(outer.owner.is_cancelled(outer, each) for each in range(len(outer.requests)))

    def open_sender(self, batch: Batch, position: int) -> _DirectSender:
        return _DirectSender(self._waiters.setdefault(batch, _ResponseWaiter()))

    def _await_sender(self, batch: Batch, outcome: Outcome) -> Outcome:
        """Returns the final outcome: for a request that was left to its sender, it waits for that one's response."""
        waiter = self._waiters.pop(batch, None)
        if outcome is Deferred.WITH_SENDER and waiter:
            waiter.done.wait()
            return waiter.outcome
        return outcome
