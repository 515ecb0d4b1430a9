"""A model's inputs and outputs, as clients see them and as the model does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from despina.core import datatypes
from despina.core.config import ModelConfig, TensorConfig
from despina.core.datatypes import ElementType
from despina.core.parameters import SPLIT_BATCHES
from despina.core.tensors import Shape


@dataclass(frozen=True)
class TensorSignature:
    """One input or output. Shapes include the batch dimension; -1 stands for any size."""

    name: str
    datatype: ElementType
    client_shape: Shape
    model_shape: Shape  # differs under `reshape`
    optional: bool
    ragged: bool


@dataclass(frozen=True)
class Signature:
    """The inputs, outputs and batch size of one model version, which requests are checked against."""

    model_name: str
    version: str
    max_batch_size: int
    inputs: Mapping[str, TensorSignature]
    outputs: Mapping[str, TensorSignature]
    splits: bool = False  # it takes more rows than max_batch_size, in parts

    @staticmethod
    def from_config(config: ModelConfig, version: int) -> "Signature":
        batch = (-1,) if config.max_batch_size else ()

        def describe(tensor: TensorConfig) -> TensorSignature:
            datatype = datatypes.BY_CONFIG_NAME[tensor.data_type]
            shapes = (*batch, *tensor.dims), (*batch, *tensor.model_dims)
            return TensorSignature(tensor.name, datatype, *shapes, tensor.optional, tensor.allow_ragged_batch)

        inputs, outputs = ({each.name: describe(each) for each in side} for side in (config.input, config.output))
        splits = config.switch(SPLIT_BATCHES, False)
        return Signature(config.name, str(version), config.max_batch_size, inputs, outputs, splits)


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Returns whether a shape matches a pattern in which -1 stands for any size."""
    return len(shape) == len(pattern) and all(pattern[axis] in (-1, shape[axis]) for axis in range(len(shape)))


def reshaped(shape: Shape, source: Shape, target: Shape) -> Shape | None:
    """Returns `target`, its variable sizes filled in order from those of `shape`. None if the element counts differ."""
    if source == target:
        return shape
    variable = (size for size, wanted in zip(shape, source, strict=False) if wanted == -1)
    result = tuple(next(variable, 1) if size == -1 else size for size in target)
    return result if math.prod(result) == math.prod(shape) else None
