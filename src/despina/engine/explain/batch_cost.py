"""How much of a batch's time does not grow with its rows. Only that part is saved by larger batches."""

from collections.abc import Sequence
from statistics import linear_regression

from despina.engine.explain.recorder import TimeSlice

_FEWEST_BATCHES = 3  # in a slice; fewer may be those of a cold start


def measure_fixed_share(slices: Sequence[TimeSlice], rows: float) -> float | None:
    """Returns the fixed share of the time of a batch of `rows`, or None if batch sizes have not varied enough."""
    sums = [each.sums for each in slices if each.sums["batches"] >= _FEWEST_BATCHES and not each.sums["failures"]]
    sizes, times = ([each[key] / each["batches"] for each in sums] for key in ("rows", "occupied_ns"))
    if not sums or not 0 < 2 * min(sizes) <= max(sizes):
        return None
    per_row, fixed = (max(each, 0.0) for each in linear_regression(sizes, times))
    return fixed / (fixed + per_row * rows) if fixed else 0.0
