"""Ends a batch of a decoupled model whose `async def execute` has outlived the batch's run."""

import functools

from despina.runtime.backend import Batch
from despina.runtime.execution.senders import ChannelSender
from despina.runtime.failures import report_exception
from despina.runtime.pb_utils.errors import TritonModelException
from despina.runtime.pb_utils.streams import InferenceResponseSender


class OverlappedBatch:
    """The requests of one coroutine. When that ends, they fail with its exception, or are rescheduled if it asked."""

    def __init__(
        self, batch: Batch, senders: dict[int, InferenceResponseSender], model_name: str, has_sequences: bool
    ) -> None:
        self._model_name = model_name
        self._has_sequences = has_sequences
        self._senders = {position: sender._sender for position, sender in senders.items()}
        self._requests = batch.requests
        self._rescheduled = set(batch.rescheduled)
        batch.rescheduled = ()
        for position, sender in senders.items():
            sender._set_rescheduled = functools.partial(self._set_rescheduled, position)

    def end(self, error: BaseException | None) -> None:
        senders, requests = self._senders, self._requests
        self._senders, self._requests = {}, []  # so that a sender which the model drops is reported
        failure = (
            None if error is None else report_exception(error, f"model '{self._model_name}' failed", len(senders) > 1)
        )
        for position, sender in senders.items():
            if sender.ended:
                continue
            if failure:
                sender.send(failure, final=True)
            elif position in self._rescheduled:
                assert isinstance(sender, ChannelSender)  # a decoupled model takes no direct calls
                sender.reschedule(requests[position].inputs)

    def _set_rescheduled(self, position: int, is_rescheduled: bool) -> None:
        if not is_rescheduled:
            self._rescheduled.discard(position)
        elif not self._senders:
            raise TritonModelException("a request can be rescheduled only before `execute` returns")
        elif self._has_sequences:
            raise TritonModelException(
                "an async execute cannot reschedule a request of this sequence, whose next may have begun; "
                "set sequence_batching { iterative_sequence: true }, or loop in the coroutine"
            )
        else:
            self._rescheduled.add(position)
