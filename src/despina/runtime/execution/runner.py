"""Turns a frame into a batch, runs it, and turns its outcomes into a frame."""

import functools
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from despina.core.config import ModelConfig
from despina.core.datatypes import BYTES
from despina.core.errors import ServingError
from despina.core.ipc.arena import Heap
from despina.core.ipc.frames import NO_RESPONSE, RESCHEDULED, BatchFrame, ResultsFrame
from despina.core.ipc.headers import WorkHeader, decode_work, encode_failure, encode_result, pack_spec
from despina.core.memo import Memo
from despina.core.requests import Buffers, unpack_parameters
from despina.core.tensors import pack_strings
from despina.runtime.backend import Batch, Deferred, InstanceRunner, ModelResponse, Outcome, WorkerRequest
from despina.runtime.channel.base import Channel
from despina.runtime.execution.packing import TINY_BYTES, pack
from despina.runtime.execution.senders import ChannelSender
from despina.runtime.execution.uniform import UniformBatchOutputs
from despina.runtime.failures import report_exception
from despina.runtime.gpu import driver
from despina.runtime.gpu.arrays import GpuArray
from despina.runtime.gpu.faults import FaultMonitor


class BatchRunner:
    """Runs the server's batches on one instance, from frame to frame. It is the BatchOwner of those batches."""

    def __init__(
        self,
        instance: InstanceRunner,
        config: ModelConfig,
        heap: Heap,
        channel: Channel,
        number: int,
        faults: FaultMonitor,
    ) -> None:
        self._instance = instance
        self._model_name = config.name
        self._declared = {output.name for output in config.output}
        self._heap = heap
        self._channel = channel
        self._number = number
        self._faults = faults
        self._work_headers: Memo[bytes, WorkHeader] = Memo()
        self._last_result: tuple[object, bytes] = None, b""  # its outputs, and its header
        self.batch: Batch | None = None  # while it runs
        self._requests: list[WorkerRequest] = []  # of that batch, as they came
        self._received_ns = 0
        self.last_size = 0  # in requests
        self.has_failed = False  # whether a request or the GPU has failed since this was last reset

    def run(self, frame: BatchFrame) -> ResultsFrame:
        return self.end(execute(self._instance, self.begin(frame), self._model_name))

    def begin(self, frame: BatchFrame) -> Batch:
        """Returns a frame's batch, which counts as running until `end`."""
        self._received_ns = monotonic_ns()
        self._requests = self._decode(frame)
        self.batch = batch = Batch(self._requests, self, frame.first_serial)
        return batch

    def end(self, outcomes: Sequence[Outcome]) -> ResultsFrame:
        batch, requests, received_ns = self.batch, self._requests, self._received_ns
        assert batch is not None
        ended_ns = batch.ended_ns or monotonic_ns()
        started_ns = batch.started_ns or ended_ns

        results = ResultsFrame(self._number, started_ns - received_ns, ended_ns - started_ns, 0, [])
        if isinstance(outcomes, UniformBatchOutputs):
            results.headers = [self.encode(requests[0].header, outcomes[0])[0]] * len(requests)
            results.outputs = outcomes.split()
        else:
            for position, outcome in enumerate(outcomes):
                if isinstance(outcome, (tuple, ServingError)):
                    header, tensors = self.encode(requests[position].header, outcome)
                elif outcome is Deferred.RESCHEDULED:
                    header, tensors = RESCHEDULED, requests[position].inputs
                else:
                    header, tensors = NO_RESPONSE, []
                results.headers.append(header)
                results.outputs.append(tensors)
        results.output_ns = monotonic_ns() - ended_ns
        self.batch, self._requests, self.last_size = None, [], len(requests)
        batch.close()
        return results

    def is_cancelled(self, batch: Batch, position: int) -> bool:
        return self._channel.is_cancelled(self._number, batch.first_serial + position)

    def open_sender(self, batch: Batch, position: int) -> ChannelSender:
        encode = functools.partial(self.encode, batch.requests[position].header)
        return ChannelSender(self._channel, self._number, batch.first_serial + position, encode, self._faults)

    def encode(self, header: WorkHeader, outcome: ModelResponse | ServingError) -> tuple[bytes, Buffers]:
        """Returns a result's header, and copies of the wanted outputs: the model may use its arrays again."""
        if isinstance(outcome, ServingError):
            return self._encode_error(outcome)
        outputs, parameters = outcome
        entries: list[object] = []
        tensors: list[Any] = []
        unpacked: list[int] = []
        undeclared: list[str] = []
        gpus = None
        try:
            for name, datatype, array in outputs:
                if name in header.outputs:
                    entries.append(pack_spec(name, datatype.code, array.shape))
                    if type(array) is GpuArray:  # named by UUID, since another process may number the GPUs differently
                        gpus = (gpus or {}) | {name: driver.uuids()[array.device]}
                    if datatype is BYTES:
                        tensors.append(pack_strings(array.ravel().tolist()))
                    elif array.nbytes < TINY_BYTES:
                        tensors.append(array.tobytes())
                    else:
                        unpacked.append(len(tensors))
                        tensors.append(array)
                elif name not in self._declared:
                    undeclared.append(name)
            if unpacked:
                pack(tensors, unpacked, self._heap)
            if parameters or undeclared or gpus:
                return encode_result(entries, parameters, undeclared, gpus), tensors
        except Exception as error:
            return self._encode_error(report_exception(error, f"model '{self._model_name}' gave an unusable output"))
        # A frame carries an object that it repeats only once, and the server then looks it up only once.
        last_entries, encoded = self._last_result
        if entries != last_entries:
            encoded = encode_result(entries, None, None, None)
            self._last_result = entries, encoded
        return encoded, tensors

    def _encode_error(self, error: ServingError) -> tuple[bytes, Buffers]:
        self.has_failed = True
        return encode_failure(error), []

    def _decode(self, frame: BatchFrame) -> list[WorkerRequest]:
        headers = self._work_headers
        requests = []
        for position, encoded in enumerate(frame.headers):
            header = headers.get(encoded) or headers.remember(encoded, decode_work(encoded), len(encoded))
            parameters = unpack_parameters(frame.parameters[position])
            requests.append(WorkerRequest(header, frame.ids[position], parameters, frame.inputs[position]))
        return requests


def execute(instance: InstanceRunner, batch: Batch, model_name: str) -> Sequence[Outcome]:
    """Runs a batch on an instance, and turns an exception into the same error for each of its requests."""
    try:
        return instance.execute(batch)
    except SystemExit:
        raise
    except BaseException as error:  # asyncio.CancelledError is no Exception
        return fail_batch(batch, error, model_name)


def fail_batch(batch: Batch, error: BaseException, model_name: str) -> list[Outcome]:
    """Returns the outcomes of a batch whose model has raised."""
    for sender in (batch.senders or {}).values():
        sender.discard()
    count = len(batch.requests)
    return [report_exception(error, f"model '{model_name}' failed", shared=count > 1)] * count
