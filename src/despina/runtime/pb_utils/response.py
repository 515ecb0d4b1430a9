"""`pb_utils.InferenceResponse`, and its conversion to and from the worker's own form."""

from collections.abc import Iterable

from despina.core.errors import ServingError
from despina.runtime.backend import ModelResponse
from despina.runtime.gpu.output_placement import HOST, move_outputs
from despina.runtime.pb_utils.errors import TritonError
from despina.runtime.pb_utils.memory import MemoryType, PreferredMemory
from despina.runtime.pb_utils.parameters import Parameters, check_parameters, dump_parameters
from despina.runtime.pb_utils.tensor import Tensor, check_tensors, find_by_name, to_named_arrays

_new = object.__new__


class InferenceResponse:
    """The answer to one request: its outputs, or its error."""

    __slots__ = ("__weakref__", "_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._tensors = [] if output_tensors is None else check_tensors("output_tensors", output_tensors)
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = None if parameters is None else check_parameters(parameters) or None

    def output_tensors(self) -> list[Tensor]:
        return self._tensors[:]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """Returns the response's parameters, as the text of a JSON object."""
        return dump_parameters(self._parameters or {})

    def __repr__(self) -> str:
        return f"InferenceResponse({self._error or self._tensors})"


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    """Returns the response's output of that name, or None if it has none."""
    if type(inference_response) is not InferenceResponse:
        return find_by_name(inference_response.output_tensors(), name)
    for tensor in inference_response._tensors:
        if tensor._name == name:
            return tensor
    return None


def build_response(result: ModelResponse | ServingError, preferred: PreferredMemory | None) -> InferenceResponse:
    if isinstance(result, ServingError):
        return InferenceResponse(error=TritonError(result.message, result.code))
    if preferred:
        on_gpu = preferred.preferred_memory_type == MemoryType.TRITONSERVER_MEMORY_GPU
        result = move_outputs(result[0], preferred.preferred_device_id if on_gpu else HOST), result[1]
    response = _new(InferenceResponse)
    response._error, response._tensors = None, []
    response._parameters = dict(result[1]) if result[1] else None
    for output in result[0]:
        tensor = _new(Tensor)
        tensor._name, tensor._datatype, tensor._array = output
        response._tensors.append(tensor)
    return response


def outcome_of(response: InferenceResponse) -> ModelResponse | ServingError:
    """Converts a model's InferenceResponse to the worker's own form: its outputs and parameters, or its error."""
    if response._error is not None:
        return ServingError(response._error.code(), response._error.message())
    return to_named_arrays(response._tensors), response._parameters
