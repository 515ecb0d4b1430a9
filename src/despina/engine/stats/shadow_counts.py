"""What became of the copies that were meant for a shadow version."""

from dataclasses import dataclass


@dataclass(slots=True)
class ShadowCounts:
    """Each copy is counted once, as compared, failed or dropped. Those that `disagreed` are among the `compared`."""

    compared: int = 0
    disagreed: int = 0
    failed: int = 0
    dropped: int = 0
