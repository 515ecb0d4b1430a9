"""What a unit of a job can cost, and when that has grown too fast."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import median
from typing import Protocol

from bench.servers import Server

# In proportion is 1, and with the square is 10. The margin is for caches that ten times the data no longer fits.
MOST_GROWTH = 1.5


@dataclass(frozen=True)
class Cost:
    key: str
    """In the JSON report."""
    label: str
    form: str
    negligible: float = 0.0
    """Below this a reading is mostly noise, and its growth means nothing."""


Costs = dict[Cost, float]
Turn = Callable[[], Costs]


class Job(Protocol):
    def prepared(self, server: Server, size: int) -> AbstractContextManager[Turn]:
        """Brings a server of its own to `size`. Each call of the result measures once more."""


@dataclass(frozen=True)
class Growth:
    """One cost's readings, turn by turn."""

    cost: Cost
    tenth: Sequence[float]
    full: Sequence[float]

    @property
    def is_negligible(self) -> bool:
        return median(self.full) < self.cost.negligible

    @property
    def ratio(self) -> float | None:
        """Divides pair by pair, so that drift cancels. None if the smaller job's cost was too small to be read."""
        if min(self.tenth) <= 0:
            return None
        return median(full / tenth for tenth, full in zip(self.tenth, self.full, strict=True))

    @property
    def is_met(self) -> bool:
        return self.is_negligible or (self.ratio is not None and self.ratio <= MOST_GROWTH)
