"""What a config's `sequence_batching` block asks of the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.scheduling.policy import BatchPolicy


@dataclass(frozen=True)
class SequencePolicy:
    slots: int = 1  # sequences that one instance holds
    idle_ns: int = 1_000_000_000
    iterative: bool = False  # a request is a whole sequence, for as long as the model reschedules it
    oldest: BatchPolicy | None = None  # None for the direct strategy, which the next two are for
    least_utilization: float = 0.0
    max_delay_ns: int = 0

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "SequencePolicy":
        batching, rows = config["sequence_batching"], config["max_batch_size"]
        direct, oldest = batching.get("direct", {}), batching.get("oldest")
        return SequencePolicy(
            slots=(oldest and oldest["max_candidate_sequences"]) or max(rows, 1),
            idle_ns=batching["max_sequence_idle_microseconds"] * 1000,
            iterative=batching["iterative_sequence"],
            oldest=BatchPolicy.from_config({"max_batch_size": rows, "dynamic_batching": oldest}) if oldest else None,
            least_utilization=direct.get("minimum_slot_utilization", 0.0),
            max_delay_ns=direct.get("max_queue_delay_microseconds", 0) * 1000,
        )
