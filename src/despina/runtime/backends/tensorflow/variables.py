"""Finds the state that a run of a graph changes, and adds operations that read and set its variables."""

import collections
import re
from collections.abc import Hashable, Sequence
from typing import Any

from despina.runtime.backends.data_flow import reachable
from despina.runtime.backends.tensorflow.nodes import PASS, Node

_VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_PASSING = re.compile(rf"(Ref)?({PASS}|Enter|Switch|Merge|NextIteration|Exit)")
_WRITING = re.compile(r"Assign|Resource(?!Gather)|Scatter(?!Nd$)|(Sparse)?Apply|StridedSliceAssign|CountUpTo")
_FILLING = re.compile(r"LookupTable(Insert|Remove|Import)|QueueEnqueue|(Ordered)?(Map)?Stage")
# Were it put back, every request would get the same random numbers. TensorFlow's own generators are not `_WRITING`.
_KERAS_SEED = "seed_generator_state"


def written_variables(nodes: Sequence[Node]) -> list[str]:
    """Returns the names of the tensors that stand for the variables which `nodes` write to."""
    sources: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
    for node in nodes:
        for output in node.outputs if _PASSING.fullmatch(node.op) else ():
            sources[output] += node.inputs
    targets = [each for node in nodes if _WRITING.match(node.op) for each in _targets_of(node)]
    written = reachable(targets, sources)
    variables = [node.outputs[0] for node in nodes if node.op in _VARIABLES]
    return [each for each in variables if each in written and isinstance(each, str) and _KERAS_SEED not in each]


def _targets_of(node: Node) -> Sequence[Hashable]:
    return node.inputs if "Apply" in node.op else node.inputs[:1]  # an optimizer writes to its slots too


def fills_containers(nodes: Sequence[Node]) -> bool:
    """Returns whether `nodes` change a lookup table or a queue."""
    return any(_FILLING.match(node.op) for node in nodes)


class VariableAccess:
    """Operations that are added to a graph, to read some of its variables and to set them."""

    def __init__(self, tf: Any, graph: Any, names: Sequence[str]) -> None:
        self.reads: list[str] = []
        self.values: list[str] = []  # the placeholders of `writes`
        self.writes: list[str] = []
        with graph.as_default():
            for variable in map(graph.get_tensor_by_name, names):
                dtype = variable.op.get_attr("dtype")
                value = tf.compat.v1.placeholder(dtype)
                if variable.op.type == "VarHandleOp":
                    read = tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype)
                    write = tf.raw_ops.AssignVariableOp(resource=variable, value=value)
                else:
                    read = tf.identity(variable)
                    write = tf.raw_ops.Assign(ref=variable, value=value, validate_shape=False).op
                self.reads.append(read.name)
                self.values.append(value.name)
                self.writes.append(write.name)
