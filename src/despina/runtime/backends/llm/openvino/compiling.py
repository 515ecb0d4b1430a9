"""Compiles a decoder's graph for the CPU."""

import mmap
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino as ov

from despina.backend import BackendError
from despina.core.limits import KIB, MIB
from despina.core.tensors import Array
from despina.runtime.backends.openvino.graph import summarize_error

_SMALL_MODEL_BYTES = 512 * MIB
_LEAST_MAPPED_BYTES = 64 * KIB
_PROPERTIES = {
    "ENABLE_CPU_PINNING": False,  # or all models would crowd on the same cores
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",  # its default has 8 bits
}


class InferRequest:
    """An infer request whose inputs are whole numbers. Where it can, it writes them into the last pass's tensors."""

    def __init__(self, model: Any) -> None:
        self._request = model.create_infer_request()
        self._types = {each.any_name: each.element_type.to_dtype() for each in model.inputs}
        self._arrays: dict[str, Array] = {}

    def share(self, name: str, array: Array) -> None:
        """Makes `array` itself an input, until it is replaced."""
        self._request.set_tensor(name, ov.Tensor(array, shared_memory=True))
        self._arrays[name] = array

    def run(self, inputs: Mapping[str, int | list[int]]) -> Array:
        """Runs a pass, and returns a copy of its output."""
        for name, value in inputs.items():
            array = self._arrays.get(name)
            if array is None or (isinstance(value, list) and len(value) != len(array)):
                self.share(name, np.array(value, self._types[name]))
            else:
                array[...] = value
        output: Array = self._request.infer()[0]
        return output


class CompiledGraph:
    """A graph's infer requests: `general`, and `single` for a pass of one token.

    Working out shapes takes 1.5 ms of a pass. For a small model, saving that is worth another copy of the weights.
    """

    def __init__(self, graph: Any, threads: int) -> None:
        core, properties = ov.Core(), {**_PROPERTIES, "INFERENCE_NUM_THREADS": threads}
        self._originals = _move_weights_to_file(graph)
        try:
            self.model = core.compile_model(graph, "CPU", properties)
            self.general = self.single = InferRequest(self.model)
            if len(self._originals) <= _SMALL_MODEL_BYTES:
                graph.reshape({name: [1] for name in ("input_ids", "position_ids", "lasts")})
                self.single = InferRequest(core.compile_model(graph, "CPU", properties))
        except RuntimeError as error:
            raise BackendError(f"OpenVINO cannot run the model: {summarize_error(error)}") from None

    def release_originals(self) -> None:
        """Takes the original weights out of memory. To be called once OpenVINO has laid out its own copies."""
        self._originals.madvise(mmap.MADV_DONTNEED)


def _move_weights_to_file(graph: Any) -> mmap.mmap:
    """Backs a graph's large constants by a nameless file, since OpenVINO keeps them for as long as its own copies."""
    constants = [each for each in graph.get_ordered_ops() if each.get_type_name() == "Constant"]
    constants = [each for each in constants if each.get_byte_size() >= _LEAST_MAPPED_BYTES]
    try:
        with tempfile.TemporaryFile() as file:
            offsets = []
            for constant in constants:
                offsets.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
                file.write(constant.data)
            file.truncate(file.tell() + 1)  # an empty file cannot be mapped
            mapped = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        problem = f"cannot write the weights to a temporary file ({error.strerror})"
        raise BackendError(
            f"{problem}; make room in {tempfile.gettempdir()}, or set TMPDIR to another folder"
        ) from None
    for constant, offset in zip(constants, offsets, strict=True):
        data = np.frombuffer(mapped, np.uint8, constant.get_byte_size(), offset)
        tensor = ov.Tensor(data, constant.get_output_shape(0), constant.get_element_type())
        constant.output(0).replace(ov.op.Constant(tensor, shared_memory=True).output(0))
    return mapped
