"""Runs an ONNX model on ONNX Runtime. A worker's instances share one session, and so the weights.

The paths for a GPU have not run on one: they are tested against a stand-in.
"""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from despina.backend import Backend, BackendError, Description, Instance, InvalidInput, Model, Run, TensorInfo
from despina.core import datatypes
from despina.core.datatypes import ElementType
from despina.core.log import logger
from despina.core.tensors import object_array
from despina.runtime.backends import import_framework
from despina.runtime.backends.onnx.batch_rows import find_batch_rows
from despina.runtime.backends.onnx.containers import TensorSequence, find_containers
from despina.runtime.backends.onnx.external_weights import open_with_weights
from despina.runtime.backends.onnx.io_binding import ONNX_BFLOAT16, BoundSession
from despina.runtime.backends.onnx.nodes import OnnxGraph, read_graph
from despina.runtime.backends.onnx.options import make_options
from despina.runtime.backends.onnx.providers import CudaUnavailable
from despina.runtime.gpu.arrays import GpuArray

_DATATYPES: dict[str, ElementType] = {
    **{f"tensor({datatype.numpy_name})": datatype for datatype in datatypes.ALL if "INT" in datatype.name},
    "tensor(bool)": datatypes.BOOL,
    "tensor(float16)": datatypes.FP16,
    "tensor(float)": datatypes.FP32,
    "tensor(double)": datatypes.FP64,
    "tensor(string)": datatypes.BYTES,
    "tensor(bfloat16)": datatypes.BF16,
}


# The graph y = Relu(x), at opset 13.
_SMALLEST_MODEL = bytes.fromhex(
    "08073a270a0c0a0178120179220452656c751201675a090a017812040a02080162090a017912040a0208014202100d"
)


def preload() -> None:
    """Runs one session without threads, so that a template holds ONNX Runtime's tables of operators and kernels."""
    ort = import_framework("onnxruntime", extra="onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    ort.InferenceSession(_SMALLEST_MODEL, options, ["CPUExecutionProvider"]).run(None, {"x": np.ones(1, np.float32)})


class OnnxBackend(Backend):
    """The `onnxruntime` backend. If CUDA cannot start and the GPU is optional, it loads the model on the CPU."""

    reuses_outputs = keeps_state = False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._ort = import_framework("onnxruntime", extra="onnx")
        try:
            self._open_session(model)
        except CudaUnavailable as error:
            if not model.gpu_is_optional:
                raise
            logger.warning("this model runs on the CPU, though it was given a GPU: %s", error)
            self.model = model = replace(model, kind="CPU", gpu=None)
            self._open_session(model)
        self._overridable = self._session.get_overridable_initializers()
        inputs = [*self._session.get_inputs(), *self._overridable]
        self._types = {node.name: _datatype_of(node) for node in (*inputs, *self._session.get_outputs())}
        # An input of unknown rank looks like a scalar too, but a batch_input never is one.
        generated = {name for entry in model.typed_config.batch_input for name in entry.target_name}
        self._scalar_inputs = {node.name for node in inputs if not node.shape} - generated
        declared = {tensor.name for tensor in model.typed_config.input}
        fed = [*self._session.get_inputs(), *(node for node in self._overridable if node.name in declared)]
        graph, config = read_graph(model.path), model.typed_config
        self._batch_rows = find_batch_rows(graph, fed, self._session.get_outputs(), generated)
        ranks = {tensor.name: len(tensor.model_dims) + (config.max_batch_size > 0) for tensor in config.output}
        self._containers = find_containers(self._session.get_outputs(), graph, _DATATYPES, ranks)
        # A sequence may be as long as the batch by chance.
        self._batch_rows |= {name: False for name, each in self._containers.items() if type(each) is TensorSequence}
        self._labels = _find_misdeclared_labels(graph, self._session)
        self._string_inputs = {node.name for node in inputs if self._types[node.name] is datatypes.BYTES}
        bfloat16_inputs = {node.name for node in inputs if self._types[node.name] is datatypes.BF16}
        self._converted_inputs = self._scalar_inputs | self._string_inputs | bfloat16_inputs
        self._bfloat16_outputs = {n.name for n in self._session.get_outputs() if _datatype_of(n) is datatypes.BF16}
        # Outside a worker group every tensor comes from the host and goes back to it, which a plain run does best.
        self.takes_gpu_inputs = bool(model.typed_config.worker_group) and model.gpu is not None

    def _open_session(self, model: Model) -> None:
        session_options, self._run_options = make_options(self._ort, model)
        self._session, self._copy = open_with_weights(self._ort, model, session_options)

    def close(self) -> None:
        if self._copy:
            self._copy.remove()

    def describe(self) -> Description:
        inputs = [_tensor_info(node, node.type.startswith("optional(")) for node in self._session.get_inputs()]
        inputs += [_tensor_info(node, optional=True) for node in self._overridable]
        outputs = [_tensor_info(node, optional=False) for node in self._session.get_outputs()]
        # ONNX Runtime shows an output of unknown rank as a scalar. Where the config gives dims, believe it.
        with_dims = {tensor.name for tensor in self.model.typed_config.output if tensor.dims}
        outputs = [replace(each, shape=None) if not each.shape and each.name in with_dims else each for each in outputs]
        converted = {name: TensorInfo(name, each.datatype.name, each.shape) for name, each in self._containers.items()}
        converted |= {each.name: replace(each, shape=[-1]) for each in outputs if each.name in self._labels}
        # Auto-complete turns no batching on for those, as in Triton: that would limit the rows of a request.
        stays_unbatched = self._labels and not self.model.typed_config.max_batch_size
        return Description(inputs, [converted.get(each.name, each) for each in outputs], 0 if stays_unbatched else None)

    def has_batch_rows(self, output: str) -> bool | None:
        return self._batch_rows.get(output)

    def create_instance(self, instance: Instance) -> Run:
        if (device := self.model.gpu) is None:
            return self._run
        if self.takes_gpu_inputs:
            bound = BoundSession(self._ort, self._session, self._run_options, self._types, device)
            return lambda inputs, wanted: self._run_bound(bound, inputs, wanted)
        return lambda inputs, wanted: _wrap_as_gpu_arrays(self._run(inputs, wanted), device)

    def _run_bound(self, bound: BoundSession, inputs: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        """Runs a batch with I/O binding, so that tensors stay on the GPU. Strings and sequences get a plain run."""
        is_plain = not (self._string_inputs.isdisjoint(inputs) and self._containers.keys().isdisjoint(wanted))
        for name, array in inputs.items():
            if type(array) is GpuArray and (
                is_plain or array.device != bound.device or array.staged is not None or not array.nbytes
            ):
                inputs[name] = array.to_host()
        if is_plain:
            return _wrap_as_gpu_arrays(self._run(inputs, wanted), bound.device)
        for name in self._converted_inputs & inputs.keys():
            inputs[name] = self._convert_input(name, inputs[name])
        try:
            return dict(zip(wanted, bound.run(inputs, wanted), strict=True))
        except RuntimeError as error:  # with a binding, ONNX Runtime does not say whose fault it is
            raise BackendError(f"in ONNX Runtime: {error}") from None

    def _run(self, feed: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
        for name in self._converted_inputs & feed.keys():
            feed[name] = self._convert_input(name, feed[name])
        try:
            if self._bfloat16_outputs.isdisjoint(wanted):
                arrays = self._session.run(wanted, feed, self._run_options)
            else:
                arrays = self._run_with_bfloat16_outputs(feed, wanted)
        except BackendError:
            raise
        except Exception as error:
            kind = InvalidInput if type(error).__name__ == "InvalidArgument" else BackendError
            raise kind(f"in ONNX Runtime: {error}") from None
        outputs = dict(zip(wanted, arrays, strict=False))  # an output of an optional type may be None
        if self._containers:
            for name in self._containers.keys() & outputs.keys():
                outputs[name] = self._containers[name].to_array(outputs[name])
        return outputs

    def _convert_input(self, name: str, array: Any) -> Any:
        """Converts a scalar, BF16 or string input to the form that ONNX Runtime takes."""
        if name in self._scalar_inputs:
            # ONNX Runtime does not check this. A batch that fails here is run again in parts.
            if (size := math.prod(array.shape)) != 1:
                raise InvalidInput(f"input '{name}' is a scalar in the ONNX file, but got {size} values; send one")
            array = array.reshape(())
        if self._types[name] is datatypes.BF16 and type(array) is not GpuArray:
            bits = np.asarray(array, order="C")  # an OrtValue ignores strides
            return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ONNX_BFLOAT16)
        if self._types[name] is datatypes.BYTES:
            # Given `bytes`, ONNX Runtime would pass on their repr.
            try:
                return object_array([element.decode() for element in array.ravel()], array.shape)
            except UnicodeDecodeError as error:
                raise InvalidInput(f"input '{name}' must be UTF-8, as all strings in ONNX are: {error}") from None
        return array

    def _run_with_bfloat16_outputs(self, feed: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
        """Runs the session on OrtValues, since its `run` makes NumPy arrays of all outputs, and NumPy has no BF16."""
        if strings := [name for name in feed if self._types.get(name) is datatypes.BYTES]:
            raise InvalidInput(
                f"input '{strings[0]}' holds strings, which ONNX Runtime's Python API cannot pass to a run "
                "with a BF16 output; cast that output to FP32 in the graph",
            )
        if sequences := [name for name in wanted if name in self._containers]:
            raise InvalidInput(
                f"output '{sequences[0]}' is a sequence, which ONNX Runtime's Python API cannot return from a run "
                "with a BF16 output; ask for the two in separate requests",
            )
        wrap = self._ort.OrtValue.ortvalue_from_numpy  # which ignores strides
        plain = {name: wrap(np.asarray(each, order="C")) for name, each in feed.items() if isinstance(each, np.ndarray)}
        values = feed | plain
        results = self._session.run_with_ort_values(wanted, values, self._run_options)
        arrays = [self._to_array(name, result) for name, result in zip(wanted, results, strict=True)]
        # An input that is an output too comes back as a view that does not keep its memory.
        return [array.copy() if name in feed else array for name, array in zip(wanted, arrays, strict=True)]

    def _to_array(self, name: str, value: Any) -> Any:
        """Returns an output's OrtValue as an array, with BF16 as its bits, or None if it is an empty optional."""
        if not value.has_value():
            return None
        if name not in self._bfloat16_outputs:
            return value.numpy()
        bits = np.empty(value.shape(), np.uint16)
        if bits.size:
            ctypes.memmove(bits.ctypes.data, value.data_ptr(), bits.nbytes)
        return bits


def _wrap_as_gpu_arrays(outputs: dict[str, Any], device: int) -> dict[str, Any]:
    """Wraps host outputs so that a BLS caller gets them on this GPU. Nothing is copied until one reads them there."""
    return {
        name: array if array is None or array.dtype == object else GpuArray.from_host(array, device)
        for name, array in outputs.items()
    }


def _find_misdeclared_labels(graph: OnnxGraph | None, session: Any) -> set[str]:
    """Returns the outputs with a classifier's label for each row but the shape [1], as LightGBM's export has it."""
    if not graph or all(node.shape[:1] == [1] for node in session.get_inputs()):
        return set()
    sources = {node.name: graph.source_of(node.name) for node in session.get_outputs() if node.shape == [1]}
    return {name for name, each in sources.items() if each and each[0].operator.endswith("Classifier") and not each[1]}


def _datatype_of(node: Any) -> ElementType | None:
    return _DATATYPES.get(node.type[len("optional(") : -1] if node.type.startswith("optional(") else node.type)


def _tensor_info(node: Any, optional: bool) -> TensorInfo:
    datatype = _datatype_of(node)
    shape = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape]
    # Some exporters give every size one name, such as "?".
    names = [size if isinstance(size, str) and size.isidentifier() else "" for size in node.shape]
    return TensorInfo(node.name, datatype.name if datatype else node.type, shape, optional, names)
