"""What `async_exec` returns on a running event loop. Most workers never import this, or asyncio."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class CallTask(asyncio.Task[Any]):
    """A BLS call in progress. It is a future, as in Triton, and can also be closed as a coroutine can."""

    def close(self) -> None:
        self.cancel()


class _TaskFactory:
    """Lets `create_task` take a CallTask. That cannot pose as a coroutine, since `asyncio.wait` refuses those."""

    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if type(coroutine) is CallTask:
            return coroutine
        if self._previous:
            return self._previous(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)


def start_if_loop_runs(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Returns a CallTask for the coroutine, or the coroutine itself if this thread runs no event loop."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return coroutine
    factory: object = loop.get_task_factory()
    if type(factory) is not _TaskFactory:
        loop.set_task_factory(_TaskFactory(factory))
    return CallTask(coroutine, loop=loop)
