"""The description of a BLS call, as `pb_utils` passes it on."""

from despina.core.requests import RequestParameters, read_parameters
from despina.runtime.backend import NamedArray


class CallRequest:
    """A BLS request. `version` is -1 for the newest. `outputs` are sorted, and empty for all."""

    __slots__ = ("id", "inputs", "model_name", "outputs", "parameters", "version")

    def __init__(
        self,
        model_name: str,
        version: int,
        id: bytes,
        parameters: RequestParameters,
        inputs: list[NamedArray],
        outputs: tuple[str, ...],
    ) -> None:
        self.model_name = model_name
        self.version = version
        self.id = id
        self.parameters = parameters
        self.inputs = inputs
        self.outputs = outputs

    def version_text(self) -> str:
        return "" if self.version < 0 else str(self.version)

    def checked_parameters(self) -> RequestParameters:
        """Returns the parameters, parsed like a client's, so that they may set a priority. Raises ServingError."""
        given = self.parameters
        if not given.for_model and given.timeout_us >= 0:
            return given
        read = read_parameters(given.for_model)
        timeout_us = max(given.timeout_us, 0) or read.timeout_us
        correlation_id = given.correlation_id or read.correlation_id
        return RequestParameters(read.for_model, read.priority, timeout_us, correlation_id, given.flags | read.flags)
