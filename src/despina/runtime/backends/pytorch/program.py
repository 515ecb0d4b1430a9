"""The interface that the four kinds of PyTorch model implement, and the types of its attributes."""

import abc
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from despina.backend import BackendError, InvalidInput
from despina.runtime.backends.pytorch.writes import ModuleState

CPU = torch.device("cpu")

_TRACED_FRAME = re.compile(r"^\S.*\(\d+\): \S+$", re.MULTILINE)  # FILE(LINE): FUNCTION

TENSOR, TENSORS, STRINGS = "Tensor", "List[Tensor]", "List[str]"


@dataclass(frozen=True)
class ValueInfo:
    """The type and shape of an argument or a result, as far as the model's file tells them."""

    kind: str = TENSOR  # or TENSORS or STRINGS, or the name of a type that cannot be served
    datatype: str | None = None  # as on the wire
    shape: Sequence[int] | None = None


@dataclass(frozen=True)
class Argument:
    """One argument of a model's `forward`."""

    names: tuple[str, ...]  # all that a config may call it; messages use the first
    value: ValueInfo
    required: bool = True


class Program(abc.ABC):
    """A loaded PyTorch model. Its attributes tell the runner how to call it, and whether instances can share it.

    Each kind is made from the model, its options, and the `first` instance's program if this is a further copy.
    """

    arguments: Sequence[Argument] | None = None  # None if it takes whatever the config declares
    takes_dict = False  # its one argument holds all inputs, by name
    result: Any = None  # what it returns, with a ValueInfo for each leaf; None if only a run can tell
    returns_dict_list = False  # its result holds a List[Dict[str, Tensor]], as a detector's does
    selects_strings = True  # the size of a result may depend on what its strings say
    is_flat = False  # as a .pt2: `call` returns the list of the result's leaves
    max_batch_size: int | None = None
    device = CPU  # for its inputs
    writes = True  # it may change a tensor in place, or keep one
    stateful = False  # a run may change what the next one sees
    state: ModuleState | None = None  # what it changes, where that can be told

    @abc.abstractmethod
    def call(self, values: list[Any]) -> Any:
        """Runs the model on its arguments, in order. `values` has None for an argument that is left out."""

    def has_batch_rows(self, position: int | None, masks: set[int]) -> bool | None:
        """Returns whether the result's leaf at `position` has one row for each row of the batch, or None if unknown.

        `masks` are the positions of the arguments that are BOOL or UINT8 tensors.
        """
        return None

    def translate_error(self, error: Exception) -> BackendError:
        """Turns an exception from a run into the error for its client, without TorchScript's traceback."""
        text = str(error).strip()
        if "Traceback of TorchScript" in text:  # the cause follows the last excerpt of source, or a trace's frames
            lines = _TRACED_FRAME.split(text.rpartition("<--- HERE")[2])[-1].splitlines()
            text = " ".join(line for line in lines if line and not line[0].isspace()) or text
        kind = InvalidInput if "index out of range" in text or text.startswith("Guard failed") else BackendError
        return kind(f"in PyTorch: {text or type(error).__name__}")

    def close(self) -> None:  # noqa: B027
        """Releases what the end of the process would not, such as temporary files."""


def summarize_error(error: Exception) -> str:
    """Returns the start of an error's text, which may go on for pages, on one line."""
    return " ".join(str(error).split())[:600].rstrip(".") or type(error).__name__


def load_error(path: Path, error: Exception, fix: str) -> BackendError:
    return BackendError(f"PyTorch {torch.__version__} cannot load {path}: {summarize_error(error)}; {fix}")
