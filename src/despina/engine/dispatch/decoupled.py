"""The responses of decoupled models, whose response senders may send any number of them at any time."""

from despina.core.errors import Code, ServingError
from despina.core.ipc.frames import (
    CREDIT_WINDOW,
    DROPPED,
    FINAL,
    RESCHEDULED_SENDER_GONE,
    CancelFrame,
    CreditFrame,
    ResponseFrame,
    credits_for,
)
from despina.engine.inference.request import Request, delivery_error
from despina.engine.inference.responder import Responder
from despina.engine.stats import response_statistics as outcomes
from despina.engine.stats.response_statistics import StreamProgress
from despina.engine.stats.statistics import FailureReason
from despina.workers.worker import InstanceHandle


class SenderHandle:
    """The server's end of one response sender. A request has one for each time that it was scheduled."""

    __slots__ = ("instance", "owed_credits", "progress", "request", "sent_ns", "serial")

    def __init__(
        self, instance: InstanceHandle, serial: int, request: Request, sent_ns: int, progress: StreamProgress
    ) -> None:
        self.progress = progress
        self.instance = instance
        self.serial = serial
        self.request = request
        self.sent_ns = sent_ns
        self.owed_credits = 0  # flow-control credits, for responses that were delivered

    def return_credits(self) -> None:
        """Gives the worker the credits that it is owed, as soon as the reader's back-pressure allows."""
        if self.request.backpressure and self.request.backpressure.held:
            self.request.backpressure.when_released(self.return_credits)
        elif self.owed_credits:
            self.instance.worker.send(CreditFrame(self.instance.number, self.serial, self.owed_credits))
            self.owed_credits = 0


class DecoupledStreams:
    """One model's open response streams. It holds a request from when its first sender opens until it ends."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._outputs = responder.outputs
        self._statistics = responder.statistics
        self._responses = responder.statistics.responses
        self.senders: dict[tuple[InstanceHandle, int], SenderHandle] = {}
        self.requests: dict[Request, list[SenderHandle]] = {}
        self.rescheduled: set[Request] = set()  # at least once
        self._progress: dict[Request, StreamProgress] = {}
        self._failed: dict[Request, tuple[FailureReason, str]] = {}  # streams that go on after an error

    def open(self, instance: InstanceHandle, serial: int, request: Request, sent_ns: int) -> SenderHandle:
        progress = self._progress.setdefault(request, StreamProgress(request.arrival_ns, sent_ns))
        sender = self.senders[instance, serial] = SenderHandle(instance, serial, request, sent_ns, progress)
        self.requests.setdefault(request, []).append(sender)
        return sender

    def receive(self, sender: SenderHandle, frame: ResponseFrame) -> None:
        """Delivers one frame from a sender, counts it, and ends the request if the frame is final."""
        request, flags = sender.request, frame.flags
        if flags & RESCHEDULED_SENDER_GONE:
            del self.senders[sender.instance, sender.serial]
            self.requests[request].remove(sender)
            return
        if flags & DROPPED:
            problem = f"model '{self._responder.model_name}' dropped a response sender without ending its stream"
            fix = "send flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL last"
            self.fail(request, ServingError(Code.INTERNAL, f"{problem}; {fix}"), FailureReason.BACKEND)
            return
        final = flags & FINAL != 0
        if not final:
            sender.owed_credits += credits_for(frame.header, frame.outputs)
        progress, encoded, buffers = sender.progress, frame.header, frame.outputs
        header = None
        failure = self._failed.get(request) if self._failed else None
        try:
            if encoded:
                header = self._outputs.headers.get(encoded) or self._outputs.decode_header(encoded)
            if final:
                self.close(request)
                request.succeed(header, buffers) if header else request.finish()
            elif header:
                request.send(header, buffers)
        except ServingError as error:
            # Without a response, the error is the model's own, unless there was nothing to decode.
            reason = FailureReason.BACKEND if encoded and not header else delivery_failure(error)
            failure = failure or (reason, error.message)
            self._responses.count(progress, outcomes.FAIL)
            if final:
                self.close(request)
                self.fail(request, error.detached(), failure[0])
            else:
                if request in self.requests:
                    self._failed[request] = failure
                request.send_error(error.detached())
        except Exception as error:
            self.fail(request, delivery_error(self._responder.model_name, error), FailureReason.OTHER)
        else:
            self._responses.count(progress, outcomes.SUCCESS if header else outcomes.EMPTY)
            if final and failure:
                self._statistics.count_failure(failure[0], progress.last_ns - request.arrival_ns, failure[1])
            elif final and request.is_counted:
                self._statistics.count_stream(request.arrival_ns, sender.sent_ns, progress.last_ns)
        if sender.owed_credits >= CREDIT_WINDOW // 4 and request in self.requests:
            sender.return_credits()

    def fail(self, request: Request, error: ServingError, reason: FailureReason) -> None:
        if progress := self._progress.get(request):
            self._responses.count(progress, outcomes.CANCEL if reason is FailureReason.CANCELED else outcomes.FAIL)
            if failure := self._failed.get(request):  # a client that leaves after an error has still had that error
                reason = failure[0]
        for sender in self.close(request):
            sender.instance.worker.send(CancelFrame(sender.instance.number, sender.serial))
        self._responder.fail(request, error, reason)

    def close(self, request: Request) -> list[SenderHandle]:
        """Forgets the request, and returns the senders that it had."""
        self._progress.pop(request, None)
        self._failed.pop(request, None)
        self.rescheduled.discard(request)
        senders = self.requests.pop(request, [])
        for sender in senders:
            del self.senders[sender.instance, sender.serial]
            if request.backpressure:
                request.backpressure.remove_callback(sender.return_credits)
        return senders


def delivery_failure(error: ServingError) -> FailureReason:
    """Returns the failure reason for a response that could not be delivered, which is mostly the client's doing."""
    return FailureReason.BACKEND if error.code is Code.INTERNAL else FailureReason.OTHER
