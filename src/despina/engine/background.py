"""Background tasks and threads, for the work on a request that cannot be done at once in a callback."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final, TypeVar

from despina.core.errors import Code, ServingError
from despina.core.limits import KIB, MIB
from despina.core.log import logger

# Encoding or decoding more than this would hold up other requests, so it goes to a thread.
INLINE_BYTES: Final = 64 * KIB

_MIN_PAUSE_SECONDS = 0.02
_MAX_PAUSE_SECONDS = 1.0
_HUGE_BYTES = 4 * MIB

T = TypeVar("T")

_running: set[asyncio.Task[None]] = set()  # the loop keeps only weak references


class ThreadPool(ThreadPoolExecutor):
    """A thread pool that runs work inline once it is shut down: an embedded server may outlive the main thread."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
        done: Future[Any] = Future()
        try:
            done.set_result(function(*arguments, **keywords))
        except Exception as error:
            done.set_exception(error)
        return done


_CONVERSION_THREAD = ThreadPool(1, "despina-convert")


async def convert_in_thread_if_large(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Runs work on `size` bytes: on the loop up to INLINE_BYTES, and otherwise as `convert_in_thread` does."""
    return await convert_in_thread(size, function, *arguments) if size > INLINE_BYTES else function(*arguments)


async def convert_in_thread(size: int, convert: Callable[..., T], *arguments: Any) -> T:
    """Decodes or encodes a body of `size` bytes off the loop. Huge bodies are converted one at a time."""
    return await (convert_serially if size > _HUGE_BYTES else asyncio.to_thread)(convert, *arguments)


async def convert_serially(convert: Callable[..., T], /, *arguments: Any) -> T:
    """Runs `convert` on one shared thread. Under the GIL, more are no quicker, take memory, and delay the loop."""
    return await asyncio.get_running_loop().run_in_executor(_CONVERSION_THREAD, convert, *arguments)


def spawn(work: Coroutine[Any, Any, None], on_error: Callable[[ServingError], None]) -> None:
    """Runs a coroutine in the background, and passes whatever it raises to `on_error` as a ServingError."""
    start_task(work, on_error)


def start_task(work: Coroutine[Any, Any, None], on_error: Callable[[ServingError], None]) -> asyncio.Task[None]:
    """Does what `spawn` does, and returns the task so that it can be cancelled."""

    async def run() -> None:
        try:
            await work
        except ServingError as error:
            on_error(error)
        except Exception as error:
            on_error(internal_error(error))

    task = asyncio.get_running_loop().create_task(run())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


def internal_error(error: Exception) -> ServingError:
    """Logs the exception that is being handled, which is a bug, and returns the error for its request."""
    logger.exception("cannot handle a request")
    return ServingError(Code.INTERNAL, f"internal error: {error!r}")


async def poll_until(condition: Callable[[], object]) -> None:
    """Waits until `condition` is true by polling, ever less often, so that state need not announce its changes."""
    waited = 0.0
    while not condition():
        pause = min(max(waited / 10, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        await asyncio.sleep(pause)
        waited += pause
