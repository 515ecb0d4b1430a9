"""Maps a config's inputs to a model's arguments, and its outputs to the model's results, by name, index or order."""

import re
from collections.abc import Mapping, Sequence

from despina.backend import BackendError, Description, TensorInfo
from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import listing, quote, suggestion
from despina.core.log import logger
from despina.runtime.backends.pytorch.program import STRINGS, TENSOR, TENSORS, Argument, Program, ValueInfo
from despina.runtime.backends.pytorch.trees import Leaf, leaves

_PATH = re.compile(r"(ARGS|KWARGS|RESULT)(\[.*\])|RESULT")
_STRING = datatypes.BYTES.config_name
_RESULT_KINDS, _ARGUMENT_KINDS = (TENSOR, STRINGS), (TENSOR, TENSORS, STRINGS)


def input_types(config: ModelConfig) -> dict[str, str | None]:
    """Returns the config type of every input, control and state that the model gets, in order. A flag has None."""
    controls = [(entry.name, entry.control[0]) for entry in config.control_inputs if entry.control]
    return {
        **{tensor.name: tensor.data_type for tensor in config.input},
        **{name: entry.data_type for entry in config.batch_input for name in entry.target_name},
        **{name: each.data_type if each.kind.endswith("CORRID") else None for name, each in controls},
        **{state.input_name: state.data_type for state in config.states},
    }


def bind_inputs(config: ModelConfig, arguments: Sequence[Argument] | None) -> dict[str, int]:
    """Returns each input's position among the model's `arguments`, which are None if the model does not list them."""
    names = list(input_types(config))
    declared = names[: len(config.input)]
    known = {name: at for at, argument in enumerate(arguments or ()) for name in argument.names}
    by_name = all(_unquote_path(name) in known for name in declared)
    by_index = not by_name and all(_index_in_name(name) is not None for name in declared)
    # Triton's model.py runtime goes by the config's order, whatever the names are.
    in_order = {*declared} if config.runtime == "model.py" or not (by_name or by_index) else set()
    positions = {}
    for order, name in enumerate(names):
        named, index = known.get(_unquote_path(name)), _index_in_name(name)
        if named is None and name.startswith(("ARGS[", "KWARGS[")) and "INPUT__0" in known:
            raise BackendError(f"the model has no input {quote(name)}; choose from {listing(known)}")
        choices = (order,) if name in in_order else (named, index, order) if by_name else (index, named, order)
        positions[name] = next(choice for choice in choices if choice is not None)
    return positions


def check_inputs(config: ModelConfig, arguments: Sequence[Argument] | None, positions: Mapping[str, int]) -> None:
    """Refuses a config whose inputs, at `positions`, do not fit the model's arguments in number or type."""
    taken: dict[int, str] = {}
    for name, at in positions.items():
        if taken.setdefault(at, name) != name:
            raise BackendError(f"the inputs {listing([taken[at], name])} are both argument {at}; rename one")
    if arguments is None:
        if max(taken, default=0) > 1000:
            raise BackendError(f"input {quote(taken[max(taken)])} has too high an index; count from 0")
        return
    takes = f"the model takes {listing(argument.names[0] for argument in arguments)}"
    optional, types = {tensor.name for tensor in config.input if tensor.optional}, input_types(config)
    for name, at in positions.items():
        if at >= len(arguments):
            raise BackendError(f"input {quote(name)} would be argument {at}, but {takes}; rename or remove it")
        argument = arguments[at]
        subject, kind = f"input {quote(name)} is the argument {quote(argument.names[0])}", argument.value.kind
        _check_kind(subject, kind, types[name], _ARGUMENT_KINDS)
        if name in optional and argument.required:
            raise BackendError(f"{subject}, which has no default; remove optional, or give it one")
    for at, argument in enumerate(arguments):
        if argument.required and at not in taken:
            _check_kind(
                f"the argument {quote(argument.names[0])} has no default", argument.value.kind, "", _ARGUMENT_KINDS
            )
            raise BackendError(f"{takes}, but the config has no input for {quote(argument.names[0])}; add one")


def warn_of_crossed_names(config: ModelConfig, arguments: Sequence[Argument]) -> None:
    """Warns of an input that is named after one argument but passed as another, as when one name is misspelled."""
    for name, at in bind_inputs(config, arguments).items():
        if at < len(arguments) and any(name in each.names for each in arguments if each is not arguments[at]):
            problem = f"input {quote(name)} is passed as the argument {quote(arguments[at].names[0])}"
            logger.warning("%s, not as the one of its own name; name every input after its argument", problem)


class OutputMapping:
    """The mapping from a config's outputs to the leaves of a model's result."""

    def __init__(self, config: ModelConfig) -> None:
        listed = {tensor.name: tensor for tensor in config.output}
        states = {state.output_name: state.output for state in config.states if state.output_name not in listed}
        self.declared = listed | states
        by_index = config.runtime != "model.py" and all(_index_in_name(name) is not None for name in listed)
        self.are_keys = not any(_PATH.fullmatch(name) or _index_in_name(name) is not None for name in listed)
        self._positions = {
            name: order if (index := _index_in_name(name)) is None or (name in listed and not by_index) else index
            for order, name in enumerate(self.declared)
        }

    def find(self, name: str, found: Sequence[Leaf], is_pt2: bool = False) -> int:
        """Returns the position of an output among the `found` leaves: by path, dict key, `__N` index or order."""
        plain = _unquote_path(name)
        for matches in ([leaf.path == plain for leaf in found], [leaf.key == name for leaf in found]):
            if matches.count(True) == 1:
                return matches.index(True)
        index = _index_in_name(name)
        at = index if is_pt2 and index is not None else self._positions[name]
        # A misspelled key or path must not pass for a position.
        if at < len(found) and not plain.startswith("RESULT[") and (index is not None or found[at].key is None):
            return at
        names = [leaf.key or f"OUTPUT__{position}" for position, leaf in enumerate(found)]
        names = [leaf.path for leaf in found] if plain.startswith("RESULT[") else names
        raise BackendError(
            f"the model returns no output {quote(name)}; choose from {listing(names)}{suggestion(name, names)}"
        )

    def bind(self, program: Program) -> dict[str, int]:
        """Returns every output's position, and checks its type, for a program whose result is known before a run."""
        found = list(leaves(program.result))
        positions = {name: self.find(name, found, program.is_flat) for name in self.declared}
        for name, at in positions.items():
            subject = f"output {quote(name)} is the result {found[at].path}"
            _check_kind(subject, found[at].value.kind, self.declared[name].data_type)
        return positions


def describe_program(program: Program, config: ModelConfig) -> Description | None:
    """Returns the inputs and outputs of a .pt2 file under the config's names, or None if the file does not tell."""
    if not (program.is_flat and program.arguments):
        return None
    positions = bind_inputs(config, program.arguments)
    if config.input:
        check_inputs(config, program.arguments, positions)
    names = {at: name for name, at in positions.items()}
    inputs = [_tensor_info(names.get(at, each.names[0]), each.value) for at, each in enumerate(program.arguments)]
    outputs, values = OutputMapping(config), [leaf.value for leaf in leaves(program.result)]
    bound = outputs.bind(program)
    results = [_tensor_info(name, values[at], outputs.declared[name].data_type) for name, at in bound.items()]
    if not config.output:
        results += [_tensor_info(f"OUTPUT__{at}", value) for at, value in enumerate(values) if at not in bound.values()]
    if not all(each.datatype for each in inputs + results):
        return None
    return Description(inputs, results, program.max_batch_size)


def find_batch_rows(program: Program, config: ModelConfig) -> dict[str, bool | None]:
    """Returns for each output, by its served name, whether it has one row for each row of the batch, if known."""
    types, positions = input_types(config), bind_inputs(config, program.arguments)
    masks = {at for name, at in positions.items() if types[name] in ("TYPE_BOOL", "TYPE_UINT8")}
    outputs = OutputMapping(config)
    if not program.is_flat:
        return dict.fromkeys(outputs.declared, program.has_batch_rows(None, masks))
    unnamed = {f"OUTPUT__{at}": at for at, _ in enumerate(leaves(program.result))}
    return {name: program.has_batch_rows(at, masks) for name, at in (unnamed | outputs.bind(program)).items()}


def _tensor_info(name: str, value: ValueInfo, config_type: str = "") -> TensorInfo:
    declared = datatypes.BY_CONFIG_NAME.get(config_type)
    datatype = value.datatype or (declared.name if declared else "") if value.kind == TENSOR else value.kind
    return TensorInfo(name, datatype, value.shape)


def _check_kind(subject: str, kind: str, config_type: str | None, served: Sequence[str] = _RESULT_KINDS) -> None:
    """Refuses an argument or result that is neither a tensor nor strings, or that is not what the config says."""
    if kind not in served:
        raise BackendError(f"{subject}, and its type is {kind}; make it a {' or a '.join(served)}")
    if config_type != "" and (kind == STRINGS) != (config_type == _STRING):
        fix = f"write data_type: {_STRING}" if kind == STRINGS else f"give it a numeric type, or make it a {STRINGS}"
        raise BackendError(f"{subject}, and its type is {kind}; {fix}")


def _index_in_name(name: str) -> int | None:
    """Returns the N of a name such as `INPUT__N`, or None."""
    digits = name.partition("__")[2]
    return int(digits) if re.fullmatch("[0-9]{1,9}", digits) else None


def _unquote_path(name: str) -> str:
    """Drops the quotes from a path's keys, so that `RESULT["boxes"]` becomes `RESULT[boxes]`."""
    return re.sub(r"""\[(["'])(.*?)\1\]""", r"[\2]", name) if _PATH.fullmatch(name) else name
