"""The defaults and the checks of sequence_batching, and the tensors that it adds to a model."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from despina.core.datatypes import BY_CONFIG_NAME, BYTES
from despina.core.errors import ServingError, quote
from despina.core.signature import fits
from despina.core.system.paths import join_inside
from despina.core.tensors import TensorSpec, unpack_strings
from despina.repository.config.checks.batching import check_preferred_sizes
from despina.repository.config.checks.tensors import fixed_dims_hint, rank_problem, type_name
from despina.repository.config.faults import Report
from despina.repository.config.fields import FieldPath
from despina.schema import ConfigMessage

FALSE_TRUE_TYPES = {"int32_false_true": "TYPE_INT32", "fp32_false_true": "TYPE_FP32", "bool_false_true": "TYPE_BOOL"}

_BLOCK = "sequence_batching"
_STATE_FOLDER = "initial_state"
_DEFAULT_IDLE_MICROSECONDS = 1_000_000
_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


class SequenceTensor(NamedTuple):
    """A tensor that passes between the server and the model, and that clients do not send."""

    kind: str  # "input" or "output"
    name: str
    config_type: str
    dims: list[int]
    path: FieldPath  # of its name


def sequence_tensors(config: ConfigMessage) -> Iterator[SequenceTensor]:
    """Yields each control input, and the input and output of each state."""
    for index, entry in enumerate(config.sequence_batching.control_input):
        for control in entry.control[:1]:
            given = [config_type for field, config_type in FALSE_TRUE_TYPES.items() if getattr(control, field)]
            path = (_BLOCK, "control_input", index, "name")
            yield SequenceTensor("input", entry.name, given[0] if given else type_name(control), [1], path)
    for index, state in _distinct_states(config.sequence_batching):
        for kind, name in (("input", state.input_name), ("output", state.output_name)):
            path = (_BLOCK, "state", index, f"{kind}_name")
            yield SequenceTensor(kind, name, type_name(state), list(state.dims), path)


def drop_unused_entries(config: ConfigMessage, report: Report) -> None:
    """Removes the states and control inputs that Triton ignores. This shifts indexes, so it comes after all checks."""
    batcher = config.sequence_batching
    for index in sorted(set(range(len(batcher.state))) - dict(_distinct_states(batcher)).keys(), reverse=True):
        problem = f"state {quote(batcher.state[index].input_name)} is declared again, and only the first counts"
        report.warn((_BLOCK, "state", index), f"{problem}; remove this one")
        del batcher.state[index]
    for index in reversed(range(len(batcher.control_input))):
        if not batcher.control_input[index].control:
            problem = f"control_input {quote(batcher.control_input[index].name)} has no control, so no model gets it"
            report.warn((_BLOCK, "control_input", index), f"{problem}; add one, or remove it")
            del batcher.control_input[index]


def _distinct_states(batcher: Any) -> list[tuple[int, Any]]:
    """Returns the states with their indexes, less any whose input_name and output_name are both an earlier one's."""
    first: dict[tuple[str, str], tuple[int, Any]] = {}
    for index, state in enumerate(batcher.state):
        first.setdefault((state.input_name, state.output_name), (index, state))
    return [*first.values()]


def initial_state_file(model_path: Path, data_file: str) -> Path:
    """Returns the path of an initial state's data_file. Raises ServingError if it leads out of initial_state/."""
    return join_inside(model_path / _STATE_FOLDER, data_file)


def check_sequence_batching(config: ConfigMessage, model_path: Path, report: Report, *, final: bool) -> None:
    """Checks sequence_batching and fills in its defaults. Unless `final`, skips what auto-complete may put right."""
    if not config.HasField(_BLOCK):
        return
    batcher = config.sequence_batching
    batcher.max_sequence_idle_microseconds = batcher.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS
    if batcher.HasField("oldest"):
        _check_oldest_strategy(batcher.oldest, config.max_batch_size, report, final)
    elif not 0 <= (share := batcher.direct.minimum_slot_utilization) <= 1:
        problem = f"minimum_slot_utilization is {share:g}"
        report.fault((_BLOCK, "direct", "minimum_slot_utilization"), f"{problem}; write a share from 0 to 1")
    _check_control_inputs(batcher, report)
    for index, state in _distinct_states(batcher):
        _check_state(state, config.max_batch_size > 0, model_path, (_BLOCK, "state", index), report)
    _check_names_are_unique(config, report)


def _check_oldest_strategy(oldest: Any, max_batch_size: int, report: Report, final: bool) -> None:
    if max_batch_size > 0 and not oldest.preferred_batch_size:
        oldest.preferred_batch_size.append(max_batch_size)
    if oldest.max_candidate_sequences < 0:
        fix = "write how many sequences an instance may hold"
        report.fault((_BLOCK, "oldest", "max_candidate_sequences"), f"max_candidate_sequences is negative; {fix}")
    check_preferred_sizes(oldest, (_BLOCK, "oldest"), max_batch_size, report, final)


def _check_control_inputs(batcher: Any, report: Report) -> None:
    kinds = set()
    for index, entry in enumerate(batcher.control_input):
        path: FieldPath = (_BLOCK, "control_input", index)
        subject = f"control_input {quote(entry.name)}"
        if len(entry.control) > 1:
            report.fault((*path, "control"), f"{subject} has {len(entry.control)} controls; give each input one")
        if len(entry.control) != 1:
            continue
        control, path = entry.control[0], (*path, "control", 0)
        kind = control.Kind.Name(control.kind)
        if kind in kinds:
            report.fault((*path, "kind"), f"{subject} is a second {kind}; keep one")
        kinds.add(kind)
        given = [field for field in FALSE_TRUE_TYPES if getattr(control, field)]
        if control.kind == control.CONTROL_SEQUENCE_CORRID:
            if given:
                report.fault((*path, given[0]), f"{subject} carries the sequence's id; remove {given[0]}")
            elif type_name(control) not in _ID_TYPES:
                fix = f"set its data_type to one of {', '.join(_ID_TYPES)}"
                report.fault((*path, "data_type"), f"{subject} carries the sequence's id; {fix}")
        elif len(given) != 1:
            report.fault(path, f"{subject} needs exactly one of {', '.join(FALSE_TRUE_TYPES)}, such as [0, 1]")
        elif len(getattr(control, given[0])) != 2:
            report.fault((*path, given[0]), f"{given[0]} of {subject} needs 2 values: for false, then for true")


def _check_state(state: Any, batched: bool, model_path: Path, path: FieldPath, report: Report) -> None:
    subject = f"state {quote(state.input_name)}"
    if not state.data_type:
        report.fault((*path, "data_type"), f"{subject} has no data_type; add one, such as data_type: TYPE_FP32")
    elif any(size < -1 for size in state.dims):  # unlike an input, a state may be a scalar, or empty
        fix = "write -1 where a size varies"
        report.fault((*path, "dims"), f"{subject} has dims {list(state.dims)}; {fix}")
    elif problem := rank_problem(state.dims, batched):
        report.fault((*path, "dims"), f"{subject} {problem}")
    elif len(state.initial_state) > 1:
        report.fault((*path, "initial_state", 1), f"{subject} has more than one initial_state; keep one")
    elif state.initial_state:
        _check_initial_state(state, model_path, (*path, "initial_state", 0), report)


def _check_initial_state(state: Any, model_path: Path, path: FieldPath, report: Report) -> None:
    initial = state.initial_state[0]
    subject = f"the initial_state of {quote(state.input_name)}"
    if initial.data_type != state.data_type:
        report.fault((*path, "data_type"), f"{subject} differs from it in type; write data_type: {type_name(state)}")
    elif min(initial.dims, default=0) < 0 or not fits(initial.dims, state.dims):
        report.fault((*path, "dims"), f"{subject} has dims {list(initial.dims)}; {fixed_dims_hint(state.dims)}")
    elif not initial.WhichOneof("state_data"):
        report.fault(path, f"{subject} has no data; add zero_data: true or data_file")
    elif initial.HasField("data_file"):
        spec = TensorSpec(state.input_name, BY_CONFIG_NAME[type_name(state)], tuple(initial.dims))
        file = report.file_inside(model_path / _STATE_FOLDER, initial.data_file, (*path, "data_file"))
        if file and (problem := _state_file_problem(file, spec)):
            report.fault((*path, "data_file"), problem)


def _state_file_problem(file: Path, spec: TensorSpec) -> str | None:
    """Returns why an initial state's file cannot be read as `spec`, or None if it can."""
    if not os.path.isfile(file):
        return f"the initial state's file {file} does not exist; put the state there, as raw bytes"
    try:
        if spec.datatype is BYTES:
            unpack_strings(file.read_bytes(), spec)
        elif (actual := file.stat().st_size) < (size := spec.datatype.size * spec.element_count):
            fix = "write it as raw bytes, such as with NumPy's tofile()"
            return f"{file} has {actual} bytes, but {spec} takes {size}; {fix}"
    except ServingError as error:
        return f"{file} does not hold {error.message}"
    except OSError as error:
        return f"cannot read {file}: {error.strerror}"
    return None


def _check_names_are_unique(config: ConfigMessage, report: Report) -> None:
    # A state's output may be a declared output as well: that is how a client gets to see it.
    declared = {("input", tensor.name) for tensor in config.input}
    taken = set()
    for tensor in sequence_tensors(config):
        if not tensor.name:
            report.fault(tensor.path, f'this {tensor.path[1]} has no {tensor.path[-1]}; add {tensor.path[-1]}: "NAME"')
        elif (tensor.kind, tensor.name) in taken:
            problem = f"{tensor.kind} {quote(tensor.name)} belongs to this {tensor.path[1]}, and is declared elsewhere"
            report.fault(tensor.path, f"{problem} in {_BLOCK} as well; give each a name of its own")
        elif (tensor.kind, tensor.name) in declared:
            problem = f"the server supplies {quote(tensor.name)} for this {tensor.path[1]}, in place of a client's"
            report.warn(tensor.path, f"{problem}; remove it from input, so that clients need not send it")
        taken.add((tensor.kind, tensor.name))
