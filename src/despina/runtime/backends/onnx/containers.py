"""Turns the outputs that are sequences or maps, which the protocol cannot carry, into tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import BackendError
from despina.core import datatypes
from despina.core.datatypes import ElementType
from despina.core.errors import quote
from despina.core.tensors import NUMPY_TYPES, Array
from despina.runtime.backends.onnx.nodes import OnnxGraph

_MAPS = re.compile(r"seq\(map\(\w+,(tensor\(\w+\))\)\)")
_TENSORS = re.compile(r"seq\((tensor\(\w+\))\)")


@dataclass(frozen=True)
class MapSequence:
    """An output with a map for each row, as ZipMap makes. It is served with a column for each key."""

    name: str
    datatype: ElementType
    classes: Sequence[int | str]  # the columns; if the graph does not show them, the keys in ascending order

    @property
    def shape(self) -> list[int]:
        return [-1, len(self.classes) or -1]

    def to_array(self, maps: list[dict[Any, Any]]) -> Array:
        keys = self.classes or sorted(maps[0] if maps else ())
        rows = [[row[key] for key in keys] for row in maps]
        return np.array(rows, NUMPY_TYPES[self.datatype]).reshape(len(maps), len(keys))


@dataclass(frozen=True)
class TensorSequence:
    """An output that is a sequence of tensors. It is served with the items stacked on a new first axis."""

    name: str
    datatype: ElementType
    shape: list[int] | None  # of the stack, if the file gives that of the items
    declared_rank: int

    def to_array(self, items: list[Array]) -> Array:
        if not items:
            shape = self.shape or [0] * max(self.declared_rank, 1)
            return np.empty([max(size, 0) for size in shape], NUMPY_TYPES[self.datatype])
        if len({item.shape for item in items}) > 1:
            problem = f"output {quote(self.name)} is a sequence of tensors whose shapes differ, so it is no one tensor"
            raise BackendError(f"{problem}; leave it out of the request, or export each item as an output")
        return np.stack(items)


def find_containers(
    outputs: Sequence[Any], graph: OnnxGraph | None, types: Mapping[str, ElementType], ranks: Mapping[str, int]
) -> dict[str, MapSequence | TensorSequence]:
    """Returns those of a session's `outputs` that are served by converting them.

    `types` has the element types by ONNX's names, and `ranks` the ranks of the outputs that the config declares.
    """
    found: dict[str, MapSequence | TensorSequence] = {}
    for node in outputs:
        name, match = node.name, _MAPS.fullmatch(node.type) or _TENSORS.fullmatch(node.type)
        if not match or (datatype := types.get(match[1])) is None or datatype is datatypes.BF16:
            continue
        if match.re is _MAPS:
            source = graph.source_of(name) if graph else None
            found[name] = MapSequence(name, datatype, source[0].classes if source else ())
        elif graph and name in graph.item_shapes:
            found[name] = TensorSequence(name, datatype, [-1, *graph.item_shapes[name]], ranks.get(name, 0))
        elif name in ranks or len(outputs) == 1:  # its items may never stack, which would fail the other outputs too
            found[name] = TensorSequence(name, datatype, None, ranks.get(name, 0))
    return found
