"""What models ask of the server: calls to other models, and questions."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic_ns
from typing import Any

from despina.core.errors import Code, ServingError
from despina.core.ipc import wire
from despina.core.ipc.frames import (
    CREDIT_WINDOW,
    FINAL,
    IN_TRACE,
    AnswerFrame,
    CallCancelFrame,
    CallCreditFrame,
    CallFrame,
    Frame,
    QuestionFrame,
)
from despina.core.ipc.headers import decode_call, encode_result, pack_specs
from despina.core.memo import Memo
from despina.core.metric_registry import MetricRegistry
from despina.core.requests import RequestHeader, ResponseHeader
from despina.engine.background import spawn
from despina.engine.bls import backend_topics
from despina.engine.bls.call import ModelCall
from despina.engine.cache.callees import MAX_NAME_LENGTH, CallGraph
from despina.engine.inference.context import RequestContext
from despina.engine.inference.request import Infer, cancelled_error
from despina.engine.lifecycle.control import ModelControl
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.stats.statistics import FailureReason
from despina.runtime.bls.direct import FAILED
from despina.workers.worker import InstanceHandle, Worker

# Takes the worker that asks, and what it sent. Returns a value for JSON, or an awaitable of one; raises ServingError.
Topic = Callable[[Worker, Any], Any]

_SWEEP_SECONDS = 1.0


class ModelServices:
    """Answers all workers' frames: BLS calls, which it submits to the engine, and questions, by their `topics`."""

    def __init__(
        self,
        registry: ModelRegistry,
        infer: Infer,
        is_ready: Callable[[str, str, str], Awaitable[bool]],
        control: ModelControl,
        call_graph: CallGraph | None,
        metrics: MetricRegistry,  # for the custom metrics of Python models, which a worker holds
        on_worker_ended: Sequence[Callable[[Worker], None]],
    ) -> None:
        self._registry = registry
        self.infer = infer  # a model's unit test replaces this, to mock callees
        self._is_ready = is_ready
        self._control = control
        self._jobs = control.jobs.latest
        self._call_graph = call_graph  # where there is a response cache
        self.topics: dict[str, Topic] = {
            "is_model_ready": self._is_model_ready,
            "calls": self._count_calls,
            "look_up_model": functools.partial(backend_topics.look_up_model, registry, control.on_demand),
            "complete_config": backend_topics.complete_config,
            "load_model": control.load_for_model,
            "unload_model": control.unload_for_model,
            "metric_add_family": lambda worker, payload: metrics.add_family(worker, *payload),
            "metric_add_series": lambda worker, payload: metrics.add_series(worker, *payload),
            "metric_update": lambda worker, payload: metrics.update(*payload),
            "metric_value": lambda worker, payload: metrics.value(*payload),
        }
        self._on_worker_ended = on_worker_ended
        self._calls: dict[Worker, dict[int, ModelCall]] = {}
        self._headers: Memo[tuple[str, bytes], RequestHeader] = Memo()  # by namespace and text
        self._encoded_headers: Memo[ResponseHeader, bytes] = Memo()
        self._sweep_planned = False

    def receive(self, worker: Worker, frame: Frame) -> None:
        if isinstance(frame, CallFrame):
            self._begin_call(worker, frame)
        elif isinstance(frame, QuestionFrame):
            self._answer_question(worker, frame.number, *wire.load_json(frame.body))
        elif isinstance(frame, CallCreditFrame):
            if call := self._calls.get(worker, {}).get(frame.number):
                call.add_credits(frame.credits)
        elif isinstance(frame, CallCancelFrame) and (call := self._calls.get(worker, {}).get(frame.number)):
            call.abort(cancelled_error())

    def worker_ended(self, worker: Worker) -> None:
        for call in list(self._calls.pop(worker, {}).values()):
            call.abort(cancelled_error())
        for callback in self._on_worker_ended:
            callback(worker)

    def _begin_call(self, worker: Worker, frame: CallFrame) -> None:
        instance = frame.instance
        key = worker.owners[instance].source.namespace, frame.header
        header = self._headers.get(key)
        if header is None:
            header = self._headers.remember(key, decode_call(frame.header), len(frame.header))
            header.namespace = key[0]
        if self._call_graph is not None:
            caller = worker.owners[instance].source.name
            self._call_graph.note_call(key[0], caller, header.model_name, header.model_version)
        call = ModelCall(worker, frame, header, self._calls.setdefault(worker, {}), self._encode_header)
        if frame.flags & IN_TRACE:
            span, _, call.id = wire.split_id(call.id)
            call.context = RequestContext(trace=span)
        if self._jobs and not worker.owners[instance].started:
            self._control.load_for_call(header.model_name, key[0])
        if self._jobs and self._is_loading(header):
            spawn(self._call_once_loaded(call, instance), call.fail)
        else:
            self.infer(call)
        if not self._sweep_planned:
            self._sweep_planned = True
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep_for_deadlocks)

    def _is_loading(self, header: RequestHeader) -> bool:
        """Returns whether the model is loading, and has no version yet that could answer the request."""
        record = self._registry.find_unambiguous(header.model_name, header.namespace)
        version = header.model_version
        return bool(record and record.is_loading and not any(version in ("", str(each)) for each in record.versions))

    async def _call_once_loaded(self, call: ModelCall, instance: int) -> None:
        await self._control.wait_until_loaded(call.worker, instance, call.header.model_name)
        if call.is_open:
            self.infer(call)

    def _encode_header(self, header: ResponseHeader) -> bytes:
        encoded = self._encoded_headers.get(header)
        if encoded is None:
            encoded = encode_result(pack_specs(header.outputs), header.parameters, None, header.gpus)
            self._encoded_headers.remember(header, encoded, len(encoded))
        return encoded

    def _sweep_for_deadlocks(self) -> None:
        """Looks, once a second, for the deadlocks that no single event reveals."""
        long_ago_ns = monotonic_ns() - _SWEEP_SECONDS * 1e9
        old = [call for calls in self._calls.values() for call in calls.values() if call.arrival_ns < long_ago_ns]
        free: set[InstanceHandle] = set()
        for call in old:
            call.fail_if_deadlocked(free)
        # A stream that is left unread may block the very instance that its reader is waiting for, by another way.
        held = {call for call in old if call.backpressure and call.backpressure.held}
        wanted = {queue for call in old if call not in held for queue in call.awaited_queues()} if held else set()
        for call in held:
            if wanted.intersection(call.queues):
                call.add_credits(16 * CREDIT_WINDOW)
        self._sweep_planned = any(self._calls.values())
        if self._sweep_planned:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep_for_deadlocks)

    def _answer_question(self, worker: Worker, number: int, topic: str, payload: Any) -> None:
        """Runs a question's topic, and sends the worker the result. A question numbered 0 wants no answer."""

        def answer(encoded: bytes) -> None:
            if number:
                worker.send(AnswerFrame(number, FINAL, encoded, []))

        async def answer_later(result: Awaitable[object]) -> None:
            answer(wire.dump_json({"value": await result}))

        try:
            result = self.topics[topic](worker, payload)
        except ServingError as error:
            answer(wire.encode_error(error))
            return
        if result is None and not number:
            return
        if inspect.isawaitable(result):
            spawn(answer_later(result), lambda error: answer(wire.encode_error(error)))
        else:
            answer(wire.dump_json({"value": result}))

    async def _is_model_ready(self, worker: Worker, payload: list[str]) -> bool:
        if self._call_graph is not None:
            for owner in worker.owners.values():  # the question does not say which of them asks
                self._call_graph.note_call(owner.source.namespace, owner.source.name, payload[0], payload[1])
        try:
            return await self._is_ready(payload[0], payload[1], _namespace(worker))
        except ServingError as error:
            if error.code is not Code.NOT_FOUND:
                raise
            return False

    def _count_calls(self, worker: Worker, payload: list[Any]) -> None:
        """Counts a worker's direct calls, which the engine never saw, and the time that its callers waited."""
        direct, through_engine = payload
        for name, version, rows, caller, count, total_ns, infer_ns in direct:
            self._count_waits(worker, caller, name, count, total_ns, blocking=count, direct=count)
            if model := self._find_version(worker, name, version):
                if rows > 0:
                    model.statistics.count_direct(rows, count, total_ns, infer_ns)
                for _ in range(0 if rows > 0 else count):
                    model.statistics.count_failure(FailureReason.BACKEND if rows == FAILED else FailureReason.OTHER, 0)
        for caller, name, count, total_ns, blocking in through_engine:
            self._count_waits(worker, caller, name, count, total_ns, blocking, direct=0)

    def _count_waits(
        self, worker: Worker, caller: int, callee: str, count: int, total_ns: int, blocking: int, direct: int
    ) -> None:
        owner = worker.owners.get(caller)
        if owner and (model := self._find_version(worker, owner.source.name, owner.source.version)):
            times = model.timings.calls_to(callee[:MAX_NAME_LENGTH])
            times[0] += count
            times[1] += total_ns
            times[2] += direct
            times[3] += blocking

    def _find_version(self, worker: Worker, name: str, version: int) -> LoadedModel | None:
        record = self._registry.find_record(name, _namespace(worker))
        return record.versions.get(version) if record else None


def _namespace(worker: Worker) -> str:
    """Returns the namespace of a worker's models, which is the same for all of them."""
    return worker.owners[0].source.namespace
