"""Runs a graph in a TensorFlow session, through callables: they skip the Python work of `Session.run`."""

import contextlib
import functools
import importlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from despina.backend import BackendError, InvalidInput
from despina.runtime.backends.tensorflow.options import INIT_OPS_FILE
from despina.runtime.backends.tensorflow.tensors import Ports
from despina.runtime.backends.tensorflow.variables import VariableAccess

# TensorFlow optimizes the graph anew for each choice of inputs and outputs, and keeps the result.
_MAX_OUTPUT_CHOICES = 8  # later ones compute all outputs
_MAX_CALLABLES = 32
_CALLER_THREAD = -1
_NODE = re.compile(r"\[\[\{\{(node [^}]*)\}\}\]\]")
_FUNCTION = re.compile(r"\{\{function_node [^}]*\}\}")


@dataclass(frozen=True)
class LoadedGraph:
    """What a session is made from."""

    graph: Any
    config: Any  # a ConfigProto
    setup: Sequence[tuple[str, dict[str, bytes]]]
    inputs: Ports
    outputs: Ports  # those that are served, none of which is also an input
    variables: VariableAccess | None  # those that are put back before each run
    has_state: bool


class GraphSession:
    """One session, with its own copy of the variables. Several threads may `run` it at once."""

    def __init__(self, tf: Any, loaded: LoadedGraph) -> None:
        self._tf, self._loaded = tf, loaded
        self._session = tf.compat.v1.Session(graph=loaded.graph, config=loaded.config)
        self.close = self._session.close
        for name, feeds in loaded.setup:
            self._session.run(name, feeds)
        self._bfloat16 = tf.bfloat16.as_numpy_dtype
        self._scalars = {name for name, port in loaded.inputs.items() if _is_scalar(port.info.shape, port.tensor)}
        self._bfloat16_inputs = {name for name, port in loaded.inputs.items() if port.info.datatype == "BF16"}
        # A variable may keep the memory that it was assigned, and later requests reuse an input's.
        self._converted = set(loaded.inputs) if loaded.has_state else self._scalars | self._bfloat16_inputs
        self._all_outputs = tuple(sorted(loaded.outputs))
        self._output_choices = {self._all_outputs}
        self._callable_for = functools.lru_cache(_MAX_CALLABLES)(self._make_model_callable)
        if variables := loaded.variables:
            self._get_variables = self._make_callable([], variables.reads)
            self._set_variables = self._make_callable(variables.values, [], variables.writes)
            self._initial_state = self._read_state()

    @property
    def has_gpu(self) -> bool:
        return any(device.device_type == "GPU" for device in self._session.list_devices())

    def prepare(self, inputs: Sequence[str]) -> None:
        """Optimizes the graph for requests that have these inputs and want all outputs."""
        self._callable_for(tuple(sorted(inputs)), self._all_outputs)

    def run(self, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        for name in self._converted & inputs.keys():
            inputs[name] = self._convert_input(name, inputs[name])
        fed, fetched = tuple(sorted(inputs)), tuple(wanted)
        if fetched not in self._output_choices:
            if fetched and len(self._output_choices) < _MAX_OUTPUT_CHOICES:
                self._output_choices.add(fetched)
            else:
                fetched = self._all_outputs
        with self._translated_errors():
            results = self._callable_for(fed, fetched)(*[inputs[name] for name in fed])
        arrays = zip(fetched, map(_to_array, results), strict=True)
        return {name: array.view(np.uint16) if array.dtype == self._bfloat16 else array for name, array in arrays}

    def run_from_initial_state(self, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        self._write_state(self._initial_state)
        return self.run(inputs, wanted)

    def run_step(self, inputs: dict[str, Any], wanted: Sequence[str], state: Any) -> tuple[dict[str, Any], Any]:
        """Runs one request of a sequence from its `state` (None at the start). Returns the outputs and new state."""
        self._write_state(state or self._initial_state)
        # The write may hang on an output that this request does not want.
        return self.run(inputs, self._all_outputs), self._read_state()

    def _read_state(self) -> list[Any]:
        """Returns copies of the variables' values, since TensorFlow shares their memory and writes to it in place."""
        with self._translated_errors():
            return [_to_array(each).copy() for each in self._get_variables()]

    def _write_state(self, state: list[Any]) -> None:
        self._set_variables(*[each.copy() for each in state])

    def _convert_input(self, name: str, array: Any) -> Any:
        if name in self._scalars:
            if array.size != 1:  # a batch that fails here is run again in parts
                raise InvalidInput(f"input '{name}' is a scalar in the model, but got {array.size} values; send one")
            array = array.reshape(())
        if name in self._bfloat16_inputs:
            array = array.view(self._bfloat16)
        return array.copy() if self._loaded.has_state else array

    def _make_model_callable(self, fed: tuple[str, ...], fetched: tuple[str, ...]) -> Any:
        feeds = [self._loaded.inputs[name].tensor.name for name in fed]
        return self._make_callable(feeds, [self._loaded.outputs[name].tensor.name for name in fetched])

    def _make_callable(self, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str] = ()) -> Any:
        messages = importlib.import_module("tensorflow.core.protobuf.config_pb2")
        options = messages.CallableOptions(feed=feeds, fetch=fetches, target=targets)
        if self._loaded.config.inter_op_parallelism_threads == 1:
            options.run_options.inter_op_thread_pool = _CALLER_THREAD
        return self._session._make_callable_from_options(options)  # `make_callable` with feeds is only `run`

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        errors = self._tf.errors
        try:
            yield
        except (errors.InvalidArgumentError, errors.OutOfRangeError) as error:
            raise InvalidInput(f"in TensorFlow: {summarize_error(error)}") from None
        except errors.FailedPreconditionError as error:
            fix = f"if the graph has an initializer to run at load, name it by the parameter '{INIT_OPS_FILE}'"
            raise BackendError(f"in TensorFlow: {summarize_error(error)}; {fix}") from None
        except errors.OpError as error:
            raise BackendError(f"in TensorFlow: {summarize_error(error)}") from None
        except UnicodeDecodeError as error:  # TensorFlow's message quotes an input that is not UTF-8
            message = bytes(error.object).decode(errors="backslashreplace")
            raise InvalidInput(f"in TensorFlow: {summarize_error(message)}") from None


def summarize_error(error: Any) -> str:
    """Returns an error's text on one line, without TensorFlow's markup or the stack that built the graph."""
    text = str(getattr(error, "message", error))
    if text.startswith("Graph execution error"):  # the stack comes first
        text = "\n".join(line for line in text.splitlines()[1:] if not line.startswith(("  ", "Detected at", "Node:")))
    text = _NODE.sub(r"(at \1)", _FUNCTION.sub("", text.partition("Original stack trace")[0]))
    return " ".join(text.split())


def _is_scalar(shape: Sequence[int] | None, tensor: Any) -> bool:
    """Returns whether an input is a scalar. One of unknown rank is if it picks a branch, as `phase_train` does."""
    if shape is not None or tensor is None:
        return tensor is not None and not shape
    return tensor.shape.rank == 0 or any(op.type == "Switch" and op.inputs[1] is tensor for op in tensor.consumers())


def _to_array(value: Any) -> Any:
    """Returns a fetched value as an array. A scalar comes as a NumPy number, or as `bytes`."""
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)
