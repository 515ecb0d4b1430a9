"""An ensemble's graph: which steps a request needs, and what each of them waits for.

Tensors come from *sources*: the request is source 0, and each step is the source with its number. A decoupled step
opens a *stream*, and all that follows from it runs once for each of its responses. With `branching`, several steps may
write one tensor. Its readers wait until each of those has answered or been skipped.
"""

import collections
import graphlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.core.errors import quote
from despina.core.signature import Signature

REQUEST = 0

StreamPath = tuple[int, ...]  # the decoupled steps that lead here, outermost first
Origin = tuple[int, str]  # a source, and its name for a tensor


@dataclass(frozen=True)
class GraphStep:
    """One step of an ensemble: its model, and how that model's tensors map to the ensemble's."""

    number: int  # from 1, in the config's order
    signature: Signature
    version: str  # empty for the newest
    decoupled: bool
    inputs: Mapping[str, str]  # from the model's names to the ensemble's tensors
    outputs: Mapping[str, str]
    model: Any = None  # for the engine

    def __str__(self) -> str:
        return f"step {self.number} (model {quote(self.signature.model_name)})"


class MixedStreamsError(Exception):
    """A step takes tensors from two streams, whose responses have nothing to pair them by."""

    def __init__(self, step: GraphStep, first: GraphStep, second: GraphStep) -> None:
        super().__init__(
            f"{step} receives inputs from different decoupled models, {first} and {second}; "
            "give it the outputs of only one, or join the streams in a model.py"
        )
        self.step = step


@dataclass(slots=True, eq=False)
class RouteNode:
    """A reader of tensors on a route: a step or, if `step` is None, a response of the ensemble."""

    index: int
    step: GraphStep | None
    inputs: Mapping[str, str]
    origins: Mapping[str, Sequence[Origin]]  # of each input, by the reader's name for it
    upstream: tuple[int, ...]  # the sources that it follows from, each after its own
    pick_upstream: Callable[[Sequence[Any]], Any]
    shares_inputs: bool = False
    consumes: list[int] = field(default_factory=list)  # the sources that nothing else reads


@dataclass(slots=True, frozen=True)
class EnsembleRoute:
    """The part of the graph that leads to some of its outputs."""

    followers: list[list[RouteNode]]  # by source
    waits: list[int]  # by node: for how many sources


class EnsembleGraph:
    """An ensemble's steps, with the source of each tensor and the stream that it is in."""

    def __init__(self, signature: Signature, steps: Sequence[GraphStep], is_branching: bool = False) -> None:
        """Sorts the steps, which must have no cycle. Raises MixedStreamsError."""
        self.is_branching = is_branching
        self.signature = signature
        self.steps = {step.number: step for step in steps}
        self.origins: dict[str, list[Origin]] = {name: [(REQUEST, name)] for name in signature.inputs}
        for step in steps:
            for name, tensor in step.outputs.items():
                self.origins.setdefault(tensor, []).append((step.number, name))
        needs = {step.number: _sources(self._origins_of(step.inputs)) for step in steps}
        self._order = list(graphlib.TopologicalSorter(needs).static_order())
        self._upstream: dict[int, set[int]] = {REQUEST: set()}
        self._streams: dict[int, StreamPath] = {REQUEST: ()}  # that a source's tensors are in
        for number in filter(None, self._order):
            self._upstream[number] = self._with_upstream(needs[number])
            stream = self._innermost_stream(needs[number])
            for other in (self._streams[source] for source in needs[number]):
                if not _is_within(stream, other):
                    raise MixedStreamsError(self.steps[number], self.steps[stream[-1]], self.steps[other[-1]])
            self._streams[number] = (*stream, number) if self.steps[number].decoupled else stream

    def route(self, outputs: Sequence[str]) -> EnsembleRoute:
        """Returns the steps and responses that these outputs need, and what each of them waits for."""
        wanted = self._origins_of({name: name for name in outputs})
        needed = sorted(self._with_upstream(_sources(wanted)) - {REQUEST})
        steps = [self.steps[number] for number in needed]
        readers: list[tuple[GraphStep | None, Mapping[str, str], Mapping[str, Sequence[Origin]]]]
        readers = [(step, step.inputs, self._origins_of(step.inputs)) for step in steps]
        readers += [(None, {name: name for name in origins}, origins) for origins in self._responses(wanted)]
        tensor_reads = collections.Counter(tensor for _, inputs, _ in readers for tensor in inputs.values())
        source_reads = collections.Counter(source for _, _, origins in readers for source in _sources(origins))

        nodes: list[RouteNode] = []
        waits: list[set[int]] = [set() for _ in readers]
        for index, (step, inputs, origins) in enumerate(readers):
            sources = _sources(origins)
            stream, before = self._innermost_stream(sources), self._with_upstream(sources)
            upstream = tuple(source for source in self._order if source in before)
            node = RouteNode(index, step, inputs, origins, upstream, operator.itemgetter(*upstream))
            node.shares_inputs = any(tensor_reads[tensor] > 1 for tensor in inputs.values())
            for source in sources:
                if self._streams[source] == stream:
                    waits[index].add(source)
                    node.consumes += [source] * (source_reads[source] == 1)
                else:
                    # Every response of the stream gets this tensor, so the stream starts only once it is there.
                    waits[needed.index(stream[len(self._streams[source])])].add(source)
                    node.shares_inputs = True
            nodes.append(node)
        followers = [[node for node in nodes if source in waits[node.index]] for source in range(len(self.steps) + 1)]
        return EnsembleRoute(followers, [len(sources) for sources in waits])

    def _responses(self, outputs: Mapping[str, Sequence[Origin]]) -> list[dict[str, Sequence[Origin]]]:
        """Groups the outputs that are sent together: those of each innermost stream, with those from further out."""
        distinct = dict.fromkeys(self._streams[source] for origins in outputs.values() for source, _ in origins)
        innermost = [one for one in distinct if not any(_is_within(other, one) for other in distinct if other != one)]
        return [
            {
                name: within
                for name, origins in outputs.items()
                if (within := [each for each in origins if _is_within(stream, self._streams[each[0]])])
            }
            for stream in innermost
        ]

    def _origins_of(self, inputs: Mapping[str, str]) -> dict[str, Sequence[Origin]]:
        return {name: self.origins[tensor] for name, tensor in inputs.items()}

    def _with_upstream(self, sources: Sequence[int]) -> set[int]:
        return set(sources).union(*(self._upstream[source] for source in sources))

    def _innermost_stream(self, sources: Sequence[int]) -> StreamPath:
        return max((self._streams[source] for source in sources), key=len)


def _sources(inputs: Mapping[str, Sequence[Origin]]) -> list[int]:
    return sorted({source for origins in inputs.values() for source, _ in origins})


def _is_within(inner: StreamPath, outer: StreamPath) -> bool:
    return inner[: len(outer)] == outer
