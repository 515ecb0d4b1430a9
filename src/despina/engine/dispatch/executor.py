"""Runs batches on a model's instances, and answers their requests."""

import asyncio
import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import Protocol

from despina.core.budgets.unsent_responses import PRODUCER, UnsentResponses
from despina.core.errors import ServingError
from despina.core.ipc.frames import (
    DROPPED,
    FINAL,
    NO_RESPONSE,
    RESCHEDULED,
    BatchFrame,
    CancelFrame,
    ResponseFrame,
    ResultsFrame,
)
from despina.core.requests import Buffers, ResponseHeader
from despina.engine.dispatch.decoupled import DecoupledStreams, SenderHandle, delivery_failure
from despina.engine.inference.request import Request, cancelled_error, delivery_error
from despina.engine.inference.responder import Responder
from despina.engine.stats.statistics import FailureReason
from despina.scheduling.latency import LatencyEstimator
from despina.workers.worker import InstanceHandle


class BatchGate(Protocol):
    """Holds a batch back until its instance may run. The rate limiter is the one implementation."""

    def enter(self, instance: InstanceHandle, start: Callable[[], None]) -> None:
        """Calls `start` once, now or later."""

    def leave(self, instance: InstanceHandle) -> None: ...


@dataclass(frozen=True)
class DispatcherConfig:
    """The settings of one model's dispatcher and executor."""

    responder: Responder
    gate: BatchGate | None = None
    in_order: bool = False  # responses leave in the order of their batches
    max_requests: int = 1  # in a batch
    max_queue_seconds: float = 0.0
    max_execution_seconds: float = 0.0
    unsent: UnsentResponses | None = None  # batches wait while the model's responses add to these past their limit


class InFlightBatch:
    """A batch that was given to an instance."""

    __slots__ = (
        "answer",
        "cancelled",
        "first_serial",
        "instance",
        "left_backlog",
        "requests",
        "rescheduled",
        "returned_ns",
        "sent_ns",
        "streamed",
        "taken_ns",
    )

    def __init__(self, instance: InstanceHandle, requests: list[Request], now_ns: int, left_backlog: bool) -> None:
        self.instance = instance
        self.requests = requests
        self.left_backlog = left_backlog  # it left others waiting
        self.taken_ns = self.sent_ns = self.returned_ns = now_ns  # from the queue, past the gate, and answered
        self.first_serial = 0  # until it has passed the gate
        self.cancelled: list[Request] = []
        self.streamed: list[Request] = []  # those whose sender has been heard from
        self.rescheduled: dict[Request, Buffers] | None = None  # by their senders, before the batch was answered
        self.answer: ResultsFrame | ServingError | None = None

    def serial_of(self, request: Request) -> int:
        return self.first_serial + self.requests.index(request)


class BatchSource:
    """The callbacks from an executor to its dispatcher. The defaults suit a source without a queue, such as warm-up."""

    @property
    def waiting(self) -> int:
        return 0

    def on_batch_sent(self, batch: InFlightBatch) -> None:
        """Called when the batch has passed the gate, and gone to the worker."""

    def on_instance_free(self, instance: InstanceHandle) -> None:
        """Called when a live instance's batch has ended, before that batch's requests are answered."""

    def on_batch_answered(self, batch: InFlightBatch) -> None:
        """Called after the batch's requests were answered, or were held behind an earlier batch's."""

    def reschedule(self, request: Request) -> bool:
        """Queues a request that the model wants to run again. Returns False to end the request instead."""
        return False

    def remove_waiting(self, request: Request) -> bool:
        """Takes a request out of the queue. Returns False if it is not there."""
        return False

    def remove_from_batch(self, batch: InFlightBatch, position: int) -> None:
        """Takes a request out of a batch that waits at the gate."""
        del batch.requests[position]

    def on_request_failing(self, request: Request) -> None:
        """Called just before a request fails."""


class Executor:
    """Sends one model's batches to its instances, and turns their results into responses. It has no queue.

    A batch goes from `run`, past the gate, to the worker. When its results return, the instance gets its next batch
    first, and then each request is answered, in the order of the batches if the config asks for that. A request is in
    one batch, or in `streams`, or in both if its response sender sends while its batch runs.
    """

    def __init__(self, config: DispatcherConfig, source: BatchSource) -> None:
        self.batches: list[InFlightBatch] = []  # at the gate or running, oldest first
        # Only where responses leave in order: the unanswered batches, and the requests whose results are held behind
        # an earlier batch. One slow batch can hold up any number, so these are looked up by key, never searched.
        self._unanswered: collections.OrderedDict[InFlightBatch, None] = collections.OrderedDict()
        self.held: dict[Request, InFlightBatch] = {}
        self._held_serials: dict[tuple[InstanceHandle, int], InFlightBatch] = {}
        self.latency = LatencyEstimator(config.max_requests)
        self.streams = DecoupledStreams(config.responder)
        self._source = source
        self._responder = config.responder
        self._outputs = config.responder.outputs
        self._statistics = config.responder.statistics
        self._in_order = config.in_order
        self._gate = config.gate
        self._max_execution_seconds = config.max_execution_seconds
        self.unsent = config.unsent or UnsentResponses()
        self._watchdogs: dict[InFlightBatch, asyncio.TimerHandle] = {}

    def oldest_running(self) -> InFlightBatch | None:
        return next((batch for batch in self.batches if batch.answer is None and batch.first_serial), None)

    def run(self, instance: InstanceHandle, requests: list[Request], now_ns: int, left_backlog: bool = False) -> None:
        """Gives a batch to an instance that has none. No request ends before this returns."""
        batch = InFlightBatch(instance, requests, now_ns, left_backlog)
        self.batches.append(batch)
        if self._in_order:
            self._unanswered[batch] = None
        if self.unsent.is_full:
            self.unsent.wait(self._responder.model_name, functools.partial(self._resume_batch, batch))
        elif self._gate is None:
            self._send(batch)
        else:
            self._gate.enter(instance, functools.partial(self._send_after_wait, batch))

    def fail(self, request: Request, error: ServingError, reason: FailureReason) -> None:
        """Fails a request that is in no queue, unless it has ended."""
        if not request.has_ended:
            self._source.on_request_failing(request)
            self.streams.fail(request, error, reason)

    def cancel(self, request: Request) -> None:
        """Cancels a request wherever it is. One that is running ends with its batch, and its model is told now."""
        if self.remove_at_gate(request):
            self.fail(request, cancelled_error(), FailureReason.CANCELED)
            return
        for batch in [self.held[request]] if request in self.held else self.batches:
            if request in batch.requests and request not in batch.cancelled:
                batch.cancelled.append(request)
                if batch.answer is None and batch.first_serial:
                    _send_cancel_frame(batch, request)
                if request not in batch.streamed:
                    return  # it ends with its batch, or at its sender's first response
        if self._source.remove_waiting(request) or request in self.streams.requests:
            self.fail(request, cancelled_error(), FailureReason.CANCELED)

    def remove_at_gate(self, request: Request) -> bool:
        """Takes a request out of a batch that waits at the gate. Returns False if it is in none."""
        for batch in self.batches:
            if not batch.first_serial and request in batch.requests:
                self._source.remove_from_batch(batch, batch.requests.index(request))
                return True
        return False

    def _resume_batch(self, batch: InFlightBatch) -> None:
        """Takes a batch on to the gate, once the unsent responses have fallen below their limit."""
        batch.taken_ns = monotonic_ns()  # the wait says nothing of the model's speed
        if self._gate is None:
            self._send_after_wait(batch)
        else:
            self._gate.enter(batch.instance, functools.partial(self._send_after_wait, batch))

    def _deliver_charged(self, deliver: Callable[[], None]) -> None:
        """Calls `deliver`, and charges the responses that it leaves unsent to this model."""
        token = PRODUCER.set(self._responder.model_name)
        try:
            deliver()
        finally:
            PRODUCER.reset(token)

    def _send_after_wait(self, batch: InFlightBatch) -> None:
        batch.sent_ns = monotonic_ns()
        if all(request.has_ended for request in batch.requests):  # so there is nobody to get this error
            asyncio.get_running_loop().call_soon(self._finish, batch, cancelled_error())
        else:
            self._send(batch)

    def _send(self, batch: InFlightBatch) -> None:
        instance = batch.instance
        frame = BatchFrame(instance.number, instance.next_serial, [], [], [])
        for request in batch.requests:
            frame.headers.append(request.work_header)
            frame.ids.append(request.id)
            frame.parameters.append(request.parameters.pack())
            frame.inputs.append(request.buffers)
            request.buffers = []  # the worker is now their only holder
        if self._max_execution_seconds:
            loop = asyncio.get_running_loop()
            self._watchdogs[batch] = loop.call_later(self._max_execution_seconds, self._kill_hung_worker, instance)
        batch.first_serial = instance.next_serial
        instance.next_serial += len(batch.requests)
        instance.running = True
        instance.on_response = self._receive_response
        instance.worker.ask(instance.number, frame, functools.partial(self._finish, batch))
        self._source.on_batch_sent(batch)

    def _kill_hung_worker(self, instance: InstanceHandle) -> None:
        limit = f"max_execution_seconds ({self._max_execution_seconds:g})"
        instance.worker.kill(f"was ended, since a batch of instance '{instance.spec.name}' ran for over {limit}")

    def _finish(self, batch: InFlightBatch, answer: ResultsFrame | ServingError) -> None:
        """Handles a batch's results or error: frees its instance, and then answers its requests."""
        batch.answer, batch.returned_ns = answer, monotonic_ns()
        if self._watchdogs and (watchdog := self._watchdogs.pop(batch, None)):
            watchdog.cancel()
        if isinstance(answer, ResultsFrame):
            self._record_latency(batch)
        else:
            self.latency.forget_backlog()
        instance = batch.instance
        instance.running = False
        if self._gate is not None:
            self._gate.leave(instance)
        if instance.worker.exit_error is None:
            self._source.on_instance_free(instance)  # first, so that the model works while the responses are written
        self.batches.remove(batch)
        if self.unsent.is_full:
            self._deliver_charged(functools.partial(self._respond_or_hold, batch, answer))
        else:
            self._respond_or_hold(batch, answer)
        self._source.on_batch_answered(batch)

    def _respond_or_hold(self, batch: InFlightBatch, answer: ResultsFrame | ServingError) -> None:
        if not self._in_order:
            self._respond(batch, answer)
        elif batch in self._unanswered:  # an earlier batch may have ended meanwhile, and taken this one along
            self._respond_in_order(batch, answer)

    def _record_latency(self, batch: InFlightBatch) -> None:
        rows = 0
        for request in batch.requests:
            rows += request.scheduling.rows
        ns, has_backlog = batch.returned_ns - batch.taken_ns, self._source.waiting > 0
        self.latency.record(batch.returned_ns, ns, len(batch.requests), max(rows, 1), batch.left_backlog, has_backlog)

    def _respond_in_order(self, batch: InFlightBatch, answer: ResultsFrame | ServingError) -> None:
        """Answers the batch if it is the oldest, or else holds it; then answers the held batches that are now due."""
        unanswered = self._unanswered
        # A model that waits for its call may be running the very batch that the answer would be held behind.
        if next(iter(unanswered)) is batch or any(request.caller for request in batch.requests):
            del unanswered[batch]
            self._respond(batch, answer)
        else:
            for position, request in enumerate(batch.requests):
                self.held[request] = self._held_serials[batch.instance, batch.first_serial + position] = batch
        while unanswered:
            earliest = next(iter(unanswered))
            results = earliest.answer
            if results is None:
                return
            del unanswered[earliest]
            for position, request in enumerate(earliest.requests):
                self.held.pop(request, None)
                self._held_serials.pop((earliest.instance, earliest.first_serial + position), None)
            self._respond(earliest, results)

    def _respond(self, batch: InFlightBatch, results: ResultsFrame | ServingError) -> None:
        """Ends each of the batch's requests with its result, or leaves it open for its sender, and counts the batch."""
        if not isinstance(results, ResultsFrame):
            for request in batch.requests:
                self._fail_in_batch(batch, request, results, FailureReason.BACKEND)
            self._statistics.timings.occupied_ns += monotonic_ns() - batch.sent_ns
            return
        known_headers = self._outputs.headers
        rows = 0
        arrivals_ns = []  # of the requests that succeed
        for position, request in enumerate(batch.requests):
            if (trace := request.context.trace) is not None:
                trace.add_compute(batch.sent_ns, results.stages_ns())
            encoded, buffers = results.headers[position], results.outputs[position]
            header = known_headers.get(encoded)
            if header is None and encoded in (NO_RESPONSE, RESCHEDULED):
                rows += 0 if request in batch.cancelled else request.scheduling.rows
                self._leave_open(batch, request, buffers if encoded else None)
                continue
            if request.has_ended:
                continue
            try:
                header = header or self._outputs.decode_header(encoded)
                self._succeed(batch, request, header, buffers)
                if request.after_delivery is None:
                    if request.is_counted:
                        arrivals_ns.append(request.arrival_ns)
                else:
                    times = request.arrival_ns, batch.sent_ns, results.stages_ns()
                    request.after_delivery.append(functools.partial(self._count_late_success, *times))
                rows += request.scheduling.rows
            except ServingError as error:
                reason = delivery_failure(error) if header else FailureReason.BACKEND
                self._fail_in_batch(batch, request, error.detached(), reason)
            except Exception as error:
                self.fail(request, delivery_error(self._responder.model_name, error), FailureReason.OTHER)
        if rows:
            stages_ns = results.stages_ns()
            self._statistics.count_batch(rows, arrivals_ns, batch.sent_ns, monotonic_ns(), stages_ns, batch.returned_ns)
        else:
            self._statistics.timings.occupied_ns += batch.returned_ns - batch.sent_ns

    def _succeed(self, batch: InFlightBatch, request: Request, header: ResponseHeader, buffers: Buffers) -> None:
        """Ends a request with its response, or raises what keeps it from succeeding."""
        if (batch.cancelled and request in batch.cancelled) or (batch.streamed and request in batch.streamed):
            raise cancelled_error()
        if self.streams.requests:
            self.streams.close(request)  # it may have been rescheduled
        request.succeed(header, buffers)

    def _count_late_success(self, arrival_ns: int, sent_ns: int, stages_ns: tuple[int, int, int]) -> None:
        self._statistics.count_batch(0, [arrival_ns], sent_ns, monotonic_ns(), stages_ns)

    def _fail_in_batch(
        self, batch: InFlightBatch, request: Request, error: ServingError, reason: FailureReason
    ) -> None:
        self.fail(request, error, FailureReason.CANCELED if request in batch.cancelled else reason)

    def _leave_open(self, batch: InFlightBatch, request: Request, inputs: Buffers | None) -> None:
        """Lets the request outlive its batch: with its sender, or to run again with `inputs`."""
        if request not in batch.streamed:
            self._open_sender(batch, request)
        if inputs is None and batch.rescheduled is not None:
            inputs = batch.rescheduled.get(request)
        if inputs is not None:
            self._reschedule(request, inputs)

    def _reschedule(self, request: Request, inputs: Buffers) -> None:
        if not request.has_ended:
            request.buffers = inputs
            self.streams.rescheduled.add(request)
            if not self._source.reschedule(request):
                self.streams.close(request)
                request.finish()

    def _reschedule_from_sender(self, sender: SenderHandle, inputs: Buffers) -> None:
        """Queues a request again as its coroutine asks, but not before its batch is answered."""
        batch = self._find_unanswered(sender.instance, sender.serial)
        if batch is None:
            self._reschedule(sender.request, inputs)
        else:
            batch.rescheduled = batch.rescheduled or {}
            batch.rescheduled[sender.request] = inputs

    def _open_sender(self, batch: InFlightBatch, request: Request) -> SenderHandle | None:
        """Opens and returns a request's response sender. Returns None if the request has ended or was cancelled."""
        batch.streamed.append(request)
        if request.has_ended:
            _send_cancel_frame(batch, request)
            return None
        sender = self.streams.open(batch.instance, batch.serial_of(request), request, batch.sent_ns)
        if request in batch.cancelled:
            self.fail(request, cancelled_error(), FailureReason.CANCELED)
            return None
        return sender

    def _receive_response(self, instance: InstanceHandle, frame: ResponseFrame | ServingError) -> None:
        """Passes a decoupled response to its stream. An error in its place fails all the instance's streams."""
        streams = self.streams
        if not isinstance(frame, ResponseFrame):
            for sender in list(streams.senders.values()):
                if sender.instance is instance and not sender.request.has_ended:
                    self._withdraw_rescheduled(sender.request)
                    self.fail(sender.request, frame, FailureReason.BACKEND)
            return
        known = streams.senders.get((instance, frame.serial)) or self._on_first_response(instance, frame.serial)
        if known is not None:
            if frame.flags & (FINAL | DROPPED) and known.request in streams.rescheduled:
                self._withdraw_rescheduled(known.request)
            if frame.header == RESCHEDULED:
                self._reschedule_from_sender(known, frame.outputs)
            elif self.unsent.is_full:
                self._deliver_charged(functools.partial(streams.receive, known, frame))
            else:
                streams.receive(known, frame)

    def _on_first_response(self, instance: InstanceHandle, serial: int) -> SenderHandle | None:
        """Opens a sender that is heard from while its batch still runs. Returns None if its request has ended."""
        batch = self._find_unanswered(instance, serial)
        if batch is None:
            return None
        request = batch.requests[serial - batch.first_serial]
        return None if request in batch.streamed else self._open_sender(batch, request)

    def _find_unanswered(self, instance: InstanceHandle, serial: int) -> InFlightBatch | None:
        """Returns the batch of a request, if that still runs or is held behind an earlier one."""
        held = self._held_serials.get((instance, serial))
        for batch in self.batches if held is None else [held]:
            position = serial - batch.first_serial
            if batch.instance is instance and batch.first_serial and 0 <= position < len(batch.requests):
                return batch
        return None

    def _withdraw_rescheduled(self, request: Request) -> None:
        """Unqueues a rescheduled request, since the sender from an earlier run is about to end it."""
        if not self._source.remove_waiting(request):
            self.remove_at_gate(request)


def _send_cancel_frame(batch: InFlightBatch, request: Request) -> None:
    batch.instance.worker.send(CancelFrame(batch.instance.number, batch.serial_of(request)))
