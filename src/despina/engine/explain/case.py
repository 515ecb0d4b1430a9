"""What a rule of advice is given, and what it gives."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from despina.engine.explain.window import Window

# With steady random arrivals, requests wait this long when their instances are three quarters busy.
_LONG_QUEUE = 1.5


@dataclass(frozen=True)
class Case:
    """One model version."""

    name: str
    config: dict[str, Any]
    is_python: bool
    instances: int
    workers: int
    cores: int
    window: Window
    shapes: Sequence[Hashable]  # the batcher's keys of requests that could not share a batch
    callee: Callable[[str], "Case | None"]

    @property
    def batching(self) -> dict[str, Any] | None:
        found: dict[str, Any] | None = self.config.get("dynamic_batching")
        return found if self.config["max_batch_size"] else None

    @property
    def delay(self) -> float:
        return float((self.batching or {}).get("max_queue_delay_microseconds", 0)) / 1e6

    @property
    def is_ensemble(self) -> bool:
        return "ensemble_scheduling" in self.config

    @property
    def is_on_gpu(self) -> bool:
        return any(group["kind"] != "KIND_CPU" for group in self.config["instance_group"])

    @property
    def busy_share(self) -> float:
        return min(self.window.busy_instances / self.instances, 1.0) if self.instances else 0.0

    @property
    def backlog(self) -> float:
        """Of a request's time in the queue, what was spent behind others. 0 unless that is long."""
        waited = self.window.queue - self.delay
        return waited if waited > _LONG_QUEUE * self.window.service and self.instances else 0.0


@dataclass(frozen=True)
class Advice:
    kind: str
    title: str
    why: str  # what was measured
    at_stake: float  # of a request's seconds, the most that it could save
    config: Sequence[tuple[str, str]] = ()  # a model, and lines for its config.pbtxt


def parameter(key: str, value: object) -> str:
    return f"parameters {{ key: {text(key)} value {{ string_value: {text(value)} }} }}"


def text(value: object) -> str:
    """As a string in a config."""
    return json.dumps(str(value), ensure_ascii=False)
