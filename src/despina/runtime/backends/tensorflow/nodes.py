"""Unfolds the part of a graph that computes some outputs into one list of nodes, with those of its functions."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from despina.runtime.backends.data_flow import reachable

# Stand-ins for the edges into and out of a function: each passes on its one input.
PASS = "Identity"
# A stand-in for a branch or a loop, whose input decides which outputs there are.
DECIDE = "_Decide"

_CALLS = ("PartitionedCall", "StatefulPartitionedCall", "BatchFunction")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_LOOPS = ("While", "StatelessWhile")


class Node(NamedTuple):
    """One operation. A tensor's key is its name in the top graph, and an object of its own in each call."""

    op: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    arguments: Sequence[str] = ()  # for each output, its name in the operation's definition
    attributes: Mapping[str, Any] = {}


def unfold(graph: Any, graph_def: Any, fed: Iterable[Any], fetched: Iterable[Any]) -> list[Node]:
    """Returns the nodes that run to compute the `fetched` tensors from those that are `fed`."""
    given = {tensor.op.name for tensor in fed}
    sources = {node.name: [name.lstrip("^").partition(":")[0] for name in node.input] for node in graph_def.node}
    needed = reachable([tensor.op.name for tensor in fetched], sources | dict.fromkeys(given, ())) - given
    unfolder = _Unfolder(graph, graph_def)
    for node in graph_def.node:
        if node.name in needed:
            inputs = [name if ":" in name else f"{name}:0" for name in node.input if name[0] != "^"]
            arguments = [name for name, _ in unfolder.outputs_of(node)]
            unfolder.add(node, inputs, [f"{node.name}:{at}" for at in range(len(arguments))], arguments, ())
    return unfolder.nodes


class _Unfolder:
    def __init__(self, graph: Any, graph_def: Any) -> None:
        self.nodes: list[Node] = []
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        self._op_def = functools.cache(graph.op_def_for_type)

    def outputs_of(self, node: Any) -> list[tuple[str, int]]:
        """Returns the node's outputs, each as an argument's name and a place in it, since an argument may be a list."""
        definition = self._functions[node.op].signature if node.op in self._functions else self._op_def(node.op)

        def attribute(name: str) -> Any:
            return node.attr.get(name) or next(each.default_value for each in definition.attr if each.name == name)

        def count(argument: Any) -> int:
            if argument.type_list_attr:
                return len(attribute(argument.type_list_attr).list.type)
            return attribute(argument.number_attr).i if argument.number_attr else 1

        return [(argument.name, at) for argument in definition.output_arg for at in range(count(argument))]

    def add(
        self,
        node: Any,
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
        arguments: Sequence[str],
        callers: tuple[str, ...],
    ) -> None:
        """Adds a node, or the functions that it calls. `callers` are the functions that it lies in."""
        if node.op in _CALLS or node.op in self._functions:
            name = node.op if node.op in self._functions else node.attr["f"].func.name
            self._pass(self._call(name, inputs, callers), outputs)
        elif node.op in _BRANCHES:
            if "branches" in node.attr:
                branches = list(node.attr["branches"].list.func)
            else:
                branches = [node.attr["then_branch"].func, node.attr["else_branch"].func]
            for branch in branches:
                self._pass(self._call(branch.name, inputs[1:], callers), outputs)
            self.nodes.append(Node(DECIDE, inputs[:1], outputs))
        elif node.op in _LOOPS:  # its outputs stand for the variables of every turn
            self._pass(inputs, outputs)
            self._pass(self._call(node.attr["body"].func.name, outputs, callers), outputs)
            self.nodes.append(Node(DECIDE, self._call(node.attr["cond"].func.name, outputs, callers), outputs))
        elif node.op == "IdentityN":
            self._pass(inputs, outputs)
        else:
            self.nodes.append(Node(node.op, inputs, outputs, arguments, node.attr))
            for name in self._functions_of(node):  # as a dataset's `map`: any input may be any argument
                self.nodes += [Node(PASS, inputs, [argument := object()]), Node(DECIDE, inputs, outputs)]
                self._call(name, itertools.repeat(argument), callers)

    def _functions_of(self, node: Any) -> list[str]:
        attributes = [node.attr[each.name] for each in self._op_def(node.op).attr if each.name in node.attr]
        return [function.name for each in attributes for function in (each.func, *each.list.func) if function.name]

    def _call(self, name: str, inputs: Iterable[Hashable], callers: tuple[str, ...]) -> list[Hashable]:
        """Adds the nodes of one call of a function, and returns its results. A recursive call is not followed."""
        if name in callers or name not in self._functions:
            return []
        function = self._functions[name]
        keys = dict(zip((each.name for each in function.signature.input_arg), inputs, strict=False))

        def find(reference: str) -> Hashable:
            return keys.setdefault(reference, object())

        for node in function.node_def:
            places = self.outputs_of(node)
            outputs = [find(f"{node.name}:{argument}:{at}") for argument, at in places]
            sources = [find(each) for each in node.input if each[0] != "^"]
            self.add(node, sources, outputs, [argument for argument, _ in places], (*callers, name))
        return [find(function.ret[each.name]) for each in function.signature.output_arg]

    def _pass(self, sources: Sequence[Hashable], targets: Sequence[Hashable]) -> None:
        self.nodes += [Node(PASS, [source], [target]) for source, target in zip(sources, targets, strict=False)]
