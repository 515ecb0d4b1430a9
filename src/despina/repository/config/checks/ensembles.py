"""Checks of ensemble_scheduling: the graph by itself, and then against the models that it names."""

import graphlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from despina.core.config import ModelConfig
from despina.core.datatypes import ElementType
from despina.core.errors import listing, quote, suggestion
from despina.core.parameters import BRANCHING, SPLIT_BATCHES
from despina.core.signature import Signature
from despina.core.tensors import Shape
from despina.repository.config.checks.tensors import shapes_agree
from despina.repository.config.faults import Report
from despina.repository.config.fields import FieldPath, MapKey
from despina.repository.config.to_json import to_config
from despina.schema import ConfigMessage

ENSEMBLE = "ensemble"


def is_ensemble(config: ConfigMessage) -> bool:
    return bool(config.platform == ENSEMBLE or config.HasField("ensemble_scheduling"))


def step_path(number: int, *rest: str | MapKey) -> FieldPath:
    """Returns the field path of an ensemble's step, counted from 1, or of a field within it."""
    return ("ensemble_scheduling", "step", number - 1, *rest)


def resolve_ensemble(config: ConfigMessage, report: Report) -> None:
    """Fills in the platform, and takes out what only a model with instances can use."""
    if config.backend not in ("", ENSEMBLE):
        report.fault(("backend",), f"an ensemble has no backend, but this names {quote(config.backend)}; remove it")
    if config.platform not in ("", ENSEMBLE):
        report.fault(("platform",), f'an ensemble cannot have platform {quote(config.platform)}; write "{ENSEMBLE}"')
    config.platform, config.backend = ENSEMBLE, ""
    for descriptor, _ in config.ListFields():
        if descriptor.name in ("instance_group", "optimization", "batch_input", "batch_output"):
            report.warn((descriptor.name,), f"{descriptor.name} has no effect on an ensemble; set it on the steps")
            config.ClearField(descriptor.name)


def check_ensemble_graph(config: ConfigMessage, report: Report) -> None:
    """Reports incomplete steps, tensors that lack a producer or a consumer, and cycles. Needs no other model."""
    steps = config.ensemble_scheduling.step
    if not steps:
        path = ("ensemble_scheduling",) if config.HasField("ensemble_scheduling") else ("platform",)
        report.fault(path, "the ensemble has no steps; add ensemble_scheduling { step { ... } }")
        return
    if not config.output:
        report.fault(("ensemble_scheduling",), "the ensemble has no outputs; declare those that clients get in output")
    for number, step in enumerate(steps, 1):
        for field in ("model_name", "input_map", "output_map"):
            if not getattr(step, field):
                report.fault(step_path(number), f"step {number} has no {field}; add one")
        if step.model_version < -1:
            problem = f"step {number} has model_version {step.model_version}"
            report.fault(step_path(number, "model_version"), f"{problem}; write -1 for the newest")
        if step.model_namespace:
            report.warn(step_path(number, "model_namespace"), "model_namespace has no effect here: names are unique")
    producers = _find_producers(config, report)
    _check_connections(config, producers, report)
    _check_for_cycles(steps, producers, report)


def _find_producers(config: ConfigMessage, report: Report) -> dict[str, list[int]]:
    """Returns the numbers of the steps that produce each tensor, 0 for an input. Only with branching may two."""
    is_branching = to_config(config).switch(BRANCHING, False)
    producers = {tensor.name: [0] for tensor in config.input}
    for number, step in enumerate(config.ensemble_scheduling.step, 1):
        for name, tensor in sorted(step.output_map.items()):
            earlier = producers.setdefault(tensor, [])
            may_branch = not {0, number}.intersection(earlier)
            if earlier and not (may_branch and is_branching):
                other = f"step {earlier[-1]} makes it too" if earlier[0] else "it is an input of the ensemble"
                problem = f"step {number} makes the tensor {quote(tensor)}, but {other}"
                fix = "give each a name of its own"
                fix += f' or, if only one of them runs, set the parameter {BRANCHING} to "true"' * may_branch
                report.fault(step_path(number, "output_map", MapKey(name)), f"{problem}; {fix}")
            else:
                earlier.append(number)
    return producers


def _check_connections(config: ConfigMessage, producers: Mapping[str, list[int]], report: Report) -> None:
    """Reports tensors that are used but never produced, or produced but never used."""
    steps = config.ensemble_scheduling.step
    used = {tensor.name for tensor in config.output} | {tensor for step in steps for tensor in step.input_map.values()}
    for index, tensor in enumerate(config.input):
        if tensor.name not in used:
            report.fault(("input", index), f"input {quote(tensor.name)} is not used; map it to a step, or remove it")
    for index, tensor in enumerate(config.output):
        if tensor.name not in producers:
            problem = f"no step makes the output {quote(tensor.name)}{suggestion(tensor.name, producers)}"
            report.fault(("output", index), f"{problem}; make it the value of an output_map")
    for number, step in enumerate(steps, 1):
        for name, tensor in sorted(step.input_map.items()):
            if tensor not in producers:
                problem = f"step {number} takes the tensor {quote(tensor)}, which is no input and which no step makes"
                fix = f"the key is the model's name for it, the value the ensemble's{suggestion(tensor, producers)}"
                report.fault(step_path(number, "input_map", MapKey(name)), f"{problem}; {fix}")
        for name, tensor in sorted(step.output_map.items()):
            if tensor not in used:
                problem = f"step {number} makes the tensor {quote(tensor)}, which is unused{suggestion(tensor, used)}"
                fix = "map it to a step, declare it as an output, or remove this output_map"
                report.fault(step_path(number, "output_map", MapKey(name)), f"{problem}; {fix}")


def _check_for_cycles(steps: Any, producers: Mapping[str, list[int]], report: Report) -> None:
    needs = {
        tensor: sorted({each for number in numbers if number for each in steps[number - 1].input_map.values()})
        for tensor, numbers in producers.items()
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        path = " -> ".join(f"{quote(tensor)} (step {producers[tensor][-1]})" for tensor in cycle)
        fix = "write a loop in a model.py instead"
        report.fault(step_path(producers[cycle[0]][-1]), f"the steps form a cycle: {path}; {fix}")


class _TensorUse(NamedTuple):
    """The type and shape that the ensemble, or one step, expects of one of the ensemble's tensors."""

    tensor: str
    who: str
    path: FieldPath
    datatype: ElementType
    shape: Shape
    batches: bool


def check_steps(config: ModelConfig, signatures: Mapping[int, Signature], report: Report) -> None:
    """Checks an ensemble's names, types, shapes and batch size against the loaded models' signatures, by step."""
    uses = list(_ensemble_tensor_uses(config))
    for number, signature in signatures.items():
        step = config.steps[number - 1]
        title = f"step {number} (model {quote(signature.model_name)})"
        if 0 < signature.max_batch_size < config.max_batch_size and not signature.splits:
            problem = f"{title} has max_batch_size {signature.max_batch_size}, less than {config.max_batch_size}"
            fix = f'raise it, lower that of the ensemble, or set that model\'s parameter {SPLIT_BATCHES} to "true"'
            report.fault(step_path(number, "model_name"), f"{problem}; {fix}")
        for declared in signature.inputs.values():
            if not declared.optional and declared.name not in step.input_map:
                fix = f'add input_map {{ key: "{declared.name}" value: "TENSOR" }}'
                report.fault(step_path(number), f"{title} is not given its input {quote(declared.name)}; {fix}")
        batches = signature.max_batch_size > 0
        sides = ("input", signature.inputs, step.input_map), ("output", signature.outputs, step.output_map)
        for role, tensors, mapping in sides:
            for name, tensor in mapping.items():
                path = step_path(number, f"{role}_map", MapKey(name))
                if found := tensors.get(name):
                    who = f"{role} {quote(name)} of {title}"
                    uses.append(_TensorUse(tensor, who, path, found.datatype, found.client_shape, batches))
                else:
                    swapped = "; the key and the value seem to be swapped"
                    hint = swapped if tensor in tensors else suggestion(name, tensors)
                    report.fault(path, f"{title} has no {role} {quote(name)}{hint}; its {role}s are {listing(tensors)}")
    first: dict[str, _TensorUse] = {}
    for use in uses:
        _check_uses_agree(first.setdefault(use.tensor, use), use, report)


def _ensemble_tensor_uses(config: ModelConfig) -> Iterator[_TensorUse]:
    own = Signature.from_config(config, 0)
    for role, tensors in ("input", own.inputs), ("output", own.outputs):
        who = f"an {role} of the ensemble"
        for index, each in enumerate(tensors.values()):
            yield _TensorUse(each.name, who, (role, index), each.datatype, each.model_shape, own.max_batch_size > 0)


def _check_uses_agree(first: _TensorUse, use: _TensorUse, report: Report) -> None:
    subject = f"the tensor {quote(use.tensor)}"
    if use.datatype is not first.datatype:
        problem = f"is {first.datatype.config_name} as {first.who}, but {use.datatype.config_name} as {use.who}"
        report.fault(use.path, f"{subject} {problem}; give both the same data_type")
    # A model that does not batch takes either the whole batch or, without its first dimension, a batch of one.
    rows_agree = shapes_agree(first.shape[first.batches :], use.shape[use.batches :])
    if not (rows_agree or shapes_agree(first.shape, use.shape)):
        problem = f"has the shape {list(first.shape)} as {first.who}, but {list(use.shape)} as {use.who}"
        report.fault(use.path, f"{subject} {problem}; make the dims agree, or add a reshape")
