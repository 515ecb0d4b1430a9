"""The sequences that a shadow version runs beside the clients', under ids of its own."""

import asyncio
import itertools
from dataclasses import dataclass

from despina.core.requests import SEQUENCE_END, RequestParameters
from despina.engine.dispatch.sequence import SequenceDispatcher
from despina.engine.models.model import LoadedModel

_MOST_SEQUENCES = 4096
_FIRST_ID = 2**31 - 2**28  # so that it fits any control's type, and is far from the ids that clients count

_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class ShadowSequence:
    """The shadow's counterpart of one client's sequence."""

    id: int | str
    is_lost: bool  # it has missed a copy, so its state differs, and it gets no more


class ShadowSequences:
    """Maps clients' sequences to the shadow's.

    A model without `sequence_batching` gets other ids too: it may pass them on to a model that keeps state.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._open: dict[int | str, ShadowSequence] = {}  # by the client's id

    def join(self, parameters: RequestParameters) -> ShadowSequence | None:
        """Returns the sequence for a request's copy, or None if it is in none. Call it in the order of arrival."""
        if not (id := parameters.correlation_id):
            return None
        sequence, starts = self._open.get(id), not parameters.continues_sequence
        if sequence is None or (starts and sequence.is_lost):
            number = _FIRST_ID + next(_numbers) % 2**28
            has_missed_start = not starts and self._model.definition.config.has_sequences
            sequence = ShadowSequence(f"shadow-{number}" if isinstance(id, str) else number, has_missed_start)
        was_open = self._open.pop(id, None) is not None
        if (starts or was_open) and not parameters.flags & SEQUENCE_END:
            self._open[id] = sequence
        if len(self._open) > _MOST_SEQUENCES:
            self.abandon(self._open.pop(next(iter(self._open))))  # the longest idle
        return sequence

    def abandon(self, sequence: ShadowSequence | None) -> None:
        """Ends a sequence that will get no END, so that it keeps no slot."""
        if sequence and not sequence.is_lost:
            sequence.is_lost = True
            if isinstance(dispatcher := self._model.dispatcher, SequenceDispatcher):  # which may be the caller
                asyncio.get_running_loop().call_soon(dispatcher.abort_sequence, sequence.id)

    def abandon_all(self) -> None:
        while self._open:
            self.abandon(self._open.popitem()[1])
