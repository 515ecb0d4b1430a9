"""A request's wait for its model's load."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from despina.core.errors import ServingError
from despina.engine.inference.context import RequestContext
from despina.engine.inference.redaction import redact_lookup
from despina.engine.inference.request import cancelled_error

OnDone = Callable[[ServingError | None], None]  # None means that the model can now be looked up


@dataclass(frozen=True)
class WantedModel:
    """A model that someone asks for, and who does."""

    context: RequestContext
    name: str
    version: str = ""
    namespace: str | None = None  # None for a client
    timeout_us: int = 0

    def redact(self, error: ServingError) -> ServingError:
        return redact_lookup(error, self.context, self.name, self.version)


class Waiter:
    """Calls `on_done` exactly once: when the load has ended, the time is up, or the wait is cancelled."""

    def __init__(self, wanted: WantedModel, on_done: OnDone) -> None:
        self.wanted = wanted
        self.timer: asyncio.TimerHandle | None = None
        self._on_done: OnDone | None = on_done
        self._queue: dict[Waiter, None] = {}

    def join(self, queue: "dict[Waiter, None]") -> None:
        """Moves to the end of `queue`, which it leaves when it ends."""
        self._queue.pop(self, None)
        self._queue, queue[self] = queue, None

    def end(self, error: ServingError | None) -> None:
        on_done, self._on_done = self._on_done, None
        if on_done:
            self._queue.pop(self, None)
            if self.timer:
                self.timer.cancel()
            on_done(error)

    def cancel(self) -> None:
        self.end(cancelled_error())
