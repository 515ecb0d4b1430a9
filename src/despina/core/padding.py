"""What the parameters pad_inputs, trim_outputs, pad_to and pad_batch_to ask for, for the server and workers alike."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from despina.core import datatypes
from despina.core.config import ModelConfig, TensorConfig
from despina.core.errors import listing, quote, suggestion
from despina.core.parameters import PAD_BATCH_TO, PAD_INPUTS, PAD_TO, SWITCHES, TRIM_OUTPUTS, parse_count
from despina.core.tensors import NUMPY_TYPES, Array, Shape, float32_to_bfloat16, object_array

# The names that a model's file gives to the sizes of its inputs' or its outputs' axes, "" where it has none.
SizeNames = Mapping[str, Sequence[str]]
InputAxis = tuple[str, int]

_LARGEST_SIZE = 2**31 - 1
_SEPARATOR = re.compile(r"\s*,\s*")


class PaddingError(ValueError):
    """A parameter's value is wrong. The message names the cause and the fix."""

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(problem)
        self.parameter = parameter


class PaddedInput(NamedTuple):
    value: Array  # one element
    axes: tuple[int, ...]  # those whose size varies, counted with the batch's


class Padding(NamedTuple):
    """A model's padded inputs, and the sizes that their axes and its batches are rounded up to."""

    inputs: Mapping[str, PaddedInput]
    lengths: tuple[int, ...]  # ascending, like `batch_sizes`
    batch_sizes: tuple[int, ...]

    @staticmethod
    def from_config(config: ModelConfig) -> "Padding | None":
        """Returns None for a model without padding. Raises PaddingError."""
        inputs = {tensor.name: tensor for tensor in config.input}
        padded = {}
        for name, text in _entries(config, PAD_INPUTS, inputs, "input"):
            if not (axes := variable_axes(inputs[name], config)):
                problem = f"input {quote(name)} has no size that varies, so there is nothing to pad"
                raise PaddingError(PAD_INPUTS, f"{problem}; write -1 in its dims, or take it out of {PAD_INPUTS}")
            padded[name] = PaddedInput(_parse_value(inputs[name], text), axes)
        if not padded and config.parameters.get(PAD_INPUTS, "").strip():
            raise PaddingError(PAD_INPUTS, f'{PAD_INPUTS} names no input; write NAME:VALUE, as in "input_ids:0"')
        padding = Padding(padded, _sizes(config, PAD_TO), _sizes(config, PAD_BATCH_TO))
        return padding if any(padding) else None

    def axes_by_size_name(self, size_names: SizeNames) -> dict[str, list[InputAxis]]:
        """Returns the padded axes under the names that the model's file gives their sizes."""
        found: dict[str, list[InputAxis]] = {}
        for name, each in self.inputs.items():
            for axis in each.axes:
                if size := dict(enumerate(size_names.get(name, ()))).get(axis):
                    found.setdefault(size, []).append((name, axis))
        return found

    def rounded_sizes(self, name: str, shape: Shape) -> Shape:
        """Returns the sizes of a padded input's variable axes, rounded up as `pad_to` says."""
        return tuple(round_up(shape[axis], self.lengths) for axis in self.inputs[name].axes)


class Trimming(NamedTuple):
    """Which axes of an output are padded, each with the inputs' axes that may have the request's own length."""

    sources: Mapping[int, Sequence[InputAxis]]
    takes_first: bool = False  # of an axis's sources, the first that a request has decides; if not, all must agree
    doubtful: Sequence[int] = ()  # axes whose sizes the file names differently from the padded ones, or not at all


def round_up(size: int, sizes: Sequence[int]) -> int:
    """Returns the first of the ascending `sizes` that holds `size`, or `size` itself if none does."""
    return next((each for each in sizes if each >= size), size)


def variable_axes(tensor: TensorConfig, config: ModelConfig) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(tensor.model_dims, bool(config.max_batch_size)) if size < 0)


def plan_trimming(config: ModelConfig, padding: Padding, inputs: SizeNames, outputs: SizeNames) -> dict[str, Trimming]:
    """Returns how outputs are cut back: as `trim_outputs` says, and as the file's names for their sizes do.

    Raises PaddingError if neither says anything about an output whose size varies.
    """
    declared = {tensor.name: tensor for tensor in config.output}
    listed = dict(_entries(config, TRIM_OUTPUTS, declared, "output"))
    by_size_name = padding.axes_by_size_name(inputs)
    unpadded_names = {size for names in inputs.values() for size in names} - by_size_name.keys()
    plan = {}
    for name, tensor in declared.items() if padding.inputs else ():
        axes, size_names = variable_axes(tensor, config), dict(enumerate(outputs.get(name, ())))
        told = {axis: by_size_name[size] for axis in axes if (size := size_names.get(axis)) and size in by_size_name}
        doubtful = [axis for axis in axes if not size_names.get(axis) or size_names[axis] not in unpadded_names]
        doubtful = [axis for axis in doubtful if axis not in told and TRIM_OUTPUTS not in config.parameters]
        if name in listed and (listed[name] or not told):
            plan[name] = Trimming(_pair_axes(name, axes, listed[name], padding), takes_first=True)
        elif not told and not all(size_names.get(axis) for axis in doubtful):
            problem = f"output {quote(name)} has a size that varies, and the model does not say if it is padded"
            raise PaddingError(PAD_INPUTS, f"{problem}; {trim_advice(name, Trimming({}))}")
        elif told or doubtful:
            plan[name] = Trimming(told, doubtful=doubtful)
    return plan


def trim_advice(output: str, trimming: Trimming) -> str:
    """Says how to settle an output's doubtful axes. If the file tells of others, a bare name would cut only those."""
    entry = next((f"{output}:{sources[0][0]}" for sources in trimming.sources.values()), output)
    return f'to cut it back, set the parameter {TRIM_OUTPUTS} to "{entry}", and to cut only what the file names, to ""'


def _pair_axes(output: str, axes: Sequence[int], named: str | None, padding: Padding) -> dict[int, list[InputAxis]]:
    """Pairs an output's variable axes with those of an input: all with its only one, or else in order.

    If no input is named, that is the first, and the others that fit stand in for it, since it may be optional.
    """
    source = named or next(iter(padding.inputs))
    if source not in padding.inputs:
        problem = f"output {quote(output)} is to be cut to the length of {quote(source)}, which is not padded"
        raise PaddingError(TRIM_OUTPUTS, f"{problem}; choose from {listing(padding.inputs)}")
    theirs = padding.inputs[source].axes
    if not axes or len(theirs) not in (1, len(axes)):
        problem = f"output {quote(output)} has {len(axes)} sizes that vary, and input {quote(source)} has {len(theirs)}"
        raise PaddingError(TRIM_OUTPUTS, f"{problem}; write -1 in its dims for each padded one, and for no other")
    fitting = {name: each.axes for name, each in padding.inputs.items() if len(each.axes) in (1, len(axes))}
    sources = {source: theirs} if named else fitting
    return {axis: [(name, its[at % len(its)]) for name, its in sources.items()] for at, axis in enumerate(axes)}


def _entries(config: ModelConfig, key: str, tensors: Mapping[str, object], role: str) -> list[tuple[str, str | None]]:
    """Returns the tensors' names in a list of NAME or NAME:TEXT, with their texts. A name may have a colon itself."""
    entries: dict[str, str | None] = {}
    for entry in filter(None, _SEPARATOR.split(config.parameters.get(key, "").strip())):
        splits = [(entry[: colon.start()].strip(), entry[colon.end() :].strip()) for colon in re.finditer(":", entry)]
        name, text = next((each for each in [(entry, None), *splits[::-1]] if each[0] in tensors), (None, None))
        if name is None:
            meant = splits[-1][0] if splits else entry
            fix = f"choose from {listing(tensors)}{suggestion(meant, tensors)}"
            raise PaddingError(key, f"{key} names {quote(meant)}, which is no {role} of the model; {fix}")
        if name in entries:
            raise PaddingError(key, f"{key} names {quote(name)} twice; keep one")
        entries[name] = text
    return list(entries.items())


def _sizes(config: ModelConfig, key: str) -> tuple[int, ...]:
    text = config.parameters.get(key, "")
    try:
        return tuple(
            sorted({parse_count(each, _LARGEST_SIZE) for each in text.strip(" []").split(",") if each.strip()})
        )
    except ValueError:
        raise PaddingError(key, f'{key} is {quote(text)}; write whole numbers from 1 up, such as "8,16,32"') from None


def _parse_value(tensor: TensorConfig, text: str | None) -> Array:
    """Returns the value that an input is padded with, if its type can hold that."""
    datatype = datatypes.BY_CONFIG_NAME[tensor.data_type]
    dtype = NUMPY_TYPES[datatype]
    if text is None:
        problem = f"{PAD_INPUTS} gives no value for {quote(tensor.name)}"
        raise PaddingError(PAD_INPUTS, f'{problem}; write it after a colon, as in "{tensor.name}:0"')
    if datatype is datatypes.BYTES:
        return object_array([text.encode()], ())
    try:
        if datatype is datatypes.BOOL:
            return np.array(SWITCHES[text.lower()])
        if datatype is datatypes.BF16 or dtype.kind == "f":
            floats = np.finfo(np.float32 if datatype is datatypes.BF16 else dtype)
            if math.isfinite(number := float(text)) and abs(number) > float(floats.max):
                raise ValueError
            value = np.array(number, floats.dtype)
            return float32_to_bfloat16(value.reshape(1)).reshape(()) if datatype is datatypes.BF16 else value
        if not np.iinfo(dtype).min <= int(text) <= np.iinfo(dtype).max:
            raise ValueError
        return np.array(int(text), dtype)
    except (KeyError, ValueError):
        problem = f"{PAD_INPUTS} pads {quote(tensor.name)} with {quote(text)}, which is no value of {tensor.data_type}"
        raise PaddingError(PAD_INPUTS, f"{problem}; write one, such as 0") from None
