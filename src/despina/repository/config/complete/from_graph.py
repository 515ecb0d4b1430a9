"""Fills in the inputs, outputs and batching that a model's config leaves out, by Triton's rules."""

import contextlib
from collections.abc import Mapping
from typing import Any

from despina.core.errors import quote
from despina.repository.backends.known import SAVED_MODEL
from despina.repository.config.checks.sequences import sequence_tensors
from despina.repository.config.checks.tensors import declared_tensors, model_dims_of
from despina.repository.config.complete.graph import Graph, GraphTensor
from despina.repository.config.faults import Report
from despina.schema import ConfigMessage

_BATCH_SETTING = "default-max-batch-size"
_DEFAULT_MAX_BATCH_SIZE = 4


def lacks_inputs_or_outputs(config: ConfigMessage) -> bool:
    return not ((config.input or config.batch_input) and config.output)


def is_completed_from_graph(config: ConfigMessage) -> bool:
    """Returns whether auto-complete applies. As in Triton, for a SavedModel it does whatever the config declares."""
    return config.platform == SAVED_MODEL or lacks_inputs_or_outputs(config)


def complete_from_graph(
    config: ConfigMessage, graph: Graph, most_rows: int | None, settings: Mapping[str, str], report: Report
) -> None:
    """Fills in the config's batching and tensors from the file's. `most_rows` is the file's largest batch, if any."""
    usable = {
        kind: [tensor for tensor in tensors.values() if tensor.config_type and not tensor.optional]
        for kind, tensors in graph.items()
    }
    if most_rows != 0 and all(tensor.can_batch for tensors in usable.values() for tensor in tensors):
        splits = not any(tensor.has_own_rows for tensor in usable["output"])
        # Declared dims that leave out the first dimension need a max_batch_size, even if requests never share a batch.
        needs_size = splits or config.input or config.output
        if config.max_batch_size == 0 and needs_size and not _declares_whole_shapes(config, graph):
            config.max_batch_size = most_rows or _default_max_batch_size(settings, report)
        if config.max_batch_size > 1 and splits and not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    supplied = {tensor.name for tensor in sequence_tensors(config) if tensor.kind == "input"}
    if config.platform == SAVED_MODEL:
        _complete_declared_tensors(config, graph, report)
        supplied |= {name for entry in config.batch_input for name in entry.target_name}
        supplied |= {tensor.name for tensor in config.input}
        adds_inputs = supplied <= graph["input"].keys()  # a wrong name is most likely meant for the missing input
    else:
        adds_inputs = not (config.input or config.batch_input)
    if adds_inputs:
        for tensor in usable["input"]:
            if tensor.name not in supplied:
                _add_tensor_to_config(config, "input", tensor, report)
    if not config.output:
        for tensor in graph["output"].values():
            if tensor.config_type:
                _add_tensor_to_config(config, "output", tensor, report)
            else:
                reason = f"{tensor.datatype} is no tensor type of ours"
                if tensor.datatype.startswith("seq(tensor(") and "bfloat16" not in tensor.datatype:
                    reason = "the file gives no shape for the sequence's items; to serve it, declare it in the config"
                report.warn((), f"output {quote(tensor.name)} is not served: {reason}")


def _declares_whole_shapes(config: ConfigMessage, graph: Graph) -> bool:
    """Returns whether declared dims include the first dimension. Triton would turn batching on, then refuse them."""
    for path, declared in declared_tensors(config):
        actual = graph[str(path[0])].get(declared.name)
        is_ragged = getattr(declared, "allow_ragged_batch", False)
        if actual and actual.shape and not is_ragged and len(model_dims_of(declared)) == len(actual.shape):
            return True
    return False


def _default_max_batch_size(settings: Mapping[str, str], report: Report) -> int:
    text = settings.get(_BATCH_SETTING, str(_DEFAULT_MAX_BATCH_SIZE))
    with contextlib.suppress(ValueError):
        if (size := int(text)) < 2**31:
            return max(size, 0)
    report.fault((), f"--backend-config sets {_BATCH_SETTING} to {quote(text)}; give a batch size, such as 8")
    return 0


def _complete_declared_tensors(config: ConfigMessage, graph: Graph, report: Report) -> None:
    """Fills in the data_type and dims that a declared tensor lacks."""
    for path, declared in declared_tensors(config):
        kind = str(path[0])
        if (actual := graph[kind].get(declared.name)) and actual.config_type:
            declared.data_type = declared.data_type or actual.config_type
            if not declared.dims and not declared.HasField("reshape"):
                _set_dims(declared, kind, actual, config.max_batch_size > 0, report)


def _add_tensor_to_config(config: ConfigMessage, kind: str, tensor: GraphTensor, report: Report) -> None:
    declared = getattr(config, kind).add(name=tensor.name, data_type=tensor.config_type)
    _set_dims(declared, kind, tensor, config.max_batch_size > 0, report)


def _set_dims(declared: Any, kind: str, tensor: GraphTensor, batched: bool, report: Report) -> None:
    dims = tensor.config_dims(batched)
    declared.dims.extend(dims or [1])
    if batched and not dims:
        declared.reshape.SetInParent()
    if tensor.shape is None:
        problem = f"{report.file_noun} gives no rank for {kind} {quote(tensor.name)}, so dims [-1] is assumed"
        report.warn((), f"{problem}; declare the {kind}s in the config")
