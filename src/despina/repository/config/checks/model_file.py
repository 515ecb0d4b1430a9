"""Checks a config against the inputs and outputs that the model's file really has."""

from typing import Any

from despina.core.errors import listing, quote, suggestion
from despina.core.parameters import PAD_BATCH_TO, PAD_INPUTS, PAD_TO
from despina.core.signature import fits
from despina.repository.config.checks.sequences import sequence_tensors
from despina.repository.config.checks.tensors import declared_tensors, model_dims_of, shapes_agree, type_name
from despina.repository.config.complete.graph import Graph, GraphTensor
from despina.repository.config.faults import Report
from despina.repository.config.fields import FieldPath, MapKey
from despina.schema import ConfigMessage

_PLAIN_TENSOR = "export the model with a plain tensor there"


def check_against_graph(config: ConfigMessage, graph: Graph, report: Report) -> None:
    """Reports each tensor whose name, type or shape in the config is not the file's, and any input left undeclared."""
    scattered = {name for item in config.batch_output for name in item.target_name}
    for path, declared in declared_tensors(config):
        kind = str(path[0])
        actual = _find_tensor_or_report(declared.name, kind, graph, (*path, "name"), report) if declared.name else None
        if actual is None or not _check_type(declared, actual, kind, path, report):
            continue
        name = quote(actual.name)
        if kind == "input" and declared.optional and not actual.optional:
            problem = f"input {name} is optional, but {report.file_noun} cannot run without it"
            report.fault((*path, "optional"), f"{problem}; remove optional, or give the graph an initializer for it")
        shares_batches = config.max_batch_size > 1 and config.WhichOneof("scheduling_choice")
        if actual.has_own_rows and shares_batches and declared.name not in scattered:
            problem = f"output {name} is not known to have the batch as its first dimension, and only there"
            report.warn(path, f"{problem}, so each request gets a run of its own; to batch, export it padded")
        if kind == "input" and declared.allow_ragged_batch:
            _check_ragged_input(actual, path, report)
        elif declared.dims and not (kind == "output" and declared.name in scattered):
            _check_shape(declared, actual, config.max_batch_size, path, report)
    _check_batch_inputs(config, graph, report)
    _check_sequence_tensors(config, graph, report)
    _check_warmup_names(config, graph, report)
    _check_nothing_is_missing(config, graph, report)


def _find_tensor_or_report(name: str, kind: str, graph: Graph, path: FieldPath, report: Report) -> GraphTensor | None:
    known = graph[kind]
    if name not in known:
        fix = f"choose from {listing(known)}{suggestion(name, known)}"
        report.fault(path, f"{report.file_noun} has no {kind} {quote(name)}; {fix}")
    return known.get(name)


def _check_type(declared: Any, actual: GraphTensor, kind: str, path: FieldPath, report: Report) -> bool:
    """Reports a data_type that is not the file's. Returns False if the file's value is no tensor, so has no shape."""
    subject = f"{kind} {quote(actual.name)}"
    if actual.config_type is None:
        problem = f"{subject} is {actual.datatype} in {report.file_noun}, which the protocol cannot carry"
        report.fault(path, f"{problem}; {_PLAIN_TENSOR}")
        return False
    if declared.data_type and type_name(declared) != actual.config_type:
        problem = f"{subject} is {type_name(declared)} here, but {actual.config_type} in {report.file_noun}"
        report.fault((*path, "data_type"), f"{problem}; write data_type: {actual.config_type}")
    return True


def _check_ragged_input(actual: GraphTensor, path: FieldPath, report: Report) -> None:
    if actual.shape is not None and actual.shape != [-1]:
        problem = f"ragged input {quote(actual.name)} reaches the model flattened"
        problem += f", but its shape in {report.file_noun} is {actual.shape}"
        report.fault((*path, "allow_ragged_batch"), f"{problem}; remove allow_ragged_batch, or export it as [-1]")


def _check_shape(declared: Any, actual: GraphTensor, max_batch_size: int, path: FieldPath, report: Report) -> None:
    """Reports dims that do not match the tensor's shape in the file, with the dims to write in their place."""
    if actual.shape is None:
        return
    subject = f"{path[0]} {quote(actual.name)}"
    field = "reshape" if declared.HasField("reshape") else "dims"
    dims, batched, is_input = model_dims_of(declared), max_batch_size > 0, path[0] == "input"
    if not actual.shape:
        if any(size != 1 for size in dims):
            report.fault((*path, field), f"{subject} is a scalar in {report.file_noun}; write dims: [1]")
        elif max_batch_size > 1:
            problem = f"{subject} is a scalar in {report.file_noun}, so a batch can have only one row"
            report.warn((*path, field), f"{problem}; set max_batch_size: 0")
        return
    if batched and not actual.can_batch:
        problem = f"{subject} has shape {actual.shape} in {report.file_noun}"
        fix = f"set max_batch_size: 0 and dims: {actual.shape}, or export the model with a dynamic first axis"
        fix += f", or set max_batch_size and the parameter {PAD_BATCH_TO} to {actual.shape[0]}"
        report.fault((*path, field), f"{problem}, but batching needs a variable first dimension; {fix}")
        return
    expected = actual.shape[batched:]
    if _dims_agree(dims, expected, is_input):
        return
    problem = f"{subject} has {field} {dims}, but shape {actual.shape} in {report.file_noun}"
    if batched and _dims_agree(dims[1:], expected, is_input):
        line = _dims_field(field, dims[1:])
        fix = f"max_batch_size {max_batch_size} already adds the first dimension, so write {line}"
    elif not batched and _dims_agree(dims, expected[1:], is_input):
        fix = f"max_batch_size 0 adds no first dimension, so write {_dims_field(field, [expected[0], *dims])}"
        fix += ", or set max_batch_size above 0" if actual.can_batch else ""
    else:
        fix = f"write {_dims_field(field, expected)}" + ", as max_batch_size adds the first dimension" * batched
        if is_input and shapes_agree(dims, expected):  # the config leaves open what the file fixes
            fix += f", or have the server fill it up with the parameters {PAD_INPUTS} and {PAD_TO}"
    report.fault((*path, field), f"{problem}; {fix}")


def _dims_agree(dims: list[int], expected: list[int], is_input: bool) -> bool:
    """Returns whether `dims` are allowed: they may fix a size that varies, and only an output's may leave one open."""
    return fits(dims, expected) if is_input else shapes_agree(dims, expected)


def _dims_field(field: str, dims: list[int]) -> str:
    if field == "reshape":
        return f"reshape {{ shape: {dims} }}"
    return f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"


def _check_batch_inputs(config: ConfigMessage, graph: Graph, report: Report) -> None:
    fed = {tensor.name for tensor in config.input}
    for index, item in enumerate(config.batch_input):
        path = ("batch_input", index)
        for position, name in enumerate(item.target_name):
            target = (*path, "target_name", position)
            actual = _find_tensor_or_report(name, "input", graph, target, report)
            if name in fed:
                problem = f"{quote(name)} is made by a batch_input, and declared elsewhere as well"
                report.fault(target, f"{problem}; remove it there, since clients do not send it")
            elif actual and _check_type(item, actual, "batch_input", path, report):
                rank = 2 if item.kind == item.BATCH_ITEM_SHAPE else 1
                if actual.shape and len(actual.shape) != rank:
                    problem = f"has rank {rank}, but shape {actual.shape} in {report.file_noun}"
                    fix = f"choose another kind, or export it as {[-1] * rank}"
                    report.fault((*path, "kind"), f"batch_input {quote(name)} {problem}; {fix}")
            fed.add(name)


def _check_sequence_tensors(config: ConfigMessage, graph: Graph, report: Report) -> None:
    """Checks the control inputs and states against the file, and that each warm-up sample supplies them."""
    batched = config.max_batch_size > 0
    for kind, name, config_type, dims, path in sequence_tensors(config):
        actual = _find_tensor_or_report(name, kind, graph, path, report) if name else None
        if actual is None:
            continue
        subject = f"{kind} {quote(name)} of this {path[1]}"
        if config_type != actual.config_type:
            problem = f"is {config_type} here, but {actual.config_type or actual.datatype} in {report.file_noun}"
            report.fault(path, f"{subject} {problem}; give the two one type")
        elif actual.shape and ((batched and not actual.can_batch) or not shapes_agree(dims, actual.shape[batched:])):
            problem = f"{subject} has the shape {[-1] * batched + dims} here, but {actual.shape} in {report.file_noun}"
            report.fault(path, f"{problem}; give the two one shape")
        for index, sample in enumerate(config.model_warmup if kind == "input" and not actual.optional else ()):
            if sample.batch_size and name not in sample.inputs:
                problem = f"this warm-up lacks {quote(name)}, which the server supplies only to a sequence's requests"
                report.fault(("model_warmup", index), f'{problem}; add inputs {{ key: "{name}" value {{ ... }} }}')


def _check_warmup_names(config: ConfigMessage, graph: Graph, report: Report) -> None:
    declared = {tensor.name for tensor in config.input}
    for index, sample in enumerate(config.model_warmup):
        for name in sorted(set(sample.inputs) - declared) if sample.batch_size else ():
            _find_tensor_or_report(name, "input", graph, ("model_warmup", index, "inputs", MapKey(name)), report)


def _check_nothing_is_missing(config: ConfigMessage, graph: Graph, report: Report) -> None:
    """Reports required inputs of the file that nothing feeds, and a config without outputs."""
    fed = {tensor.name for tensor in config.input} | {name for item in config.batch_input for name in item.target_name}
    fed |= {tensor.name for tensor in sequence_tensors(config) if tensor.kind == "input"}
    if not fed <= set(graph["input"]):
        return  # a wrong name is reported already, and is most likely meant for the missing input
    batched = config.max_batch_size > 0
    for actual in graph["input"].values():
        if actual.name not in fed and not actual.optional:
            dims = actual.config_dims(batched)
            line = _dims_field("dims", dims if dims or batched else [1])
            fix = f'add input {{ name: "{actual.name}" data_type: {actual.config_type} {line} }}'
            fix = fix if actual.config_type else f"it is {actual.datatype}, so {_PLAIN_TENSOR}"
            problem = f"{report.file_noun} needs the input {quote(actual.name)}, which is not declared"
            report.fault(("input",), f"{problem}; {fix}")
    if not config.output:
        servable = [tensor.name for tensor in graph["output"].values() if tensor.config_type]
        fix = f"declare any of {listing(servable)}" if servable else "export the model with a plain tensor as output"
        report.fault((), f"the model has no output to serve; {fix}")
