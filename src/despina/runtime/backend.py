"""What a worker asks of a backend."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy import ndarray

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.datatypes import DataType
from despina.core.errors import ServingError
from despina.core.requests import Buffers, Scalar
from despina.core.tensors import NUMPY_TYPES, Array, TensorSpec, object_array, unpack_strings
from despina.core.wire import WorkHeader

Config = dict[str, Any]  # in Triton's JSON form


@dataclass(frozen=True)
class ModelSource:
    """The model version that a worker hosts."""

    name: str
    version: int
    directory: Path  # the model's, above its versions
    file: Path
    config: Config  # not yet auto-completed, on the first load
    settings: Mapping[str, str]  # from --backend-config
    cpus: int  # this worker's share
    instance_count: int  # in this worker
    inspect: bool = False  # whether this worker is to tell what the file says about the config
    auto_complete: bool = True
    in_group: bool = False  # it shares its worker with other models
    is_newest: bool = True  # of its model's versions


@dataclass(frozen=True)
class InstanceSpec:
    name: str
    kind: str  # CPU, GPU or MODEL
    device_id: int
    passive: bool  # loaded, but given no requests


Work = tuple[WorkHeader, bytes, Buffers]  # one request: its header, its id and its inputs
Output = tuple[str, DataType, Array]
Answer = tuple[Iterable[Output], Mapping[str, Scalar] | None]  # outputs, and the response's parameters
Outcome = Answer | ServingError


class Batch:
    """Requests that run together. The backend marks when the model itself starts and ends."""

    __slots__ = ("ended_ns", "is_cancelled", "requests", "started_ns")

    def __init__(self, requests: list[Work], is_cancelled: Callable[[int], bool]) -> None:
        self.requests = requests
        self.is_cancelled = is_cancelled  # takes a position in `requests`
        self.started_ns = self.ended_ns = 0

    def model_starts(self) -> None:
        self.started_ns = self.started_ns or time.monotonic_ns()

    def model_ends(self) -> None:
        self.ended_ns = time.monotonic_ns()


class Instance(Protocol):
    """Made, used and closed on one thread."""

    def execute(self, batch: Batch) -> Sequence[Outcome]:
        """One outcome a request, in order. An exception fails them all."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Made from a ModelSource, once in each worker."""

    def inspect(self, auto_complete: bool) -> dict[str, Any]:
        """What the model's file says about its config."""

    def create_instance(self, config: Config, spec: InstanceSpec) -> Instance: ...


def parameters_of(config: Config) -> dict[str, str]:
    return {key: value["string_value"] for key, value in config.get("parameters", {}).items()}


def to_array(spec: TensorSpec, buffer: Buffer) -> Array:
    """An input as a writable, aligned array. A large one stays where it is, in the arena."""
    _, datatype, shape = spec
    if datatype is datatypes.BYTES:
        return object_array(unpack_strings(buffer, spec), shape)
    if type(buffer) is bytes:
        return ndarray(shape, NUMPY_TYPES[datatype], bytearray(buffer))
    # frombuffer keeps the view, and so the block; the ndarray constructor would keep only what the view is of.
    array = np.frombuffer(buffer, NUMPY_TYPES[datatype]).reshape(shape)
    return array if array.flags.aligned else array.copy()
