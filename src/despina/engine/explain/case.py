"""The input and the output of an advice rule, and helpers that write config.pbtxt lines."""

import json
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from despina.core.config import DynamicBatching, InstanceGroup, ModelConfig
from despina.core.durations import format_duration
from despina.engine.explain.batch_cost import measure_fixed_share
from despina.engine.explain.recorder import TimeSlice
from despina.engine.explain.window import ActivityWindow
from despina.repository.config.complete.graph import Graph

# With steady random arrivals, requests wait this long when their instances are three quarters busy.
_LONG_QUEUE = 1.5
_MANY_REFUSED = 0.05
_OVERDUE = 10  # times the p99
_LONG_BATCH_SECONDS = 2.0
BUSY = 0.6
MOST = 0.5  # of the batches
LITTLE_CPU = 0.4  # of a core, for an instance whose slots are all busy
LIKELY, UNSURE = 0.9, 0.5  # that a change saves what is at stake

# What a change takes. "review" may change answers, and "clients" breaks requests that work today.
Needs = Literal["config", "code", "hardware", "review", "clients"]


@dataclass(frozen=True)
class AdviceCase:
    """All that the advice rules know of one model version: its config, recent measurements and present load."""

    name: str
    config: ModelConfig
    graph: Graph  # empty unless the model's file describes its tensors
    is_python: bool
    is_async: bool  # its `execute`
    is_stacked: bool  # it has `execute_stacked`
    instances: int
    slots: int  # the batches that all instances can run at once
    workers: int
    cores: int
    window: ActivityWindow
    slices: Sequence[TimeSlice]  # all since the model was loaded that are still kept
    shapes: Sequence[Hashable]  # the batcher's keys of requests that could not share a batch
    oversized_rows: int  # of the latest request that was refused for its rows
    callee: Callable[[str], "AdviceCase | None"]
    waiting: int  # requests, now
    running_seconds: float  # seconds for which the oldest batch has been running, or 0
    running_pid: int | None
    is_shadow: bool = False

    @property
    def batching(self) -> DynamicBatching | None:
        """The config's `dynamic_batching` block, if the model can batch at all."""
        return self.config.dynamic_batching if self.config.max_batch_size else None

    @property
    def sequence_strategy(self) -> str:
        if self.config.sequence_batching is None:
            return ""
        return "oldest" if self.config.sequence_batching.oldest else "direct"

    @property
    def queue_delay(self) -> float:
        """The configured time, in seconds, for which a batch waits for more requests."""
        sequences = self.config.sequence_batching
        block = (sequences.oldest or sequences.direct) if sequences else self.batching
        return block.max_queue_delay_microseconds / 1e6 if block else 0.0

    @property
    def is_on_gpu(self) -> bool:
        return any(group.kind != "KIND_CPU" for group in self.config.instance_group)

    @property
    def busy_share(self) -> float:
        """The share of the time for which a slot was running a batch."""
        return min(self.window.busy_slots / self.slots, 1.0) if self.slots else 0.0

    @property
    def refused_share(self) -> float:
        """The share of requests that were refused while the instances were busy; 0 unless that is many."""
        refusals = self.window.sums["refusals"]
        share = refusals / (refusals + self.window.requests) if refusals else 0.0
        return share if share >= _MANY_REFUSED and self.busy_share >= BUSY else 0.0

    @property
    def has_overdue_batch(self) -> bool:
        """Whether a batch has been running for far longer than requests usually take."""
        return self.running_seconds > max(_LONG_BATCH_SECONDS, _OVERDUE * self.window.percentile(0.99))

    @property
    def backlog(self) -> float:
        """The seconds that a request spends queued behind others; 0 unless the model cannot keep up."""
        waited = self.window.queue - self.queue_delay
        if self.refused_share:  # refusals keep the queue short, and so hide the backlog
            return max(waited, 1e-6)
        return waited if waited > _LONG_QUEUE * self.window.service and self.instances else 0.0

    @property
    def requests_per_slot(self) -> float:
        """An estimate of how many requests want each slot, with the one that runs and those that were refused."""
        return max(self.backlog / self.window.service + 1, 2 * bool(self.refused_share)) / (1 - self.refused_share)

    @property
    def fixed_share(self) -> float | None:
        """The share of a batch's time that does not grow with its rows; None unless that has been measured."""
        return measure_fixed_share(self.slices, self.window.rows_per_batch)

    @property
    def may_loop_over_requests(self) -> bool:
        """Whether nothing suggests that the model computes a batch's requests together, as `execute` need not."""
        return self.is_python and not self.is_stacked and self.batching is None

    @property
    def batching_likelihood(self) -> float:
        """How likely larger batches are to save the time at stake, from 0 to 1."""
        window, cpu = self.window, self.window.cpu_per_busy_slot
        if self.fixed_share is not None or self.is_on_gpu or (cpu is not None and cpu < LITTLE_CPU):
            likelihood = LIKELY
        else:  # work on a CPU mostly grows with the rows
            likelihood = 0.7 if cpu is None else 0.4
        likelihood *= UNSURE if self.may_loop_over_requests else 1
        # A batch makes one trip to the worker, whatever the model does.
        return max(likelihood, window.copies / window.service if window.service else 0.0)

    def describe_backlog(self) -> str:
        window, share = self.window, self.refused_share
        refused = f"{share:.0%} of the requests were refused for overload. " * bool(share)
        waits, runs = format_duration(self.backlog), format_duration(window.service)
        if window.parts_per_request >= 1.5:
            parts = f"A request has {window.parts_per_request:.1f} parts."
            return f"{refused}{parts} The last starts after {waits}, and runs for {runs}."
        return f"{refused}A request waits {waits} for an instance, and runs for {runs}."


@dataclass(frozen=True)
class Advice:
    """One suggestion for a model, with its evidence."""

    kind: str
    title: str
    why: str  # what was measured
    at_stake: float  # the most seconds that it could save a request
    config: Sequence[tuple[str, str]] = ()  # a model, and lines for its config.pbtxt
    failures: int = 0  # the failed requests that it would have served
    needs: Needs = "config"
    likelihood: float = LIKELY

    def rank(self, requests_per_second: float = 1.0) -> tuple[int, bool, float]:
        """Returns the sort key: what mends failures first, what may harm clients last, and then by likely gain."""
        gain = self.at_stake * self.likelihood * requests_per_second
        # Work or money counts against a change, so that a line of config that gains nearly as much comes before it.
        return -self.failures, self.needs in ("review", "clients"), -gain / (1 if self.needs == "config" else 2)


def power_of_two(least: float) -> int:
    """Returns the first power of two that is no less than `least`."""
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def instance_group_pbtxt(groups: Sequence[InstanceGroup]) -> str:
    def fields(group: InstanceGroup) -> str:
        gpus = f" gpus: {list(group.gpus)}" if group.gpus else ""
        return f"{{ count: {group.count} kind: {group.kind}{gpus}{' passive: true' * group.passive} }}"

    return f"instance_group [{', '.join(map(fields, groups))}]"


def parameter_pbtxt(key: str, value: object) -> str:
    return f"parameters {{ key: {pbtxt_string(key)} value {{ string_value: {pbtxt_string(value)} }} }}"


def pbtxt_string(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)
