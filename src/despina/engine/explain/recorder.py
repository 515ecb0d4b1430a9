"""Samples each model's running totals, and its workers' CPU use: once a second, or less often when many are busy."""

import asyncio
import collections
import functools
import weakref
from dataclasses import dataclass, field
from time import monotonic_ns, thread_time_ns

import numpy as np

from despina.core.system.machine import usable_cpus
from despina.core.system.thread_times import CpuUse, ThreadTimes, read_threads, use_between
from despina.engine.background import start_task
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.stats.statistics import Statistics
from despina.workers.worker import Worker

_TICK_SECONDS = 1.0
_MODELS_PER_SECOND = 20  # with more that have work, ticks are further apart, so that they cost no more
_QUIET_NS = 2 * 10**9  # without a request, after which a model no longer counts as working steadily
_SLICES = 60

# A tuple key is a family and a member: ("calls", callee), or in an ensemble ("calls", step number).
Sums = collections.Counter[str | tuple[str, str | int]]


@dataclass(frozen=True, slots=True)
class TimeSlice:
    """What one model did between two ticks of the Recorder."""

    start_ns: int
    end_ns: int
    sums: Sums


@dataclass
class _History:
    """A model version's slices, and what the next one will be measured from."""

    slices: collections.deque[TimeSlice] = field(default_factory=lambda: collections.deque(maxlen=_SLICES))
    totals: Sums = field(default_factory=Sums)  # at the end of the last slice
    cpu: Sums = field(default_factory=Sums)  # since then
    ended: int = 0
    definition: object = None  # of the model that the slices measured


class Recorder:
    """Keeps each model's last 60 slices of activity. It sleeps while no model has work, and the router wakes it."""

    def __init__(self, registry: ModelRegistry, cpus: int) -> None:
        self.is_asleep = True
        self.cores = cpus or usable_cpus()
        self._registry = registry
        self._histories: weakref.WeakKeyDictionary[Statistics, _History] = weakref.WeakKeyDictionary()
        self._thread_times: weakref.WeakKeyDictionary[Worker, ThreadTimes] = weakref.WeakKeyDictionary()
        self._task: asyncio.Task[None] | None = None
        self._ticked_ns = self._loop_cpu_ns = 0
        self._pause_seconds = _TICK_SECONDS

    def wake(self) -> None:
        self.is_asleep = False
        self._ticked_ns, self._loop_cpu_ns = monotonic_ns(), thread_time_ns()
        self._task = start_task(self._run(), lambda error: None)  # which has been logged

    def close(self) -> None:
        self.is_asleep = False  # so that nothing wakes it
        if self._task:
            self._task.cancel()

    def reset_if_reloaded(self, model: LoadedModel) -> None:
        """Drops the slices from before a reload, which no longer hold, though the model's statistics go on."""
        history = self._history(model)
        if history.definition is not None and history.definition is not model.definition:
            _end_slice(model, history)
            history.slices.clear()
        history.definition = model.definition

    def slices(self, model: LoadedModel) -> list[TimeSlice]:
        """Returns the model's slices under its present config, up to now, the latest last."""
        history = self._history(model)
        has_news = model.statistics.ended_requests != history.ended
        latest = _slice_since(model, history, _running_sums(model.statistics)) if has_news else None
        return [*history.slices, *([latest] if latest else [])]

    def sampled_slices(self, model: LoadedModel) -> tuple[list[TimeSlice], int]:
        """Returns what `slices` does, and by how many nanoseconds that may be behind.

        While many models are busy, one that worked up to the last tick, and has had no failure since, is left there.
        """
        history, half_ns = self._history(model), self._pause_seconds * 1e9 / 2
        last = history.slices[-1] if history.slices and self._pause_seconds > _TICK_SECONDS else None
        is_steady = last and last.start_ns < self._ticked_ns - half_ns and last.end_ns > self._ticked_ns - _QUIET_NS
        if last and is_steady and model.statistics.last_failure_ns <= last.end_ns:
            return [*history.slices], monotonic_ns() - self._ticked_ns
        return self.slices(model), 0

    async def _run(self) -> None:
        while not self.is_asleep:
            await asyncio.sleep(self._pause_seconds)
            active = [model for model in self._registry.serving_models() if self._is_active(model)]
            self.is_asleep = not active
            self._pause_seconds = max(_TICK_SECONDS, len(active) / _MODELS_PER_SECOND)
            await self._tick(active)

    def _is_active(self, model: LoadedModel) -> bool:
        """Returns whether the model has work, or has ended a request since its last slice."""
        return model.is_busy or model.statistics.ended_requests != self._history(model).ended

    async def _tick(self, models: list[LoadedModel]) -> None:
        """Reads the workers' CPU use, and ends a slice for each model. It yields often, so as to delay no request."""
        now_ns, loop_cpu_ns = monotonic_ns(), thread_time_ns()
        span_ns, loop_ns = now_ns - self._ticked_ns, loop_cpu_ns - self._loop_cpu_ns
        self._ticked_ns, self._loop_cpu_ns = now_ns, loop_cpu_ns
        uses: dict[Worker, CpuUse] = {}
        read = functools.cache(read_threads)  # workers that are threads of the server all have its pid
        for worker in {instance.worker for model in models for instance in model.instances}:
            if worker.pid and (reading := read(worker.pid)):
                if worker in self._thread_times:  # the first reading includes the load
                    uses[worker] = use_between(self._thread_times[worker], reading, span_ns)
                self._thread_times[worker] = reading
            await asyncio.sleep(0)
        demand_ns = sum(use.ran_ns + use.waited_ns for use in uses.values())
        for model in models:
            history, workers = self._history(model), {instance.worker for instance in model.instances}
            history.cpu.update(loop_span_ns=span_ns, loop_ns=loop_ns)
            if workers and workers <= uses.keys():
                history.cpu.update(cpu_span_ns=span_ns, demand_ns=demand_ns, workers_ns=len(uses) * span_ns)
                for use in map(uses.__getitem__, workers):
                    history.cpu.update(ran_ns=use.ran_ns, waited_ns=use.waited_ns, threads_ns=use.threads * span_ns)
            _end_slice(model, history)
            await asyncio.sleep(0)

    def _history(self, model: LoadedModel) -> _History:
        return self._histories.get(model.statistics) or self._histories.setdefault(model.statistics, _History())


def _end_slice(model: LoadedModel, history: _History) -> None:
    totals = _running_sums(model.statistics)
    if made := _slice_since(model, history, totals):
        history.slices.append(made)
        history.totals, history.cpu, history.ended = totals, Sums(), model.statistics.ended_requests
        model.timings.first_arrival_ns = 0


def _slice_since(model: LoadedModel, history: _History, totals: Sums) -> TimeSlice | None:
    """Returns the slice since the last one, or None until a request has ended: a slow model's slices are long."""
    sums = totals - history.totals
    if not (sums["requests"] or sums["failures"]):
        return None
    end_ns = model.statistics.last_ended_ns
    start_ns = max(model.timings.first_arrival_ns or end_ns, history.slices[-1].end_ns if history.slices else 0)
    return TimeSlice(start_ns, end_ns, sums + history.cpu)


def _running_sums(statistics: Statistics) -> Sums:
    """Returns a model's statistics as flat counters, so that two readings can be subtracted."""
    totals, timings = statistics.totals(), statistics.timings
    sums = Sums({f"{phase}_ns": ns for phase, ns in totals.ns.items()})
    sums.update(
        requests=totals.successes,
        failures=sum(statistics.failures.values()),
        refusals=sum(statistics.refusals.values()),
        cache_hits=totals.cache_hits,
        batches=totals.executions,
        rows=totals.rows,
        batch_infer_ns=sum(times[2] for times in totals.batches.values()),
        receiving_ns=timings.receiving_ns,
        sending_ns=timings.sending_ns,
        late_sending_ns=timings.late_sending_ns,
        occupied_ns=timings.occupied_ns,
        extra_parts=timings.extra_parts,
        oversized=timings.oversized,
        slotless=timings.close_reasons.slotless,
    )
    for reason, count in timings.close_reasons.counts.items():
        sums["closed", reason] = count
    for step, count in timings.unskipped.items():
        sums["unskipped", step] = count
    for callee, times in timings.calls.items():
        for family, total in zip(("calls", "call_ns", "direct_calls", "blocking_calls"), times, strict=True):
            sums[family, callee] = total
    for number, (count, total_ns) in timings.steps.items():
        sums["calls", number], sums["call_ns", number] = count, total_ns
    for number in np.flatnonzero(timings.latencies.counts).tolist():
        sums["latency", number] = int(timings.latencies.counts[number])
    return sums
