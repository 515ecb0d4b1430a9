"""The loop that runs one step after another, on a thread of its own, while requests join and leave."""

import contextlib
import threading
import time
from collections.abc import Callable

import torch

from despina.core.errors import Code, ServingError, shutting_down
from despina.core.system.cpu_policy import adjust_thread_pools
from despina.runtime.backends.llm.generation import Generation
from despina.runtime.backends.llm.loading import LoadedLlm
from despina.runtime.backends.llm.metrics import LlmMetrics
from despina.runtime.backends.llm.runner import Step
from despina.runtime.backends.llm.scheduler import StepScheduler
from despina.runtime.failures import report_exception
from despina.runtime.gpu import driver

_FAILED = "generating failed"
_BUDGET_SECONDS = 0.5  # between looks at the GPU's memory


class LlmEngine:
    """One instance's generation loop. Other threads call its public methods; the loop's thread does the rest."""

    def __init__(
        self, loaded: LoadedLlm, metrics: LlmMetrics, in_thread: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        """Starts the loop's thread, which runs inside the context `in_thread()`."""
        self._runner = loaded.runner
        self._max_sequences = loaded.limits.sequences
        self._metrics = metrics
        self._gpu_budget, self._token_bytes = loaded.gpu_budget, loaded.token_bytes
        self._budget_due = 0.0
        self._scheduler: StepScheduler[Generation] = StepScheduler(loaded.limits)  # only the loop touches it
        self._changed = threading.Condition()
        self._arrived: list[Generation] = []
        self._unfinished_count = 0  # generations that have been added and have not ended
        self._is_full = self._is_closing = False
        self._stop_error: ServingError | None = None
        self._thread = threading.Thread(target=self._run_loop, args=[in_thread], name="llm", daemon=True)
        self._thread.start()

    def require_running(self) -> None:
        """Ends the worker, which is then replaced, if the loop has failed."""
        if self._stop_error:
            raise SystemExit(self._stop_error.message)

    def add(self, generation: Generation) -> None:
        """Hands a generation to the loop."""
        with self._changed:
            if self._stop_error:
                generation.client.fail(self._stop_error)
                return
            self._arrived.append(generation)
            self._unfinished_count += 1
            self._changed.notify_all()

    def wait_for_room(self) -> None:
        """Blocks until the loop could take another generation.

        So a backlog stays in the server's queue, where priorities, timeouts and overload control apply.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: self._stop_error or not (self._is_full or self._unfinished_count > self._max_sequences)
            )

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        self._thread.join()
        if self._gpu_budget:
            self._gpu_budget.close()

    def _run_loop(self, in_thread: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """Runs steps until the engine closes or fails, and then fails every unfinished generation."""
        stop_error = shutting_down()
        with in_thread(), torch.inference_mode():
            try:
                while self._take_arrivals():
                    self._update_budget()
                    self._step()
                    adjust_thread_pools()
            except Exception as error:
                stop_error = report_exception(error, _FAILED)
            with self._changed:
                self._stop_error = stop_error
                self._changed.notify_all()
            for generation in (*self._scheduler.running, *self._scheduler.waiting, *self._arrived):
                generation.client.fail(stop_error)

    def _take_arrivals(self) -> bool:
        """Waits for work, and moves new generations to the scheduler. Returns False once the engine is closing."""
        with self._changed:
            timeout = _BUDGET_SECONDS if self._gpu_budget else None
            self._changed.wait_for(lambda: self._unfinished_count or self._is_closing, timeout)
            self._scheduler.waiting += self._arrived
            self._arrived.clear()
            return not self._is_closing

    def _update_budget(self) -> None:
        """Renews this instance's share of GPU memory when due, also while idle, since other models come and go."""
        if not self._gpu_budget or time.monotonic() < self._budget_due:
            return
        scheduler = self._scheduler
        cached = scheduler.prefixes.size + sum(each.reserved_tokens for each in scheduler.running if each.done)
        with contextlib.suppress(OSError):  # as when another instance holds the lock; the next step tries again
            scheduler.budget = self._gpu_budget.update(cached * self._token_bytes) // self._token_bytes
            self._budget_due = time.monotonic() + _BUDGET_SECONDS

    def _step(self) -> None:
        """Drops cancelled generations, and runs the tokens that the scheduler picks for one step."""
        scheduler = self._scheduler
        for generation in [each for each in (*scheduler.running, *scheduler.waiting) if each.client.is_gone()]:
            self._fail(generation, ServingError(Code.CANCELLED, "the request was cancelled"))
        if self._gpu_budget:
            self._refuse_too_long()
        step = scheduler.plan()
        self._publish_load()
        for group in self._runner.groups(step) if step else ():
            self._run_group(group)
        self._publish_load()

    def _refuse_too_long(self) -> None:
        """Fails generations that exceed a GPU's budget alone, since the scheduler runs a lone one at any length."""
        room = self._scheduler.budget
        for generation in (*self._scheduler.running, *self._scheduler.waiting):
            if (needed := generation.reserved_tokens) > room:
                problem = f"the request needs a key/value cache of {needed} tokens, but the GPU now has room for only"
                fix = "shorten the prompt or the answer, or unload another model from the GPU"
                self._fail(generation, ServingError(Code.UNAVAILABLE, f"{problem} {room}; {fix}"))

    def _run_group(self, group: Step) -> None:
        """Runs one forward pass, and advances each generation that is due a token. On failure, retries each alone."""
        try:
            rows = self._runner.run(group).float()
        except Exception as error:
            if fault := driver.sticky_error():
                raise ServingError(Code.INTERNAL, f"the GPU cannot be used any more: {fault}") from error
            if len(group) == 1:
                self._fail(group[0][0], report_exception(error, _FAILED))
                return
        else:
            for (generation, count), logits in zip(group, rows, strict=True):
                generation.done += count
                if generation.done == len(generation.tokens):
                    self._advance(generation, logits)
            return
        for alone in group:  # one request's fault must not fail the others
            self._run_group([alone])

    def _advance(self, generation: Generation, logits: torch.Tensor) -> None:
        """Adds a generation's next token, counts it, notifies the client, and removes the generation if it ended."""
        try:
            generation.advance(logits)
            now = time.monotonic()
            self._metrics.count_token(generation.generated == 1, now - generation.last_event)
            if generation.generated == 1:
                self._metrics.count_prompt(generation.prompt_length, generation.cached_tokens)
            if generation.finish_reason:  # so that a client that has its answer finds it counted
                self._metrics.flush()
            generation.last_event = now
            generation.client.on_token(generation)
        except Exception as error:
            self._fail(generation, report_exception(error, _FAILED))
        else:
            if generation.finish_reason:
                self._remove(generation)

    def _fail(self, generation: Generation, error: ServingError) -> None:
        self._metrics.flush()
        generation.client.fail(error)
        self._remove(generation)

    def _remove(self, generation: Generation) -> None:
        self._scheduler.remove(generation)
        with self._changed:
            self._unfinished_count -= 1

    def _publish_load(self) -> None:
        """Updates the gauges, and wakes a caller of `wait_for_room`."""
        scheduler = self._scheduler
        usage = scheduler.cached_tokens / max(scheduler.budget, 1)
        self._metrics.report_load(len(scheduler.running), len(scheduler.waiting), usage, scheduler.preemptions)
        with self._changed:
            self._is_full = bool(scheduler.waiting)
            self._changed.notify_all()
