"""Checks the parameters that split, pad, branch and overlap a model's requests, or share its weights."""

from collections.abc import Iterator
from dataclasses import replace

from despina.core.config import ModelConfig
from despina.core.errors import listing, quote
from despina.core.padding import Padding, PaddingError, plan_trimming, trim_advice, variable_axes
from despina.core.parameters import (
    BRANCHING,
    MAX_CONCURRENT_BATCHES,
    PAD_BATCH_TO,
    PAD_INPUTS,
    PAD_TO,
    SHARE_WEIGHTS,
    SPLIT_BATCHES,
    TRIM_OUTPUTS,
)
from despina.repository.backends.resolve import backend_of
from despina.repository.config.complete.graph import Graph, GraphTensor
from despina.repository.config.faults import Report
from despina.repository.config.fields import FieldPath, MapKey

_PADDING = (PAD_INPUTS, TRIM_OUTPUTS, PAD_TO, PAD_BATCH_TO)


def check_scheduling_parameters(config: ModelConfig, graph: Graph, report: Report) -> None:
    """Reports values that are wrong for a complete config, and parameters that its kind of model cannot have."""
    obstacles = dict(find_obstacles(config))
    for key, (problem, fix) in obstacles.items():
        report.fault(_path(key), f"{key} {problem}; {fix}")
    if not obstacles:
        _check_own_rows(config, graph, report)
    if obstacles.keys().isdisjoint(_PADDING):
        try:
            _check_padding(config, graph, report)
        except PaddingError as error:
            report.fault(_path(error.parameter), str(error))


def open_padded_sizes(config: ModelConfig, graph: Graph) -> Graph:
    """Returns the graph with -1 for each fixed size that padding always gives, so that a config may leave it open."""
    try:
        padding = Padding.from_config(config)
    except (PaddingError, KeyError):  # reported later; the second is for an input without a data_type
        return graph
    if padding is None:
        return graph

    def opened(kind: str, tensor: GraphTensor) -> GraphTensor:
        axes = padding.inputs[tensor.name].axes if kind == "input" and tensor.name in padding.inputs else ()
        always = {0: padding.batch_sizes} | dict.fromkeys(axes, padding.lengths)
        shape = tensor.shape and [-1 if always.get(axis) == (size,) else size for axis, size in enumerate(tensor.shape)]
        return replace(tensor, shape=shape)

    return {kind: {name: opened(kind, tensor) for name, tensor in tensors.items()} for kind, tensors in graph.items()}


def _path(key: str) -> FieldPath:
    return "parameters", MapKey(key)


def find_obstacles(config: ModelConfig) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields each parameter that this model cannot have, with a reason and a fix."""
    padding = [key for key in _PADDING if config.parameters.get(key, "").strip()]
    of_lengths = [key for key in padding if key != PAD_BATCH_TO]
    splitting = [SPLIT_BATCHES] * config.switch(SPLIT_BATCHES, False)
    overlapping = [MAX_CONCURRENT_BATCHES] * (config.max_concurrent_batches > 1)
    sharing = [SHARE_WEIGHTS] * config.switch(SHARE_WEIGHTS, False)
    is_ragged = bool(config.batch_input or config.batch_output) or any(each.allow_ragged_batch for each in config.input)
    rules = [
        (of_lengths, PAD_INPUTS not in padding, f"needs {PAD_INPUTS}", "name the inputs to pad there"),
        (padding, is_ragged, "cannot go with ragged batching, batch_input or batch_output", "remove one of the two"),
        (
            splitting + [PAD_BATCH_TO] * (PAD_BATCH_TO in padding),
            not config.max_batch_size,
            "needs a batch dimension",
            "set max_batch_size to the most rows that the model takes",
        ),
        (splitting + padding, config.is_decoupled, "cannot go with a model that streams its responses", "remove it"),
        (splitting + padding + overlapping, config.has_sequences, "cannot go with sequence_batching", "remove it"),
        (
            overlapping,
            not (config.is_ensemble or backend_of(config).implementation == "python"),
            "is for a Python model with `async def execute`",
            "raise the count in instance_group instead",
        ),
        (
            sharing,
            any(group.kind != "KIND_CPU" for group in config.instance_group),
            "is for instances on the CPU, since a forked process cannot use CUDA",
            "write kind: KIND_CPU in instance_group, or remove it",
        ),
        (sharing, bool(config.worker_group), "cannot go with worker_group", "remove one of the two"),
        (
            sharing,
            not (config.is_ensemble or backend_of(config).implementation == "python"),
            "is for a Python model",
            "remove it: the instances of this backend share one process already",
        ),
        (padding + overlapping + sharing, config.is_ensemble, "is not for an ensemble", "set it on a step's model"),
        ([BRANCHING] * config.switch(BRANCHING, False), not config.is_ensemble, "is for an ensemble", "set it there"),
    ]
    for keys, applies, problem, fix in rules:
        yield from ((key, (problem, fix)) for key in keys if applies)


def _check_own_rows(config: ModelConfig, graph: Graph, report: Report) -> None:
    """Warns of cutting or adding rows where the file does not show that each row of an output is its input row's."""
    keys = [SPLIT_BATCHES] * config.switch(SPLIT_BATCHES, False)
    keys += [PAD_BATCH_TO] * bool(config.parameters.get(PAD_BATCH_TO, "").strip())
    outputs = graph.get("output", {})
    if names := [each.name for each in config.output if each.name in outputs and outputs[each.name].has_own_rows]:
        for key in keys:
            problem = f"{key} may make {listing(names)} wrong, since the file does not show one row for each input row"
            report.warn(_path(key), f"{problem}; remove it, unless each row depends on its own input row alone")


def _check_padding(config: ModelConfig, graph: Graph, report: Report) -> None:
    if (padding := Padding.from_config(config)) is None:
        return
    if padding.batch_sizes and padding.batch_sizes[-1] != config.max_batch_size:
        problem = f"{PAD_BATCH_TO} ends at {padding.batch_sizes[-1]}, and max_batch_size is {config.max_batch_size}"
        raise PaddingError(PAD_BATCH_TO, f"{problem}; make them equal")
    if padding.inputs and not (padding.lengths or (config.dynamic_batching and config.max_batch_size > 1)):
        fix = f"add dynamic_batching {{ }} and a max_batch_size, or {PAD_TO}"
        report.warn(_path(PAD_INPUTS), f"{PAD_INPUTS} has no effect, since requests share no batch; {fix}")
    inputs, outputs = (
        {name: each.size_names for name, each in graph.get(kind, {}).items()} for kind in ("input", "output")
    )
    padded_sizes = set(padding.axes_by_size_name(inputs))
    others = [each.name for each in config.input if each.name not in padding.inputs and variable_axes(each, config)]
    if left_out := [name for name in others if padded_sizes.intersection(inputs.get(name, ()))]:
        problem = f"{PAD_INPUTS} leaves out {listing(left_out)}, to which the file gives the length of a padded input"
        effect = "the model gets inputs of unequal lengths" if padding.lengths else "lengths still cannot share a batch"
        report.warn(_path(PAD_INPUTS), f'{problem}, so {effect}; add each, as in "{left_out[0]}:0"')
    for name, trimming in plan_trimming(config, padding, inputs, outputs).items():
        if trimming.doubtful:
            problem = f"output {quote(name)} has a size that varies under another name than the padded one"
            report.warn(_path(PAD_INPUTS), f"{problem}, so it is not cut back; {trim_advice(name, trimming)}")
