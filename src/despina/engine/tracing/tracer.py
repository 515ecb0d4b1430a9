"""Follows the requests that are traced. No other request comes here, unless its model has tracing on."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from time import monotonic_ns

from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.ipc import wire
from despina.core.log import logger
from despina.core.requests import Buffers, ResponseHeader
from despina.core.tensors import TensorSpec
from despina.engine.background import poll_until, spawn
from despina.engine.dispatch.dispatcher import Dispatcher
from despina.engine.inference.context import Api, RequestContext
from despina.engine.inference.redaction import find_model
from despina.engine.inference.request import Request, RequestProxy
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.tracing.file_sink import FileSink
from despina.engine.tracing.options import TENSORS, OtelOptions, TraceOptions
from despina.engine.tracing.sampling import TraceSampler, TraceSamplers, parse_changes
from despina.engine.tracing.spans import Trace, TraceSink, TraceSpan


class Tracer:
    """Samples requests, records a span for each traced one, and serves the trace settings route."""

    def __init__(self, options: TraceOptions, registry: ModelRegistry) -> None:
        self._options = options
        self._registry = registry
        self._sink: TraceSink = FileSink(options.file)
        self._has_destination = bool(options.file or options.otel)
        self._allows_tensors = options.allows_tensors or TENSORS in options.settings.level
        self.continues_traces = bool(options.otel)  # that a client names in its headers
        self._samplers = TraceSamplers(options.settings, self._end_sampler_if_finished)
        self._ids = itertools.count(1)
        self._open: dict[int, TraceSpan] = {}
        self._is_closed = False

    async def start(self) -> None:
        if self._options.otel:
            self._sink = await asyncio.to_thread(_make_otel_sink, self._options.otel)

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            for span in reversed(list(self._open.values())):
                self._end_span(span)
            await self._sink.close()

    def update_is_traced(self, model: LoadedModel) -> None:
        """Sets `model.is_traced`, which makes the router send the model's requests through `submit`."""
        sampler = self._samplers.for_model(model.name)
        is_wanted = sampler.settings.level and (sampler.remaining or self._options.otel)
        model.is_traced = bool(is_wanted and self._has_destination)

    def update_settings(
        self, context: RequestContext, model_name: str, given: Mapping[str, object]
    ) -> dict[str, str | list[str]]:
        """Makes all of the `given` changes or none, and returns the settings. An empty name means all models."""
        context.require(Api.TRACE)
        if model_name and not self._registry.find_loadable(model_name):
            try:
                find_model(self._registry, context, model_name, "")
            except ServingError as error:
                raise invalid(error.message) from None  # Triton's code for it
        if "trace_file" in given:
            problem = "trace file location can not be updated through network protocol"
            raise ServingError(Code.UNSUPPORTED, f"{problem}; start the server with --trace-config=triton,file=FILE")
        changes = parse_changes(given)
        if changes.get("level") and not self._has_destination:
            fix = "start the server with --trace-config=triton,file=FILE or --trace-config=mode=opentelemetry"
            raise invalid(f"Attempting to set invalid trace setting: trace file name is not given; {fix}")
        if TENSORS in (changes.get("level") or ()) and not self._allows_tensors:
            problem = "the trace level TENSORS records every client's data, and is turned off"
            raise ServingError(Code.FORBIDDEN, f"{problem}; start the server with --allow-tensor-tracing=true")
        if changes:
            self._samplers.change(model_name, changes)
            self._update_traced_models()
            whose = f"model {quote(model_name)}" if model_name else "all models"
            logger.info("trace settings of %s changed: %s", whose, ", ".join(f"{k}={v}" for k, v in changes.items()))
        sampler = self._samplers.for_model(model_name)
        return {
            "trace_level": list(sampler.settings.level) or ["OFF"],
            "trace_rate": str(sampler.settings.rate),
            "trace_count": str(sampler.remaining),
            **self._sink.describe(sampler),
        }

    def submit(self, model: LoadedModel, request: Request) -> None:
        """Passes a request on to its model, in a new span if it is sampled or its caller is traced."""
        named = request.context.trace  # the caller's span, or its id if a model has named it
        parent = self._open.get(named.id if isinstance(named, TraceSpan) else named)  # it may have ended
        trace = parent.trace if parent else self._sample(model, request)
        if trace is None or self._is_closed:
            if named:
                request.context = request.context.with_trace(None)
            model.first_stage.submit(request)
            return
        times = request.arrival_ns, monotonic_ns()
        span = TraceSpan(next(self._ids), trace, parent, model.name, model.version, request.id.decode(), *times)
        self._open[span.id] = span
        trace.open_spans += 1
        context_for_model = self._sink.begin(span)
        self.note_tensors(span, "TENSOR_QUEUE_INPUT", request.header.inputs, request.buffers)
        traced = _TracedRequest(request, self, model, span)
        if not model.steps:
            traced.id = wire.traced_id(span.id, context_for_model, request.id)
        model.first_stage.submit(traced)

    def note_tensors(self, span: TraceSpan, activity: str, specs: Sequence[TensorSpec], buffers: Buffers) -> None:
        """Records tensors in an open span, if its level includes TENSORS."""
        if TENSORS in span.trace.sampler.settings.level and span.id in self._open:
            self._sink.add_tensors(span, activity, specs, buffers)

    def end_when_done(self, model: LoadedModel, span: TraceSpan) -> None:
        """Ends the span of a request that has been answered, as soon as its batch has reported its times."""
        span.sent_ns = monotonic_ns()
        if _has_left_its_batch(model, span):
            self._end_span(span)
        else:
            spawn(self._end_after_batch(model, span), lambda error: None)

    async def _end_after_batch(self, model: LoadedModel, span: TraceSpan) -> None:
        await poll_until(lambda: _has_left_its_batch(model, span))
        self._end_span(span)

    def _sample(self, model: LoadedModel, request: Request) -> Trace | None:
        """Returns a new trace if the request is sampled, or continues a trace of its client."""
        if request.header.namespace is not None:  # as in Triton, a step or a call is traced only with its caller
            return None
        sampler = self._samplers.for_model(model.name)
        remote_parent = request.context.trace_parent and self._sink.remote_parent(request.context)
        if not (remote_parent or sampler.sample_next()):
            return None
        if not (sampler.remaining or remote_parent):
            self._update_traced_models()
        sampler.open_traces += 1
        return Trace(sampler, remote_parent or None)

    def _end_span(self, span: TraceSpan) -> None:
        if not self._open.pop(span.id, None):
            return
        span.sent_ns = span.sent_ns or monotonic_ns()
        span.response_ns = span.response_ns or span.sent_ns
        self._sink.end(span)
        trace = span.trace
        trace.open_spans -= 1
        if not trace.open_spans:
            self._sink.end_trace(trace)
            trace.sampler.open_traces -= 1
            self._end_sampler_if_finished(trace.sampler)

    def _end_sampler_if_finished(self, sampler: TraceSampler) -> None:
        if sampler.is_finished:
            self._sink.end_sampler(sampler)

    def _update_traced_models(self) -> None:
        for model in self._registry.models_and_retiring():
            self.update_is_traced(model)


class _TracedRequest(RequestProxy):
    """Stands in for a traced request, and records its responses and errors in its span."""

    __slots__ = ("_model", "_span", "_tracer")

    def __init__(self, original: Request, tracer: Tracer, model: LoadedModel, span: TraceSpan) -> None:
        super().__init__(original)
        self.context = original.context.with_trace(span)
        self._tracer = tracer
        self._model = model
        self._span = span

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._record_response(header, buffers)
        super().send(header, buffers)

    def send_error(self, error: ServingError) -> None:
        self._span.error = error.message
        super().send_error(error)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._record_response(header, buffers)
        self.original.succeed(header, buffers)  # if this raises, `fail` follows
        self._tracer.end_when_done(self._model, self._span)

    def on_finished(self) -> None:
        self.original.finish()
        self._tracer.end_when_done(self._model, self._span)

    def on_failed(self, error: ServingError) -> None:
        self._span.error = error.message
        try:
            self.original.fail(error)
        finally:
            self._tracer.end_when_done(self._model, self._span)

    def _record_response(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._span.response_ns = monotonic_ns()
        self._tracer.note_tensors(self._span, "TENSOR_BACKEND_OUTPUT", header.outputs, buffers)


def _has_left_its_batch(model: LoadedModel, span: TraceSpan) -> bool:
    """Returns whether no running batch holds the request. A response sender can end one before its batch ends."""
    executor = model.dispatcher.executor if isinstance(model.dispatcher, Dispatcher) else None
    batches = [*executor.batches, *executor.held.values()] if executor else []
    return not any(request.context.trace is span for batch in batches for request in batch.requests)


def _make_otel_sink(options: OtelOptions) -> TraceSink:
    try:
        from despina.engine.tracing.otel_sink import OtelSink
    except ImportError as error:
        problem = f"--trace-config=mode=opentelemetry needs the OpenTelemetry SDK ({error})"
        raise ServingError(Code.UNSUPPORTED, f"{problem}: pip install 'despina[otel]'") from None
    try:
        return OtelSink(options)
    except ValueError as error:
        raise invalid(f"cannot set up OpenTelemetry; check --trace-config and the OTEL_ variables: {error}") from None
