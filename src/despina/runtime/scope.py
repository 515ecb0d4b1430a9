"""Tracks which of a process's models the running code belongs to."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from despina.runtime.backend import Batch, ModelSource


class WorkerModel:
    """A model version in a worker."""

    def __init__(self, source: ModelSource, number: int) -> None:
        self.source = source
        self.number = number  # of its first instance there
        self.label = f"{source.name}:{source.version}"
        self.decoupled = False
        self.package = ""  # of its modules, if they are kept apart from those of other models
        self.cleanup = contextlib.ExitStack()  # undoes the model's changes to a process that outlives it
        worker_models.append(self)
        self.cleanup.callback(worker_models.remove, self)


class _ThreadState(threading.local):
    """What the current thread is running. The attributes stay empty on a thread that a model has started."""

    def __init__(self) -> None:
        self.stack: list[tuple[WorkerModel, int]] = []  # its own instance, then those that it is calling directly
        self.runner: Any = None  # the BatchRunner of this thread's own instance
        self.has_loop = False  # it runs an instance's event loop, and then has a stack but no runner
        self.slots: Sequence[int] = ()  # whose batches that loop runs, under max_concurrent_batches


class AsyncBatch:
    """The batch that an async `execute` was started for. The tasks that it starts inherit this, and may outlive it."""

    __slots__ = ("batch", "instance", "serials", "traced_ids", "waiters")

    def __init__(self) -> None:
        self.instance = 0
        self.end()

    def end(self) -> None:
        """Forgets the batch, so that the calls of a task which is left over count as nobody's."""
        self.serials = range(0)  # its requests, as the server numbers them
        self.traced_ids: Sequence[bytes] = ()  # its requests' ids, if one of them is traced
        # Unless the instance has gone on to its next batch: the batch itself, and the instances that wait for it.
        self.batch: Batch | None = None
        self.waiters: Sequence[int] = ()


async_batch: contextvars.ContextVar[AsyncBatch | None] = contextvars.ContextVar("async_batch", default=None)
worker_models: list[WorkerModel] = []
running = _ThreadState()


def running_batch() -> Batch | None:
    """Returns the server's batch that the running code is a part of, if an instance is waiting for that to end."""
    holder = running.runner or async_batch.get()
    return holder.batch if holder else None


def current_model(among: Sequence[WorkerModel] = worker_models) -> WorkerModel:
    """Returns the model whose code is running: by the thread, else by the call stack, else the last one loaded."""
    if running.stack:
        return running.stack[-1][0]
    if len(among) == 1:
        return among[0]
    return _find_by_package(among) or _find_by_folder(among) or among[-1]


def current_model_or_none() -> WorkerModel | None:
    """Returns the model whose code is running, or None, as for most code in the server's process."""
    return running.stack[-1][0] if running.stack else _find_by_package(worker_models) if worker_models else None


def current_label() -> str:
    found = current_model_or_none()
    return found.label if found else ""


def _find_by_package(among: Sequence[WorkerModel]) -> WorkerModel | None:
    by_package = {each.package: each for each in list(among) if each.package}
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in _stack_frames())
    return next(filter(None, map(by_package.get, packages)), None)


def _find_by_folder(among: Sequence[WorkerModel]) -> WorkerModel | None:
    """Finds the model whose folder holds a file on the call stack, for a module that was imported by its path."""
    files = (frame.f_code.co_filename for frame in _stack_frames())
    return next((each for file in files for each in among if file.startswith(f"{each.source.directory}/")), None)


def _stack_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@contextlib.contextmanager
def acting_for(model: WorkerModel) -> Iterator[None]:
    """Attributes the code that this thread runs in the block to a model."""
    running.stack.append((model, model.number))
    try:
        yield
    finally:
        running.stack.pop()
