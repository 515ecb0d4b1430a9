"""What a config's `dynamic_batching` block asks for."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Final

from despina.core.config import DynamicBatching, ModelConfig, QueuePolicyConfig
from despina.core.parameters import PAD_INPUTS

# For each padded input of a request, the sizes of its variable axes, rounded up as `pad_to` says.
Extents = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class QueuePolicy:
    """The size limit and timeout of one priority level's queue."""

    max_size: int = 0  # 0 for no limit
    timeout_us: int = 0  # 0 for none
    allow_timeout_override: bool = False
    delay_on_timeout: bool = False  # rather than refuse

    @staticmethod
    def from_config(policy: QueuePolicyConfig) -> "QueuePolicy":
        return QueuePolicy(
            policy.max_queue_size,
            policy.default_timeout_microseconds,
            policy.allow_timeout_override,
            policy.timeout_action == "DELAY",
        )


class SchedulingParams:
    """All that the batcher knows about a request. Requests share one."""

    __slots__ = ("extents", "level", "queue", "rows", "shape_key", "timeout_ns")

    def __init__(
        self, rows: int, shape_key: Hashable, level: int, queue: QueuePolicy, timeout_ns: int, extents: Extents = ()
    ) -> None:
        self.rows = rows
        self.shape_key = shape_key  # only requests with equal keys can share a batch
        self.level = level  # lower goes first
        self.queue = queue
        self.timeout_ns = timeout_ns
        self.extents = extents

    def with_shape(self, rows: int, shape_key: Hashable) -> "SchedulingParams":
        return SchedulingParams(rows, shape_key, self.level, self.queue, self.timeout_ns, self.extents)


UNSCHEDULED: Final = SchedulingParams(1, None, 0, QueuePolicy(), 0)  # of a request that has not been checked


@dataclass(frozen=True)
class BatchPolicy:
    """A model's dynamic batching settings. The default runs requests one at a time, in the order of arrival."""

    max_rows: int = 0
    preferred_sizes: frozenset[int] = frozenset()
    max_delay_ns: int = 0
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_level: int = 0
    default_queue: QueuePolicy = QueuePolicy()
    queues: Mapping[int, QueuePolicy] = field(default_factory=dict)
    pads: bool = False  # requests of different lengths may share a batch

    @staticmethod
    def from_config(config: ModelConfig) -> "BatchPolicy":
        batching = config.dynamic_batching
        pads = bool(config.parameters.get(PAD_INPUTS, "").strip())
        return BatchPolicy.from_block(batching, config.max_batch_size, pads) if batching else BatchPolicy()

    @staticmethod
    def from_block(batching: DynamicBatching, max_batch_size: int, pads: bool = False) -> "BatchPolicy":
        return BatchPolicy(
            max_rows=max_batch_size,
            preferred_sizes=frozenset(batching.preferred_batch_size or [max_batch_size]),
            max_delay_ns=batching.max_queue_delay_microseconds * 1000,
            preserve_ordering=batching.preserve_ordering,
            priority_levels=batching.priority_levels,
            default_level=batching.default_priority_level,
            default_queue=QueuePolicy.from_config(batching.default_queue_policy or QueuePolicyConfig()),
            queues={level: QueuePolicy.from_config(policy) for level, policy in batching.priority_queue_policy.items()},
            pads=pads,
        )

    def scheduling_params(
        self, rows: int, shape_key: Hashable, priority: int = 0, timeout_us: int = 0, extents: Extents = ()
    ) -> SchedulingParams:
        """Returns a request's priority level, queue policy and timeout, from what it asks for and the config allows."""
        level = priority if 0 < priority <= self.priority_levels else self.default_level
        queue = self.queues.get(level, self.default_queue)
        # As in Triton, a request can only shorten a timeout that the config sets.
        shortened = queue.allow_timeout_override and 0 < timeout_us < queue.timeout_us
        timeout_ns = (timeout_us if shortened else queue.timeout_us) * 1000
        return SchedulingParams(rows, shape_key, level, queue, timeout_ns, extents)
