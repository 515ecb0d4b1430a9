"""Which of a worker's models the running code belongs to."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from despina.runtime.backend import ModelSource


class Member:
    """A model version in this worker."""

    def __init__(self, source: ModelSource, number: int) -> None:
        self.source = source
        self.number = number  # of its first instance here
        self.label = f"{source.name}:{source.version}"
        self.decoupled = False
        members.append(self)


class _Running(threading.local):
    """Both stay unset on a thread that a model has started."""

    def __init__(self) -> None:
        self.stack: list[tuple[Member, int]] = []  # this thread's own instance, then those that it is calling directly
        self.runner: Any = None  # the BatchRunner of its own


# A batch, as the server numbers it: its instance, and its requests.
Origin = tuple[int, range]

# Set in the coroutine of a decoupled model, which outlives its batch's run: the batch, and the loop's thread.
overlapped: contextvars.ContextVar[tuple[Origin, int] | None] = contextvars.ContextVar("overlapped", default=None)
members: list[Member] = []
running = _Running()


def member() -> Member:
    if running.stack:
        return running.stack[-1][0]
    frame: FrameType | None = sys._getframe(1) if len(members) > 1 else None
    while frame:
        for candidate in members:
            if frame.f_code.co_filename.startswith(f"{candidate.source.directory}/"):
                return candidate
        frame = frame.f_back
    return members[-1]


@contextlib.contextmanager
def acting_for(member: Member) -> Iterator[None]:
    running.stack.append((member, member.number))
    try:
        yield
    finally:
        running.stack.pop()
