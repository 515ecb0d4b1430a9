"""The event loop of an instance whose `execute` is async. Most workers never import this, or asyncio."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Sequence
from queue import SimpleQueue
from typing import Any

from despina.core.ipc.wire import TRACED
from despina.runtime import scope
from despina.runtime.backend import Batch

_STOP_SECONDS = 1.0  # a task that the model has left may never yield

OnEnd = Callable[[BaseException | None], None]
OnDone = Callable[["asyncio.Task[Any]"], object]


class EventLoopThread:
    """An event loop on a thread of its own, so that the model's tasks keep running between batches.

    Each batch is a task. What belongs to the batch is in that task's context, as `scope.async_batch`.
    """

    def __init__(self, slots: Sequence[int] = ()) -> None:
        """`slots` are those of an instance with max_concurrent_batches."""
        self._slots = slots
        self.loop = asyncio.new_event_loop()
        self._is_closing = False
        self._unfinished: set[threading.Event] = set()  # one for each batch that no thread waits for
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop holds them only weakly
        self._thread = threading.Thread(target=self._run_loop, args=[scope.running.stack[-1:]], daemon=True)
        self._thread.start()

    def run(self, awaitable: Awaitable[Any]) -> Any:
        """Runs the calling thread's batch on the loop, and waits for it. Returns its result, or raises."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a task has called its own model with exec(), which blocks its loop; use async_exec()")
        origin = _describe_running_batch(is_awaited=True)
        done: SimpleQueue[asyncio.Task[Any]] = SimpleQueue()
        self.loop.call_soon_threadsafe(self._create_task, awaitable, origin, done.put)
        try:
            return done.get().result()
        finally:
            origin.end()

    def start(self, awaitable: Awaitable[Any], on_end: OnEnd) -> None:
        """Starts the calling thread's batch on the loop, which later calls `on_end` with its exception, or None."""
        self._start_task(awaitable, _describe_running_batch(is_awaited=False), on_end)

    def start_in_slot(self, awaitable: Awaitable[Any], batch: Batch, slot: int, on_end: OnEnd) -> None:
        """Starts a batch that its slot waits for. The loop later calls `on_end` with its exception, or None."""
        origin = _describe_batch(batch, slot)
        origin.batch, origin.waiters = batch, [slot]

        def end(error: BaseException | None) -> None:
            origin.end()
            on_end(error)

        self._start_task(awaitable, origin, end)

    def close(self, finalize: Callable[[], object]) -> None:
        """Waits for the batches, calls `finalize` while the loop still runs, and then cancels the remaining tasks."""
        for finished in list(self._unfinished):
            finished.wait()  # the server ends a worker that takes too long
        asyncio.set_event_loop(self.loop)  # as in Triton, `finalize` may find it by get_event_loop()
        try:
            finalize()
        finally:
            self._is_closing = True
            with contextlib.suppress(RuntimeError):  # the model has closed it
                self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join(2 * _STOP_SECONDS)

    def _start_task(self, awaitable: Awaitable[Any], origin: scope.AsyncBatch, on_end: OnEnd) -> None:
        finished = threading.Event()
        self._unfinished.add(finished)

        def on_done(task: "asyncio.Task[Any]") -> None:
            try:
                on_end(asyncio.CancelledError() if task.cancelled() else task.exception())
            finally:
                self._unfinished.discard(finished)
                finished.set()

        self.loop.call_soon_threadsafe(self._create_task, awaitable, origin, on_done)

    def _create_task(self, awaitable: Awaitable[Any], origin: scope.AsyncBatch, on_done: OnDone) -> None:
        scope.async_batch.set(origin)  # in this callback's own context, which the task inherits
        task = self.loop.create_task(awaitable if asyncio.iscoroutine(awaitable) else _as_coroutine(awaitable))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(on_done)

    def _run_loop(self, stack: list[tuple[scope.WorkerModel, int]]) -> None:
        scope.running.stack, scope.running.has_loop, scope.running.slots = stack, True, self._slots
        while not self._is_closing:  # a model may stop the loop, and later batches still need it
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # the task that raised it has it too
                self.loop.run_forever()
        with contextlib.closing(self.loop), contextlib.suppress(RuntimeError):  # stopped once more
            if remaining := [task for task in asyncio.all_tasks(self.loop) if task.cancel()]:
                self.loop.run_until_complete(asyncio.wait(remaining, timeout=_STOP_SECONDS))


def _describe_running_batch(is_awaited: bool) -> scope.AsyncBatch:
    """Describes the batch that this thread runs. With `is_awaited`, the thread's instances wait for its task."""
    stack, outer = scope.running.stack, scope.async_batch.get()  # if a coroutine of another model calls this directly
    batch = scope.running_batch()
    origin = _describe_batch(batch, outer.instance if outer else stack[0][1]) if batch else scope.AsyncBatch()
    if is_awaited:
        origin.batch, origin.waiters = batch, [number for _, number in stack]
    return origin


def _describe_batch(batch: Batch, instance: int) -> scope.AsyncBatch:
    origin, ids = scope.AsyncBatch(), [request.id for request in batch.requests]
    origin.instance, origin.serials = instance, range(batch.first_serial, batch.first_serial + len(ids))
    origin.traced_ids = ids if TRACED in b"".join(ids) else ()
    return origin


async def _as_coroutine(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
