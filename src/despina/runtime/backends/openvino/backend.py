"""Runs a model on OpenVINO. A worker's instances share one compiled model, and have an infer request each."""

import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from despina.backend import Backend, BackendError, Description, Instance, InvalidInput, Model, Run, Step
from despina.core.errors import quote
from despina.core.log import logger
from despina.core.tensors import Array, object_array
from despina.runtime.backends import import_framework
from despina.runtime.backends.openvino.graph import OpenVinoGraph, summarize_error
from despina.runtime.backends.openvino.options import OpenVinoOptions

_CAPABILITIES = "OPTIMIZATION_CAPABILITIES"
_INT32 = np.iinfo(np.int32)
_WIDE_INTEGERS = ("INT64", "UINT64", "UINT32")


def import_openvino(extra: str = "openvino") -> ModuleType:
    """Imports OpenVINO with its telemetry package blocked, since the import would report to Google Analytics."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_framework("openvino", extra)


preload = import_openvino  # in a template


class OpenVinoBackend(Backend):
    """The `openvino` backend. Under sequence batching, each sequence has its own copy of a graph's variables."""

    keeps_state = False  # a graph's variables are reset, or set to a sequence's, before each run

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._ov = import_openvino()
        options = OpenVinoOptions(model)
        core = options.make_core(self._ov)
        try:
            graph = OpenVinoGraph(self._ov, core.read_model(model.path), model.typed_config, options)
            self._compiled = core.compile_model(graph.model, options.device, options.properties)
        except RuntimeError as error:
            raise BackendError(f"OpenVINO cannot load {model.path}: {summarize_error(error)}") from None
        if options.device != "CPU":
            logger.info("OpenVINO runs the model on %s", self._compiled.get_property("EXECUTION_DEVICES"))
        elif "INFERENCE_PRECISION_HINT" in options.properties and "BF16" not in core.get_property("CPU", _CAPABILITIES):
            logger.warning("the parameter 'HINT_BF16' has no effect: this CPU has no BF16 instructions")
        self._description = graph.describe()
        self._padded_rows = graph.padded_rows
        self._batch_rows = graph.batch_rows()
        self._has_variables = bool(graph.model.get_variables())
        self._inputs = {info.name: (index, info) for index, info in enumerate(self._description.inputs)}
        self._outputs = {info.name: (index, info) for index, info in enumerate(self._description.outputs)}
        for info in (*self._description.inputs, *self._description.outputs):
            if info.datatype == "FP64":
                logger.warning("%s is FP64, but OpenVINO computes in FP32", quote(info.name))

    def describe(self) -> Description:
        return self._description

    def has_batch_rows(self, output: str) -> bool | None:
        return self._batch_rows.get(output)

    def create_instance(self, instance: Instance) -> Run:
        run = self._run_from_initial_state if self._has_variables else self._run
        return functools.partial(run, self._compiled.create_infer_request())

    def create_sequence_instance(self, instance: Instance) -> Step | None:
        if not self._has_variables:
            return None
        return functools.partial(self._run_sequence_step, self._compiled.create_infer_request())

    def _run_from_initial_state(self, request: Any, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        request.reset_state()
        return self._run(request, inputs, wanted)

    def _run_sequence_step(
        self, request: Any, inputs: dict[str, Array], wanted: Sequence[str], state: dict[str, Any] | None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """Runs one request of a sequence from its `state` (None at the start). Returns the outputs and new state."""
        if state is None:
            request.reset_state()
        else:
            for variable in request.query_state():
                variable.state = self._copy_tensor(state[variable.name])
        outputs = self._run(request, inputs, wanted)
        return outputs, {variable.name: self._copy_tensor(variable.state) for variable in request.query_state()}

    def _copy_tensor(self, tensor: Any) -> Any:
        """Copies a variable's tensor, since the next run may write to its memory."""
        copy = self._ov.Tensor(tensor.element_type, tensor.shape)
        tensor.copy_to(copy)
        return copy

    def _run(self, request: Any, inputs: dict[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        """Runs a batch on an infer request, padding it to the model's fixed batch size if there is one."""
        rows = None
        try:
            for name, array in inputs.items():
                if self._padded_rows and len(array) < self._padded_rows:
                    rows = len(array)
                    # The last row is repeated, since zeros might be values that the model cannot take.
                    array = array.take(np.arange(self._padded_rows), axis=0, mode="clip")
                self._set_input(request, name, array)
            results = request.infer(share_outputs=True, decode_strings=False)
        except RuntimeError as error:
            raise BackendError(f"in OpenVINO: {summarize_error(error)}") from None
        outputs = {}
        for name in wanted:
            index, info = self._outputs[name]
            outputs[name] = _copy_output(results[index] if rows is None else results[index][:rows], info.datatype)
        return outputs

    def _set_input(self, request: Any, name: str, array: Array) -> None:
        """Copies one input into the infer request. Refuses values that OpenVINO would silently change."""
        index, info = self._inputs[name]
        if info.shape == []:
            if array.size != 1:  # a batch that fails here is run again in parts
                raise InvalidInput(f"input '{name}' is a scalar in the model, but got {array.size} values; send one")
            array = array.reshape(())
        if info.datatype == "BYTES":
            if any(b"\0" in element for element in array.flat):
                raise InvalidInput(f"input '{name}' has a NUL byte, which OpenVINO's Python API cannot pass on")
            request.set_input_tensor(index, self._ov.Tensor(array.astype(np.bytes_)))
            return
        if info.datatype in _WIDE_INTEGERS and array.size and (array.max() > _INT32.max or array.min() < _INT32.min):
            raise InvalidInput(
                f"input '{name}' has a value beyond INT32, which OpenVINO computes in; "
                "send smaller values, or serve the model on ONNX Runtime"
            )
        tensor = request.get_input_tensor(index)
        tensor.shape = array.shape
        # A copy, so that the request keeps no hold on the input's memory. The view is for BF16, shown as FP16.
        tensor.data.view(array.dtype)[...] = array


def _copy_output(array: Array, datatype: str) -> Array:
    if datatype == "BYTES":
        return object_array(array.ravel().tolist(), array.shape)
    return (array.view(np.uint16) if datatype == "BF16" else array).copy()
