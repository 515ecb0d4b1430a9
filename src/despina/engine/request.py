"""A request on its way through the engine."""

from collections.abc import Callable
from dataclasses import dataclass

from despina.core.errors import ServingError
from despina.core.requests import Buffers, RequestHeader, ResponseHeader
from despina.scheduling.policy import Terms


@dataclass(slots=True, frozen=True)
class Plan:
    """All that follows from a request's header and the model's config, worked out once."""

    sizes: list[int]  # the bytes that each input must have; -1 for BYTES
    terms: Terms
    work_header: bytes  # for the worker


class Request:
    """Each front end subclasses this to send the answer. The engine calls `succeed` or `fail`, exactly once."""

    __slots__ = ("arrival_ns", "buffers", "header", "id", "terms", "withdraw", "work_header")

    header: RequestHeader
    id: bytes  # UTF-8
    buffers: Buffers

    # The engine sets these.
    arrival_ns: int
    terms: Terms
    work_header: bytes
    withdraw: "Callable[[Request], None]"

    def succeed(self, header: ResponseHeader, buffers: Buffers) -> None:
        raise NotImplementedError

    def fail(self, error: ServingError) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """For a request that was submitted and has no answer yet: its client no longer wants one."""
        self.withdraw(self)
