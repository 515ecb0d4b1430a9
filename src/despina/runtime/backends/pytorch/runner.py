"""Runs one PyTorch instance's batches. The paths for a GPU have not run on one."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from despina.backend import BackendError, InvalidInput
from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import quote
from despina.core.signature import fits
from despina.core.tensors import object_array
from despina.runtime.backends.pytorch import heap, io_mapping, lists
from despina.runtime.backends.pytorch.options import PyTorchOptions
from despina.runtime.backends.pytorch.program import TENSORS, Program
from despina.runtime.backends.pytorch.tensors import DTYPES, datatype_of, from_tensor, to_tensor
from despina.runtime.backends.pytorch.trees import leaves

_STRING, _BF16 = datatypes.BYTES.config_name, datatypes.BF16.config_name


class PyTorchRunner:
    """One instance: it converts a batch's arrays to arguments, calls the program, and converts its results back."""

    def __init__(
        self, program: Program, config: ModelConfig, options: PyTorchOptions, batch_rows: dict[str, bool | None]
    ) -> None:
        """`batch_rows` is the backend's. A run sets an output to False there if it must not be split among requests."""
        self._program, self._options, self._batch_rows = program, options, batch_rows
        self._batches = config.max_batch_size > 0
        self._types = io_mapping.input_types(config)
        self._list_inputs: dict[str, bool] = {}  # those that are a List[Tensor], and whether each is its only item
        if program.takes_dict:
            if strings := [name for name, kind in self._types.items() if kind == _STRING]:
                raise BackendError(f"input {quote(strings[0])} holds strings, but the model takes a Dict[str, Tensor]")
        else:
            self._positions = io_mapping.bind_inputs(config, program.arguments)
            io_mapping.check_inputs(config, program.arguments, self._positions)
            dims = {tensor.name: tensor.model_dims for tensor in config.input}
            for name, at in self._positions.items():
                if program.arguments and program.arguments[at].value.kind == TENSORS:
                    self._list_inputs[name] = lists.is_one_item(dims.get(name, ()), self._batches)
        self._outputs = io_mapping.OutputMapping(config)
        self._has_row_lists = bool(self._list_inputs) or (
            program.returns_dict_list and self._batches and self._outputs.are_keys
        )
        in_rows = [tensor for tensor in config.input if not tensor.allow_ragged_batch]
        self._row_inputs = [tensor.name for tensor in in_rows]
        texts = [tensor for tensor in in_rows if tensor.data_type == _STRING]
        texts.sort(key=lambda tensor: all(size == 1 for size in tensor.model_dims))  # several a row come first
        self._string_inputs = [tensor.name for tensor in texts]
        self._flattens_rows = self._batches and any(size != 1 for tensor in texts for size in tensor.model_dims)
        self._output_positions = None if program.result is None else self._outputs.bind(program)
        self._gpu = program.device if program.device.type == "cuda" else None
        self._without_gradients = torch.inference_mode if options.inference_mode else torch.no_grad
        # The count belongs to the thread. Its first use would overwrite it with the last that any thread has set.
        torch.get_num_threads()
        torch.set_num_threads(options.threads)
        if not self._gpu:
            heap.keep_freed_memory()

    def run(self, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        """Runs a batch without gradients, and turns PyTorch's exceptions into errors for the client."""
        try:
            with self._without_gradients():
                if not self._gpu and self._options.optimized and not self._options.cleans_cache:
                    return self._call_program(inputs, wanted)
                return self._run_with_settings(inputs, wanted)
        except BackendError:
            raise
        except Exception as error:
            raise self._program.translate_error(error) from None

    def run_sequence_step(self, inputs: dict[str, Any], wanted: Sequence[str], state: Any) -> tuple[Any, Any]:
        """Runs one request of a sequence from its `state` (None at the start). Returns the outputs and new state."""
        assert self._program.state
        with self._program.state.set_to(state):
            return self.run(inputs, wanted), self._program.state.snapshot()

    def run_from_initial_state(self, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        assert self._program.state
        with self._program.state.set_to(None):
            return self.run(inputs, wanted)

    def _run_with_settings(self, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        """Runs a batch with the device and JIT settings applied each time, since it may be on a BLS caller's thread."""
        with contextlib.ExitStack() as stack:
            if self._options.cleans_cache:
                stack.callback(torch.cuda.empty_cache)
            if not self._options.optimized:
                stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined, unused-ignore]
            if self._gpu:
                stack.enter_context(torch.cuda.device(self._gpu))
            outputs = self._call_program(inputs, wanted)
            if self._gpu:  # so that a kernel's time and errors are this batch's, and borrowed inputs are free again
                torch.cuda.current_stream().synchronize()
            return outputs

    def _call_program(self, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        program = self._program
        given = {name: self._convert_input(name, value) for name, value in inputs.items()}
        if program.takes_dict:
            values: list[Any] = [given]
        else:
            positions = self._positions
            count = len(program.arguments or ()) or 1 + max((positions[name] for name in given), default=-1)
            values = [None] * count
            for name, value in given.items():
                values[positions[name]] = value
        result = program.call(values)
        if self._output_positions is None:
            found = list(leaves(lists.to_columns(result, bool(self._list_inputs)) if self._has_row_lists else result))
            picked = {name: found[self._outputs.find(name, found)].value for name in wanted}
        else:
            flat = result if program.is_flat else [leaf.value for leaf in leaves(result)]
            picked = {name: flat[self._output_positions[name]] for name in wanted}
        return {name: self._convert_output(name, value, inputs) for name, value in picked.items() if value is not None}

    def _convert_input(self, name: str, value: Any) -> Any:
        if name not in self._types:  # from a warm-up
            raise InvalidInput(f"the model has no input {quote(name)}")
        kind = self._types[name]
        if kind == _STRING:
            try:
                return [each.decode() for each in value.ravel()]
            except UnicodeDecodeError as error:
                raise InvalidInput(f"input {quote(name)} must be UTF-8, to become a List[str]: {error}") from None
        tensor = to_tensor(value, kind == _BF16, self._program.device, private=self._program.writes)
        if name in self._list_inputs:
            return [tensor] if self._list_inputs[name] else list(tensor.unbind())
        return tensor

    def _convert_output(self, name: str, value: Any, inputs: dict[str, Any]) -> Any:
        """Converts one result to an array, and fails if its type is not the one that the config declares."""
        declared = self._outputs.declared[name]
        kind = declared.data_type
        if type(value) is lists.Column:
            if value.is_ragged:
                self._batch_rows[name] = False  # a request's padding must not depend on the others
            value = value.stack(len(declared.model_dims) + self._batches)
        elif type(value) is list and not value and kind != _STRING:  # a list of no tensors
            item = declared.model_dims[0 if self._batches else 1 :]
            value = torch.empty([0, *(max(size, 0) for size in item)], dtype=DTYPES[kind])
        if isinstance(value, torch.Tensor):
            if value.dtype is DTYPES.get(kind):
                return from_tensor(self._regroup_by_row(name, value, inputs) if self._flattens_rows else value)
            actual = datatype_of(value.dtype)
        elif isinstance(value, list):
            if kind == _STRING:
                return self._strings_to_array(name, value, inputs)
            actual = datatypes.BYTES.name
        else:
            actual = type(value).__name__
        served = datatypes.BY_NAME.get(actual)
        fix = f"write data_type: {served.config_name}" if served else "convert it in the model"
        raise BackendError(f"output {quote(name)} is {kind} in the config, but the model returned {actual}; {fix}")

    def _strings_to_array(self, name: str, strings: list[Any], inputs: dict[str, Any]) -> Any:
        """Turns a list of strings into an array with the config's dims if they fit in just one way, or else flat."""
        array = object_array([each.encode() if isinstance(each, str) else each for each in strings], (len(strings),))
        dims = self._outputs.declared[name].model_dims
        shape = [-1] * self._batches + list(dims)
        if shape.count(-1) > 1:
            given = self._shape_of_strings(inputs)
            is_one_each = len(given) == len(shape) and math.prod(given) == len(strings)
            if not is_one_each or self._program.selects_strings:
                self._batch_rows[name] = False  # nothing shows where one request's strings end
            if is_one_each and fits(given, shape):
                shape = list(given)
            elif self._batches:
                shape[0] = next((inputs[each].shape[0] for each in self._row_inputs if each in inputs), 1)
        return array.reshape(lists.fit_shape(len(strings), shape) or -1)

    def _regroup_by_row(self, name: str, tensor: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
        """Gives the batch's axis back to a result that lacks it, because the model got a flat list of strings."""
        dims, given = self._outputs.declared[name].model_dims, self._shape_of_strings(inputs)
        shape = [*given, *tensor.shape[1:]]
        if given and tensor.shape[:1] == (math.prod(given),) and fits(shape[1:], dims):
            if self._program.selects_strings:
                self._batch_rows[name] = False
            return tensor.reshape(shape)
        if tensor.ndim == len(dims) and -1 in dims:
            self._batch_rows[name] = False  # its length may equal the batch's rows by chance
        return tensor

    def _shape_of_strings(self, inputs: dict[str, Any]) -> tuple[int, ...]:
        return next((inputs[name].shape for name in self._string_inputs if name in inputs), ())
