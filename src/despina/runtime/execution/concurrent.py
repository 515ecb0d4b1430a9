"""Runs several batches of one instance at once, as tasks on its event loop: the parameter max_concurrent_batches.

The server sees a *slot* for each batch that may run, with a number of its own. It treats a slot as an instance, so
results, cancellations, watchdogs and the search for deadlocks need to know nothing more.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from despina.core.ipc.frames import BatchFrame, ResultsFrame
from despina.runtime.backend import Batch
from despina.runtime.execution.runner import BatchRunner, fail_batch


class ConcurrentBatches:
    """Starts each of an instance's batches in its slot, and hands on the results when the batch's task ends."""

    def __init__(
        self,
        instance: Any,
        model_name: str,
        runners: Mapping[int, BatchRunner],  # by slot
        on_results: Callable[[BatchRunner, ResultsFrame], None],
        after_batch: Callable[[], None],  # once its tensors have been let go of
        end_worker: Callable[[SystemExit], None],
    ) -> None:
        """`instance` is a PythonInstance, or a PaddedInstance around one."""
        self._instance = instance
        self._model_name = model_name
        self._runners = runners
        self._on_results = on_results
        self._after_batch = after_batch
        self._end_worker = end_worker
        self._results: dict[BatchRunner, ResultsFrame] = {}  # of the tasks that are ending
        self._has_exited = False
        self._loop = instance.start_loop(list(runners))

    def start(self, frame: BatchFrame) -> None:
        runner = self._runners[frame.instance]
        batch = runner.begin(frame)
        on_end = functools.partial(self._end, runner)
        self._loop.start_in_slot(self._execute(runner, batch), batch, frame.instance, on_end)

    async def _execute(self, runner: BatchRunner, batch: Batch) -> None:
        """Runs a batch, and copies its outputs before any other task runs: that may write to the same arrays."""
        self._results[runner] = runner.end(await self._instance.execute_on_loop(batch))

    def _end(self, runner: BatchRunner, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            self._has_exited = True
            self._end_worker(error)
        if self._has_exited:  # on the server's threads, the other tasks run on, and take the exit for a cancellation
            return
        if (results := self._results.pop(runner, None)) is None:
            assert runner.batch and error is not None
            results = runner.end(fail_batch(runner.batch, error, self._model_name))
        self._on_results(runner, results)
        self._loop.loop.call_soon(self._after_batch)
