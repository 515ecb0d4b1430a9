"""The interface for backends. docs/how-to/writing-a-backend.md shows how to write one, and how Despina finds it.

A backend is imported only by the workers of its models. It sees whole batches, as arrays by name.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.core import config as _config
from despina.core import parameters as _parameters

__all__ = ["Backend", "BackendError", "Description", "Instance", "InvalidInput", "Model", "Run", "Step", "TensorInfo"]


class BackendError(Exception):
    """A backend's failure that is reported by its message alone, without a traceback in the log."""


class InvalidInput(BackendError):
    """A failure for which the request is at fault. Its client gets a 400."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """One version of a model, on one device."""

    name: str
    version: int
    path: Path  # the file that default_model_filename names, or else the version's folder
    directory: Path  # the model's own, above its versions
    config: Mapping[str, Any]  # as GET /v2/models/NAME/config has it, but not yet auto-completed
    settings: Mapping[str, str]  # from --backend-config
    cpus: int  # for all of its instances in this process together
    instance_count: int  # in this process, each with a thread of its own
    kind: str = "CPU"  # or "GPU", or "MODEL" if it is to choose for itself
    gpu: int | None = None  # with "GPU", the CUDA device's number in this process
    gpu_is_optional: bool = False  # nothing demands the GPU, so a backend that cannot use it may run on the CPU

    @functools.cached_property
    def typed_config(self) -> _config.ModelConfig:
        """`config` in the typed form that the built-in backends read. It is not part of the stable interface."""
        return _config.ModelConfig.from_json(self.config)

    @property
    def parameters(self) -> dict[str, str]:
        """The config's `parameters`, without those that are meant for the server."""
        given = self.typed_config.parameters
        return {key: value for key, value in given.items() if key not in _parameters.SERVER_PARAMETERS}


@dataclass(frozen=True, kw_only=True)
class Instance:
    """One instance of a model, as `Backend.create_instance` receives it."""

    name: str
    config: Mapping[str, Any]  # the model's, complete
    group: Mapping[str, Any]  # its entry in instance_group

    @functools.cached_property
    def typed_config(self) -> _config.ModelConfig:
        """The complete `config` in the typed form that the built-in backends read. It is not a stable interface."""
        return _config.ModelConfig.from_json(self.config)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output, as a model's file declares it."""

    name: str
    datatype: str  # as on the wire, such as "FP32" or "BYTES". Any other text marks a value that cannot be served.
    shape: Sequence[int] | None  # whole, with -1 for a size that varies; None if even the rank is unknown
    optional: bool = False
    size_names: Sequence[str] = ()  # for each axis, the file's name for its size, or "". Equal names are equal sizes.


@dataclass(frozen=True)
class Description:
    """What a model's file says about itself. The server completes the config from it, and checks it against it."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    max_batch_size: int | None = None  # the most that the file allows; 0 if its first dimension is no batch


# Runs one batch: takes the inputs, and the names of the outputs that are wanted.
#
# Inputs are NumPy arrays, which must not be written to. BYTES are object arrays of `bytes`, and BF16 is its bits as
# uint16. An output is such an array, or anything with `__dlpack__`, on a GPU too. If a batch raises, its halves are
# run again, so that only the request at fault fails.
Run = Callable[[dict[str, Any], Sequence[str]], Mapping[str, Any]]

# Runs one request of a sequence. It also takes the state that the sequence's last request left, or None at its start,
# and returns the outputs and the next state. It must not change the state that it was given.
Step = Callable[[dict[str, Any], Sequence[str], Any], tuple[Mapping[str, Any], Any]]


class Backend(abc.ABC):
    """The base class of backends. Each worker makes one, which loads the weights for its instances to share."""

    takes_gpu_inputs: bool = False  # within a worker group, an input may then be a DLPack object in GPU memory
    takes_only_utf8: bool = False  # if so, a sequence's request with other BYTES is taken out of its batch and fails
    # Set these two to False if they do not apply: that saves copies, and lets a bad request fail alone.
    reuses_outputs: bool = True  # an output may be memory that the backend, or an input, still uses
    keeps_state: bool = True  # from run to run, so a batch of sequences that fails is not run again in halves

    def __init__(self, model: Model) -> None:
        self.model = model

    def describe(self) -> Description | None:
        """Returns the inputs and outputs that the model's file declares. With None, the config must declare them."""
        return None

    def has_batch_rows(self, output: str) -> bool | None:
        """Returns whether the output has one row for each row of the batch. If not, each request is run alone.

        An output with the batch on a later axis as well, as in [batch, batch], does not count.
        With None, the config is believed and spot-checked. This is called at load, and before and after each batch.
        """
        return None

    @abc.abstractmethod
    def create_instance(self, instance: Instance) -> Run:
        """Returns the function that runs one instance's batches, one at a time. Called on the instance's thread."""

    def create_sequence_instance(self, instance: Instance) -> Step | None:
        """Returns a stateful model's step function. It replaces `create_instance` under sequence_batching."""
        return None

    def close(self) -> None:  # noqa: B027
        """Frees the backend's resources. Called when the last instance has stopped."""
