"""Why a model's batches were no larger."""

from collections.abc import Hashable
from typing import Final

# Strings, since an enum is slow to hash.
FULL: Final = "full"
PREFERRED_SIZE: Final = "preferred_size"
DELAY: Final = "delay"
SHAPES: Final = "shapes"  # requests of another shape were left waiting
LENGTHS: Final = "lengths"  # those left waiting would have needed too much padding
NONE_WAITING: Final = "none_waiting"


class BatchCloseReasons:
    """Counts what closed each of a model's batches, for `despina explain`."""

    __slots__ = ("counts", "shapes", "slotless")

    def __init__(self) -> None:
        self.counts = dict.fromkeys((FULL, PREFERRED_SIZE, DELAY, SHAPES, LENGTHS, NONE_WAITING), 0)
        self.shapes: tuple[Hashable, ...] = ()  # the keys of the latest requests that could not share a batch
        self.slotless = 0  # requests whose sequence had no slot when they came
