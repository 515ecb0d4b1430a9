"""A request on its way through the engine."""

from collections.abc import Callable, Sequence
from typing import Protocol, final

from despina.core.compilation import mypyc_attr
from despina.core.errors import Code, ServingError, quote
from despina.core.log import logger
from despina.core.requests import Buffers, RequestHeader, RequestParameters, ResponseHeader
from despina.engine.inference.context import RequestContext
from despina.scheduling.dynamic_batching.policy import UNSCHEDULED, SchedulingParams
from despina.workers.worker import InstanceHandle


class Backpressure:
    """Flow control for streamed responses. While the reader holds it, their models get no credit to send more.

    Responses already on their way still arrive. Requests with one reader share one Backpressure.
    """

    __slots__ = ("_waiting", "held")

    def __init__(self) -> None:
        self.held = False
        self._waiting: dict[Callable[[], None], None] = {}

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = False
        waiting, self._waiting = self._waiting, {}
        for callback in waiting:
            callback()

    def when_released(self, callback: Callable[[], None]) -> None:
        """Calls `callback` at the next `release`: once, however often it is registered."""
        self._waiting[callback] = None

    def remove_callback(self, callback: Callable[[], None]) -> None:
        self._waiting.pop(callback, None)


class RequestQueue(Protocol):
    """A place where a request can wait for instances, as the search for BLS deadlocks sees it."""

    instances: list[InstanceHandle]

    def awaited_instances(self, request: "Request") -> Sequence[InstanceHandle]:
        """Returns the instances of which one must make progress before the request can. Empty if it needs none."""


class Caller(Protocol):
    """The BLS call that waits for a request, or for the ensemble request that it is a step of."""

    def note_queued(self, queue: RequestQueue, request: "Request") -> None:
        """Records that the request has entered the queue, and fails the call if that makes a deadlock."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Request:
    """One inference request: its inputs, and the callbacks that deliver its answer.

    Whoever wants the answer subclasses this, overrides the `send` and `on_` methods, and passes it to `Engine.infer`.
    The engine ends it by `succeed`, `finish` or `fail`. Only the first ending counts, whatever races: a reply, a
    timeout, a crash. Only a request with a `backpressure` takes a stream, and gets `send`, `send_error` or `finish`.
    """

    __slots__ = (
        "after_delivery",
        "arrival_ns",
        "backpressure",
        "began_ns",
        "buffers",
        "caller",
        "context",
        "has_ended",
        "header",
        "id",
        "is_counted",
        "on_cancel",
        "parameters",
        "scheduling",
        "work_header",
    )

    def __init__(
        self, context: RequestContext, header: RequestHeader, id: bytes, parameters: RequestParameters, buffers: Buffers
    ) -> None:
        self.context = context
        self.header = header
        self.id = id  # UTF-8
        self.parameters = parameters
        self.buffers = buffers

        # Its maker may set these.
        self.backpressure: Backpressure | None = None
        self.caller: Caller | None = None
        self.began_ns = 0  # when its first bytes came

        # The engine sets these.
        self.arrival_ns = 0
        self.scheduling: SchedulingParams = UNSCHEDULED
        self.work_header = b""  # the header, encoded for the worker
        self.on_cancel: Callable[[Request], None] | None = None  # set by the stage that holds the request
        self.has_ended = False
        self.is_counted = True  # as a request, by the statistics; of a split request's parts, only one is
        # Callbacks for when the response is delivered. None unless a thread still works on it after `succeed`.
        self.after_delivery: list[Callable[[], None]] | None = None

    def cancel(self) -> None:
        """Tells the engine that nobody wants the answer any more. The request still ends, now or later."""
        if self.on_cancel is not None and not self.has_ended:
            self.on_cancel(self)

    @final
    def succeed(self, header: ResponseHeader, buffers: Buffers) -> None:
        """Ends the request with its last response. If that cannot be delivered, this raises and leaves it open."""
        if not self.has_ended:
            self.has_ended = True
            try:
                self.on_succeeded(header, buffers)
            except Exception:
                self.has_ended = False
                raise
            self.on_cancel = None

    @final
    def finish(self) -> None:
        """Ends a stream without a further response. May raise, as `succeed` does."""
        if not self.has_ended:
            self.has_ended = True
            try:
                self.on_finished()
            except Exception:
                self.has_ended = False
                raise
            self.on_cancel = None

    @final
    def fail(self, error: ServingError) -> None:
        """Ends the request with an error, unless it has ended already."""
        if not self.has_ended:
            self.has_ended, self.on_cancel, self.buffers = True, None, []
            self.on_failed(error)

    # What a subclass overrides.

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        """Delivers a response, with more to come."""
        raise NotImplementedError

    def send_error(self, error: ServingError) -> None:
        """Delivers an error in place of one response, with more to come."""
        raise NotImplementedError

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        raise NotImplementedError

    def on_finished(self) -> None:
        raise NotImplementedError

    def on_failed(self, error: ServingError) -> None:
        raise NotImplementedError


DecodedRequest = tuple[RequestHeader, bytes, RequestParameters, Buffers]  # as a front end has read it; with its id
Infer = Callable[[Request], None]  # the type of `Engine.infer`


class Stage(Protocol):
    """One step of a model's request pipeline: the cache, classification, or at the end the dispatcher."""

    def submit(self, request: Request) -> None:
        """Takes a validated request. Sets its `on_cancel` before anything else, and ends it once."""


@mypyc_attr(allow_interpreted_subclasses=True)
class RequestProxy(Request):
    """Replaces a request in the later stages, and relays all to the original. A subclass intercepts responses."""

    __slots__ = ("original",)

    def __init__(self, original: Request) -> None:
        super().__init__(original.context, original.header, original.id, original.parameters, original.buffers)
        self.original = original
        self.backpressure = original.backpressure
        self.caller = original.caller
        self.arrival_ns = original.arrival_ns
        self.scheduling = original.scheduling
        self.work_header = original.work_header
        original.buffers = []
        original.on_cancel = self.on_original_cancelled

    def on_original_cancelled(self, original: Request) -> None:
        self.cancel()

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self.original.send(header, buffers)

    def send_error(self, error: ServingError) -> None:
        self.original.send_error(error)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self.original.succeed(header, buffers)

    def on_finished(self) -> None:
        self.original.finish()

    def on_failed(self, error: ServingError) -> None:
        self.original.fail(error)


def cancelled_error() -> ServingError:
    return ServingError(Code.CANCELLED, "the request was cancelled")


def delivery_error(model_name: str, error: Exception) -> ServingError:
    """Returns the error for a request whose `send` or `succeed` has raised, and logs an unexpected exception."""
    if isinstance(error, ServingError):  # this client's protocol cannot carry it
        return error.detached()
    logger.exception("cannot send a response of model %s", quote(model_name))
    return ServingError(Code.INTERNAL, f"cannot send the response: {error!r}")
