"""The two ends of a stream of responses: a model's sender, and a BLS caller's iterator."""

from collections.abc import Callable

from despina.core.ipc.frames import CREDIT_WINDOW, FINAL
from despina.runtime.backend import ResponseSender
from despina.runtime.bls.calls import BlsCall
from despina.runtime.pb_utils.arguments import UINT32, to_integer
from despina.runtime.pb_utils.errors import TritonModelException
from despina.runtime.pb_utils.memory import PreferredMemory
from despina.runtime.pb_utils.response import InferenceResponse, build_response, outcome_of

_new = object.__new__


class InferenceResponseSender:
    """Sends the responses to one request, from any thread, and after `execute` has returned too."""

    def __init__(self, sender: ResponseSender, decoupled: bool) -> None:
        self._sender = sender
        self._decoupled = decoupled
        self._has_answered = False  # without the final flag, by a model that is not decoupled
        self._set_rescheduled: Callable[[bool], None] | None = None  # while a coroutine outlives its batch

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Sends a response. The last call has TRITONSERVER_RESPONSE_COMPLETE_FINAL; others wait for a slow client."""
        if not (response is None or isinstance(response, InferenceResponse)):
            raise TypeError(f"send takes an InferenceResponse, the final flag, or both; got {type(response).__name__}")
        if type(flags) is not int or flags < 0:
            flags = to_integer("flags", flags, UINT32)
        if flags > FINAL or not (flags or response):
            raise TritonModelException("Unable to send response: send takes a response, the final flag, or both")
        if self._sender.ended and not self._has_answered:
            raise TritonModelException("Unable to send response: this sender has been closed by its final flag")
        if self._decoupled:
            self._sender.send(None if response is None else outcome_of(response), bool(flags))
        elif (response is not None) == self._has_answered:
            raise TritonModelException(
                "Unable to send response: a model that is not decoupled sends exactly one response, with the final "
                "flag or before it; for more, set model_transaction_policy { decoupled: true }"
            )
        else:
            self._has_answered = not flags
            if response is not None:  # no other can follow, so the client need not wait for the flag
                self._sender.send(outcome_of(response), True)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()


class ResponseIterator:
    """The responses of a BLS call, for `for` or `async for`. As in Triton, the last one may have no outputs.

    Once it has ended, another `for` starts from the first response, unless the stream was too long to keep.
    """

    _call: BlsCall | None = None
    _preferred: PreferredMemory | None = None

    def __init__(self, response: InferenceResponse) -> None:
        if not isinstance(response, InferenceResponse):
            raise TypeError(f"ResponseIterator takes an InferenceResponse, got {type(response).__name__}")
        self._kept: list[InferenceResponse] | None = [response]
        self._again: list[InferenceResponse] = [response]  # what is left of a pass over those, last first

    def __iter__(self) -> "ResponseIterator":
        if self._kept and not self._again and (self._call is None or self._call.ended):
            self._again = self._kept[::-1]
        return self

    def __next__(self) -> InferenceResponse:
        call = self._call
        if call is None or call.ended:
            if not self._again:
                raise StopIteration
            return self._again.pop()
        response = build_response(call.next_response(), self._preferred)
        if self._kept is not None:
            self._kept.append(response)
            if call.credits_read > CREDIT_WINDOW:
                self._kept = None
        return response

    def __aiter__(self) -> "ResponseIterator":
        return self

    async def __anext__(self) -> InferenceResponse:
        if self._call and not self._call.ended:
            await self._call.wait_for_response()
        elif not self._again:
            raise StopAsyncIteration
        return next(self)

    def cancel(self) -> None:
        """Cancels the call. Responses that are on their way still come, and then one with the error CANCELLED."""
        if self._call:
            self._call.cancel()


def iterate_call(call: BlsCall, preferred: PreferredMemory | None) -> ResponseIterator:
    responses = _new(ResponseIterator)
    responses._call, responses._preferred, responses._kept, responses._again = call, preferred, [], []
    return responses
