"""Takes requests through an ensemble's steps, by callbacks."""

import collections
from collections.abc import Mapping
from time import monotonic_ns
from typing import Any, Final

from despina.core.buffers import Buffer
from despina.core.errors import ServingError
from despina.core.requests import SEQUENCE_END, SEQUENCE_START, Buffers, ResponseHeader
from despina.engine.ensemble.limit import StepLimit
from despina.engine.inference.admission import AdmissionDecision
from despina.engine.inference.request import Backpressure, Infer, Request, cancelled_error, delivery_error
from despina.engine.inference.responder import Responder
from despina.engine.models.model import LoadedModel
from despina.engine.stats.statistics import FailureReason
from despina.scheduling.ensemble.graph import REQUEST, EnsembleGraph, EnsembleRoute, GraphStep, RouteNode
from despina.scheduling.ensemble.headers import NodeBinder, NodeBinding, branching_would_skip

Response = tuple[ResponseHeader, Buffers]

_FEW_SEQUENCES: Final = 1024


class EnsembleScheduler:
    """An ensemble's counterpart of a dispatcher. It starts a run for each request, whose steps re-enter the engine."""

    def __init__(
        self,
        graph: EnsembleGraph,
        namespace: str,
        models: Mapping[int, LoadedModel],  # by step number
        max_in_flight: int,  # 0 for no limit
        responder: Responder,
        max_queue_seconds: float,
        infer: Infer,
    ) -> None:
        self.name = graph.signature.model_name
        self.is_branching = graph.is_branching
        self.binder = NodeBinder(graph, namespace)
        self.responder = responder
        self.statistics = responder.statistics
        self.step_times = {number: self.statistics.timings.steps.setdefault(number, [0, 0]) for number in models}
        self.infer = infer
        self.open_runs = 0
        self._is_starting = False
        self._to_start: collections.deque[_StepCall] = collections.deque()
        self._sequences: dict[int | str, bool] = {}  # that may be open, and whether their END has come
        self._prune_at = _FEW_SEQUENCES
        self._graph = graph
        self._models = models
        given = {name for name, tensor in graph.signature.inputs.items() if not tensor.optional}
        self._first_steps = {number for number, step in graph.steps.items() if given.issuperset(step.inputs.values())}
        self._steps_have_limits = any(model.max_queue_seconds for model in models.values())
        self._all_outputs_counts = (0, len(graph.signature.outputs))  # how many outputs a request for all of them names
        self._max_queue_ns = int(max_queue_seconds * 1e9)
        self.refusal: ServingError | None = None
        self.limits = {n: StepLimit(max_in_flight, model, infer) for n, model in models.items() if max_in_flight}
        # How many responses of a step may be unfinished before it is paused. A model that serves two steps is
        # never paused for this, since the later step may need the very instance that would be waiting.
        uses = collections.Counter(models.values())
        self.backlogs = {number: max_in_flight * (uses[model] == 1) for number, model in models.items()}

    @property
    def waiting(self) -> int:
        return sum(len(limit.waiting) for limit in self.limits.values())

    @property
    def is_busy(self) -> bool:
        return self.open_runs > 0 or any(map(self.holds_sequence, self._sequences))

    def holds_sequence(self, id: int | str) -> bool:
        """Returns whether an open sequence began here. The steps cannot tell: a reloaded ensemble may share them."""
        return id in self._sequences and (self.open_runs > 0 or self._any_step_holds_sequence(id))

    def check(self, request: Request, ahead: int) -> AdmissionDecision | None:
        """Returns the refusal that any step would give, so that the earlier steps do not work for nothing."""
        for number, model in self._models.items():
            if self.is_branching and number not in self._first_steps:  # it may well be skipped
                continue
            held = len(self.limits[number].waiting) if self.limits else 0
            if decision := model.dispatcher.check(request, ahead + held):
                assert decision.error
                return decision._replace(error=self.binder.step_error(self._graph.steps[number], decision.error))
        return None

    def submit(self, request: Request) -> None:
        if self.refusal:
            self.responder.fail(request, self.refusal, FailureReason.OTHER)
            return
        header, parameters = request.header, request.parameters
        if self._max_queue_ns:
            request.context = request.context.with_queue_limit(self._max_queue_ns)
        # A sequence's own model has to see the refusal. Where outputs are chosen, the slow step may not be needed.
        is_limited = self._steps_have_limits or request.context.deadline_ns != 0 or request.context.max_queue_ns != 0
        needs_check = is_limited and not parameters.correlation_id and len(header.outputs) in self._all_outputs_counts
        if needs_check and (decision := self.check(request, 0)) and decision.error:
            self.statistics.refusals[decision.cause] += 1
            self.responder.fail(request, decision.error, FailureReason.REJECTED)
            return
        if parameters.correlation_id:
            self._note_sequence(parameters.correlation_id, parameters.flags)
        self.open_runs += 1
        route = self.binder.routes.get(header.outputs) or self.binder.make_route(header.outputs)
        run = _EnsembleRun(self, request, route)
        request.on_cancel = run.on_cancel
        sources = len(route.followers)
        scope = _TensorScope([None] * sources, [None] * sources, route, None)
        scope.buffers[REQUEST], request.buffers = request.buffers, []
        run.advance(scope, REQUEST, header)
        run.release_scope(scope)

    def start_step(self, call: "_StepCall") -> None:
        """Starts a step. One that ends at once, as from a cache, is followed in a loop, so the stack does not grow."""
        if self._is_starting:
            self._to_start.append(call)
            return
        self._is_starting = True
        try:
            self._submit_step(call)
            while self._to_start:
                self._submit_step(self._to_start.popleft())
        finally:
            self._is_starting = False

    def _submit_step(self, call: "_StepCall") -> None:
        if not call.run.is_open:
            call.fail(cancelled_error())
        elif call.skipped is not None:
            call.succeed(call.skipped, [b""] * len(call.skipped.outputs))
        elif self.limits:
            self.limits[call.step.number].submit(call)
        else:
            self.infer(call)

    def stop_gathering(self) -> None:
        """Does nothing, since only the steps' own dispatchers hold requests back."""

    def end_sequence(self, id: int | str) -> None:
        """Forgets a sequence once its END has succeeded (a failed one leaves it open), unless a START took its id."""
        if self._sequences.get(id):
            del self._sequences[id]

    def _note_sequence(self, id: int | str, flags: int) -> None:
        """Records a sequence's START or END. At times it drops the sequences that no step holds any more."""
        if flags & SEQUENCE_START and len(self._sequences) >= self._prune_at:  # some are never ended
            known = self._sequences.items()
            self._sequences = {each: ends for each, ends in known if self._any_step_holds_sequence(each)}
            self._prune_at = 2 * len(self._sequences) + _FEW_SEQUENCES
        if flags & SEQUENCE_START or (flags & SEQUENCE_END and id in self._sequences):
            self._sequences[id] = bool(flags & SEQUENCE_END)

    def _any_step_holds_sequence(self, id: int | str) -> bool:
        return any(model.holds_sequence(id) for model in self._models.values())


class _TensorScope:
    """The tensors of a request, or of one response of a decoupled step, and of all that followed from it."""

    __slots__ = ("buffers", "busy", "headers", "response", "stream", "streamed", "waits")

    def __init__(
        self, headers: list[Any], buffers: list[Any], route: EnsembleRoute, stream: "_StreamCall | None"
    ) -> None:
        self.headers = headers  # by source, as are the buffers; None until it has answered
        self.buffers = buffers
        self.waits = route.waits.copy()
        self.stream = stream
        self.busy = 1  # holds on it: its maker's, and one for each call; `release_scope` gives one up
        self.response: Response | None = None
        # Under branching, once a stream from here has a response: the stream and the step that first wrote each output.
        self.streamed: dict[str, tuple[int, int]] | None = None


class _EnsembleRun:
    """One request's way through the steps. Calls may go on after it has ended; their answers are then dropped."""

    __slots__ = ("calls", "has_sent", "is_open", "request", "route", "scheduler")

    def __init__(self, scheduler: EnsembleScheduler, request: Request, route: EnsembleRoute) -> None:
        self.scheduler = scheduler
        self.request = request
        self.route = route
        self.is_open = True
        self.has_sent = False
        self.calls: dict[_StepCall, None] = {}

    def advance(self, scope: _TensorScope, source: int, header: object) -> None:
        """Starts the steps, or builds the response, that waited only for `source`, whose buffers are in the scope."""
        scheduler, headers, held, waits = self.scheduler, scope.headers, scope.buffers, scope.waits
        headers[source] = header
        for node in self.route.followers[source]:
            waits[node.index] -= 1
            if waits[node.index] or not self.is_open:
                continue
            binding = scheduler.binder.bindings.get((node, node.pick_upstream(headers)))
            binding = binding or self._bind(node, headers)
            if binding is None:
                return
            buffers: list[Buffer] = []
            for upstream, position in binding.picks:
                buffers.append(held[upstream][position])
            for upstream in node.consumes:
                held[upstream] = None
            step = node.step
            if step is None:
                if scope.stream and node.shares_inputs:  # other responses hold them too, and a reader may write
                    buffers = [*map(bytes, buffers)]
                response = scheduler.binder.response_header(binding, self.request.parameters), buffers
                if not (scope.stream and scheduler.is_branching):
                    scope.response = response
                elif buffers:
                    self._place_branch_response(scope, binding, response)
                continue
            call = (
                _StreamCall(self, scope, step, binding, buffers)
                if step.decoupled
                else _StepCall(self, scope, step, binding, buffers)
            )
            self.calls[call] = None
            scope.busy += 1
            scheduler.start_step(call)

    def _bind(self, node: RouteNode, headers: list[Any]) -> NodeBinding | None:
        """Makes a node's binding. If there can be none, it fails the request and returns None."""
        try:
            return self.scheduler.binder.make_binding(node, headers)
        except ServingError as error:
            self.abort(error.detached(), FailureReason.OTHER)
            return None

    def _place_branch_response(self, scope: _TensorScope, binding: NodeBinding, response: Response) -> None:
        """Gives a branching stream's response to its scope, and fails the request if another wrote the same output.

        A skipped stream that added nothing passes it outwards. There it is sent once, unless another stream sends.
        """
        while scope.stream is not None and scope.stream.has_added_nothing(binding):
            scope = scope.stream.scope
        if scope.streamed is None:
            scope.response = response
        while scope.stream is not None:
            number, scope = scope.stream.step.number, scope.stream.scope
            if scope.streamed is None:
                scope.streamed, scope.response = {}, None
            for name, source in binding.writers.items():
                if scope.headers[source] is None:  # so it was written within the stream
                    first_number, first = scope.streamed.setdefault(name, (number, source))
                    if first_number != number:
                        self.abort(self.scheduler.binder.two_writers_error(name, first, source), FailureReason.OTHER)

    def release_scope(self, scope: _TensorScope) -> None:
        """Gives up one hold on a scope. The last one sends the scope's response, or ends the request."""
        scope.busy -= 1
        while not scope.busy:  # a loop, since any number of streams, one within the other, may end together
            stream = scope.stream
            if stream is None:
                if self.is_open:
                    self._succeed(scope.response)
                return
            if not stream.drain():
                return
            scope = stream.scope
            scope.busy -= 1

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        if not self.is_open:
            return
        try:
            self.request.send(header, buffers)
        except Exception as error:
            self.abort(delivery_error(self.scheduler.name, error), FailureReason.OTHER)
        else:
            if not self.has_sent:
                self._count_first_response()

    def on_cancel(self, request: Request) -> None:
        self.abort(cancelled_error(), FailureReason.CANCELED)

    def abort(self, error: ServingError, reason: FailureReason) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self.scheduler.open_runs -= 1
        # The newest first, so that none that waits takes the place of one that is cancelled.
        for call in reversed(list(self.calls)):
            # Cancelling ends a sequence, which a failure of another step must not do.
            is_sequence_step = call.parameters.correlation_id and not call.backpressure
            if call in self.calls and (reason is FailureReason.CANCELED or not is_sequence_step):
                call.cancel()
        self.scheduler.responder.fail(self.request, error, reason)

    def _succeed(self, response: Response | None) -> None:
        request, scheduler = self.request, self.scheduler
        self.is_open = False
        scheduler.open_runs -= 1
        if request.parameters.flags & SEQUENCE_END:
            scheduler.end_sequence(request.parameters.correlation_id)
        try:
            if response is None:
                request.finish()
            else:
                request.succeed(response[0], response[1])
        except Exception as error:
            scheduler.responder.fail(request, delivery_error(self.scheduler.name, error), FailureReason.OTHER)
        else:
            if request.after_delivery is not None:
                request.after_delivery.append(self._count_success)
                return
            self._count_success()
            if request.backpressure and response and not self.has_sent:
                self._count_first_response()

    def _count_success(self) -> None:
        request, statistics, now_ns = self.request, self.scheduler.statistics, monotonic_ns()
        if request.is_counted:
            statistics.count_ensemble(request.scheduling.rows, request.arrival_ns, now_ns)
        else:
            statistics.count_batch(request.scheduling.rows, [], now_ns, now_ns, (0, now_ns - request.arrival_ns, 0))

    def _count_first_response(self) -> None:
        self.has_sent = True
        self.scheduler.statistics.responses.first_response.add(monotonic_ns() - self.request.arrival_ns)


class _StepCall(Request):
    """The request that an ensemble makes to one step's model."""

    __slots__ = ("run", "scope", "skipped", "step")

    def __init__(
        self, run: _EnsembleRun, scope: _TensorScope, step: GraphStep, binding: NodeBinding, buffers: Buffers
    ) -> None:
        parent = run.request
        super().__init__(parent.context, binding.header, parent.id, binding.parameters_for(parent.parameters), buffers)
        self.caller = parent.caller
        self.run = run
        self.scope = scope
        self.step = step
        self.skipped = binding.skipped

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        run, scope = self.run, self.scope
        self._record_end()
        scope.buffers[self.step.number] = buffers
        run.advance(scope, self.step.number, header)
        run.release_scope(scope)

    def on_failed(self, error: ServingError) -> None:
        if self in self.run.calls:
            self._record_end(error)
            self.run.release_scope(self.scope)

    def _record_end(self, error: ServingError | None = None) -> None:
        run = self.run
        del run.calls[self]
        if error and run.is_open:
            reason = FailureReason.REJECTED if error.retry_after else FailureReason.OTHER
            if not (run.scheduler.is_branching or error.retry_after) and branching_would_skip(self.step, self.header):
                run.scheduler.statistics.timings.count_unskipped(self.header.model_name)
            run.abort(run.scheduler.binder.step_error(self.step, error), reason)
        elif not error and self.skipped is None:
            times = run.scheduler.step_times[self.step.number]
            times[0] += 1
            times[1] += monotonic_ns() - self.arrival_ns
        if run.scheduler.limits:
            run.scheduler.limits[self.step.number].leave(self)


class _StreamCall(_StepCall):
    """The request to a decoupled step. Each response opens a scope, and their results are sent in the same order."""

    __slots__ = ("_has_left", "_own_backpressure", "_scopes")

    def __init__(
        self, run: _EnsembleRun, scope: _TensorScope, step: GraphStep, binding: NodeBinding, buffers: Buffers
    ) -> None:
        super().__init__(run, scope, step, binding, buffers)
        self.backpressure = self._own_backpressure = Backpressure()
        self._scopes: collections.deque[_TensorScope] = collections.deque()
        self._has_left = False

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._open_scope(header, buffers)

    def send_error(self, error: ServingError) -> None:
        self.run.abort(self.run.scheduler.binder.step_error(self.step, error), FailureReason.OTHER)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._open_scope(header, buffers, is_last=True)

    def on_finished(self) -> None:
        self._record_end()
        if self.drain():
            self.run.release_scope(self.scope)

    def on_failed(self, error: ServingError) -> None:
        if self in self.run.calls:
            self._record_end(error)
            if self.drain():
                self.run.release_scope(self.scope)

    def has_added_nothing(self, binding: NodeBinding) -> bool:
        """Returns whether the step was skipped, and all of a response's tensors were made outside its stream."""
        return self.skipped is not None and all(self.scope.headers[source] is not None for source, _ in binding.picks)

    def drain(self) -> bool:
        """Sends the finished responses in order. Returns True once, at the end: its scope must then be released."""
        run, scopes, outer = self.run, self._scopes, self.scope
        while scopes and not scopes[0].busy:
            response = scopes.popleft().response
            if not (scopes or self in run.calls or outer.stream or outer.busy > 1):
                outer.response = response or outer.response  # the last of all, so it goes with the final flag
            elif response:
                run.send(*response)
        if self in run.calls:
            self._update_backpressure()
        elif not (scopes or self._has_left):
            self._has_left = True
            if run.request.backpressure:
                run.request.backpressure.remove_callback(self._update_backpressure)
            return True
        return False

    def _open_scope(self, header: ResponseHeader, buffers: Buffers, is_last: bool = False) -> None:
        """Opens a scope for one response, and starts the steps that follow from it."""
        run = self.run
        scope = _TensorScope(self.scope.headers.copy(), self.scope.buffers.copy(), run.route, self)
        self._scopes.append(scope)
        if is_last:
            self._record_end()
        if header.outputs or self.skipped is not None:  # any other response without outputs only marks the end
            scope.buffers[self.step.number] = buffers
            run.advance(scope, self.step.number, header)
        run.release_scope(scope)
        if self in run.calls:
            self._update_backpressure()

    def _update_backpressure(self) -> None:
        """Pauses the step's model while the reader or the later steps are behind, and resumes it otherwise."""
        reader = self.run.request.backpressure
        if reader and reader.held and self.run.is_open:
            self._own_backpressure.hold()
            reader.when_released(self._update_backpressure)
        elif 0 < self.run.scheduler.backlogs[self.step.number] <= len(self._scopes):
            self._own_backpressure.hold()
        elif self._own_backpressure.held:
            self._own_backpressure.release()
