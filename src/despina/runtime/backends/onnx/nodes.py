"""Reads the structure of an ONNX file. The `onnx` package would be one more dependency, and would load the weights."""

import collections
import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_UNREADABLE = (OSError, ValueError, IndexError, RecursionError)
# The fields by which each kind of message leads to tensors, with the kind of message that each holds.
_PATHS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external_data"},
}


class OnnxNode(NamedTuple):
    """One operator of a graph, with the names of the tensors that it reads and writes."""

    domain: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    bodies: "list[OnnxGraph]"  # the branches of an If, the body of a Loop, or the function that it calls
    classes: list[int] | list[str]  # a ZipMap's keys, in the order of its input's columns


class OnnxGraph(NamedTuple):
    """A model's graph, or a subgraph, reduced to its tensors' names and its operators."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[OnnxNode]
    item_shapes: dict[str, list[int]]  # of the outputs that are sequences of tensors, where the file gives one

    def source_of(self, name: str) -> tuple[OnnxNode, int] | None:
        """Returns the operator that makes a value, past any Identity and Cast, and which of its outputs that is."""
        for node in reversed(self.nodes):
            if name in node.outputs:
                if node.operator not in ("Identity", "Cast"):
                    return node, node.outputs.index(name)
                name = node.inputs[0]
        return None


def read_graph(path: Path) -> OnnxGraph | None:
    """Reads the graph of an ONNX file. Returns None for a file in another format, such as ONNX Runtime's own."""
    with contextlib.suppress(*_UNREADABLE), _map_file(path) as data:
        return _ModelReader(data).read_graph()
    return None


def read_weight_locations(path: Path) -> list[str]:
    """Returns the files in which an ONNX model says that its external weights are, as it spells them."""
    with contextlib.suppress(*_UNREADABLE), _map_file(path) as data:
        if data.find(b"location") >= 0:  # far quicker than parsing a large forest
            return sorted(set(_ModelReader(data).find_locations(slice(0, len(data)), "model")))
    return []


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _ModelReader:
    """A minimal protobuf parser for a model. The numbers are those of the fields in onnx.proto."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._model = self._index_fields(slice(0, len(data)))
        self._functions = {(self._text(f[10]), self._text(f[1])): f for f in map(self._index_fields, self._model[25])}

    def read_graph(self) -> OnnxGraph:
        (graph,) = self._model[7]
        return self._read_graph(graph)

    def find_locations(self, span: slice, kind: str) -> Iterator[str]:
        """Yields the location of each external tensor within a message of that `kind`."""
        fields = self._index_fields(span)
        if kind == "tensor" and fields[13] and not any(self._integers(span, 14)):
            return  # its data_location says that the data is in this file after all
        if kind == "external_data" and self._text(fields[1]) == "location":
            yield self._text(fields[2])
        for number, inner_kind in _PATHS_TO_TENSORS.get(kind, {}).items():
            for inner in fields[number]:
                yield from self.find_locations(inner, inner_kind)

    def _read_graph(self, span: slice) -> OnnxGraph:
        graph = self._index_fields(span)
        inputs, outputs = ([self._text(self._index_fields(each)[1]) for each in graph[number]] for number in (11, 12))
        item_shapes = {
            name: [next(iter(self._integers(dim, 1)), -1) for dim in self._index_fields(shape)[1]]
            for name, output in zip(outputs, graph[12], strict=True)
            for shape in self._descend(output, 2, 4, 1, 1, 2)  # type.sequence_type.elem_type.tensor_type.shape
        }
        return OnnxGraph(inputs, outputs, list(map(self._read_node, graph[1])), item_shapes)

    def _read_node(self, span: slice) -> OnnxNode:
        node = self._index_fields(span)
        domain, operator = self._text(node[7]), self._text(node[4])
        bodies = [self._read_graph(graph) for attribute in node[5] for graph in self._index_fields(attribute)[6]]
        if function := self._functions.get((domain, operator)):
            nodes = list(map(self._read_node, function[7]))
            bodies.append(OnnxGraph(self._texts(function[4]), self._texts(function[5]), nodes, {}))
        classes: list[int] | list[str] = []
        for attribute in node[5] if operator == "ZipMap" else ():
            classes = classes or self._texts(self._index_fields(attribute)[9]) or self._integers(attribute, 8)
        return OnnxNode(domain, operator, self._texts(node[1]), self._texts(node[2]), bodies, classes)

    def _descend(self, span: slice, *numbers: int) -> list[slice]:
        """Returns the messages that a path of field numbers leads to."""
        spans = [span]
        for number in numbers:
            spans = [inner for each in spans for inner in self._index_fields(each)[number]]
        return spans

    def _integers(self, span: slice, number: int) -> list[int]:
        """Returns the values of an int64 field, whether they are packed or not."""
        values = []
        for run in self._index_fields(span, with_integers=True)[number]:
            at = run.start
            while at < run.stop:
                value, at = self._read_varint(at)
                values.append(value - (value >> 63 << 64))
        return values

    def _texts(self, spans: list[slice]) -> list[str]:
        return [self._data[span].decode(errors="replace") for span in spans]

    def _text(self, spans: list[slice]) -> str:
        """Returns a string field that is not repeated: its last value, or else empty."""
        return "".join(self._texts(spans[-1:]))

    def _index_fields(self, span: slice, with_integers: bool = False) -> dict[int, list[slice]]:
        """Returns the byte ranges of a message's strings and nested messages, by field number."""
        fields, at = collections.defaultdict(list), span.start
        while at < span.stop:
            tag, at = self._read_varint(at)
            if tag & 7 == 0:
                start, at = at, self._read_varint(at)[1]
                if with_integers:
                    fields[tag >> 3].append(slice(start, at))
            elif tag & 7 == 2:
                size, at = self._read_varint(at)
                fields[tag >> 3].append(slice(at, at + size))
                at += size
            elif tag & 7 in (1, 5):
                at += 8 if tag & 7 == 1 else 4
            else:
                break
        if at != span.stop:
            raise ValueError("not a protobuf message")
        return fields

    def _read_varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            value |= (self._data[at] & 0x7F) << shift
            at += 1
            if self._data[at - 1] < 0x80:
                break
        return value, at
