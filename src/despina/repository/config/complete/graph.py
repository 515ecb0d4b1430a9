"""The inputs and outputs of a model's file, as a worker reports them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.core.datatypes import BY_NAME


@dataclass(frozen=True)
class GraphTensor:
    """One input or output of a model's file."""

    name: str
    datatype: str  # a wire name, or the framework's own words for a type that is none of ours
    shape: list[int] | None  # None if even the rank is unknown
    optional: bool
    has_own_rows: bool = False  # an output whose first dimension is not the batch, though it may vary
    size_names: Sequence[str] = ()  # by axis, where the file names its sizes

    @property
    def config_type(self) -> str | None:
        return BY_NAME[self.datatype].config_name if self.datatype in BY_NAME else None

    @property
    def can_batch(self) -> bool:
        return self.shape is not None and self.shape[:1] == [-1]

    def config_dims(self, batched: bool) -> list[int]:
        """Returns the dims to declare. Empty for one value, or one value a row, which a config spells [1]."""
        return [-1] if self.shape is None else self.shape[batched:]


# By "input" or "output", and then by name.
Graph = dict[str, dict[str, GraphTensor]]


def read_graph(findings: Mapping[str, Any]) -> Graph:
    return {kind: {item["name"]: _read_tensor(item) for item in findings[kind + "s"]} for kind in ("input", "output")}


def _read_tensor(item: Mapping[str, Any]) -> GraphTensor:
    # A config cannot say 0, so an empty dimension counts as a variable one.
    shape = None if item["shape"] is None else [size if size > 0 else -1 for size in item["shape"]]
    optional, has_own_rows = bool(item.get("optional")), bool(item.get("has_own_rows"))
    return GraphTensor(item["name"], item["datatype"], shape, optional, has_own_rows, item.get("size_names", ()))
