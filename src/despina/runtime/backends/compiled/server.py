"""What a compiled backend asks of the server: its config, the log, metrics, and other models. C calls these by name."""

import array
import ctypes
import json
import logging
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from despina.core import c_api, datatypes, log
from despina.core.errors import Code, ServingError, invalid
from despina.core.requests import RequestParameters
from despina.core.tensors import TensorSpec, input_spec, pack_strings
from despina.runtime.backend import NamedArray, to_array
from despina.runtime.bls.request import CallRequest
from despina.runtime.gpu.output_placement import HOST, move_outputs
from despina.runtime.pb_utils import context
from despina.runtime.pb_utils.errors import TritonModelException
from despina.runtime.pb_utils.metrics import Metric, MetricFamily

_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)  # by TRITONSERVER_LogLevel
_NO_GPU_MEMORY = "a compiled backend's calls to other models take and give only CPU memory"


def describe(error: BaseException) -> tuple[int, bytes]:
    return c_api.describe_error(invalid(str(error)) if isinstance(error, TritonModelException) else error)


def write_log(level: int, message: bytes) -> None:
    log.write(_LEVELS[level], message.decode(errors="backslashreplace"))


def new_metric_family(name: str, description: str, kind: int) -> MetricFamily:
    return MetricFamily(name, description, kind)


def new_metric(family: MetricFamily, labels: dict[str, str], bounds: bytes | None) -> Metric:
    return family.Metric(labels, None if bounds is None else array.array("d", bounds).tolist())


def copy_to_gpu(*arguments: object) -> NoReturn:
    raise ServingError(Code.UNSUPPORTED, _NO_GPU_MEMORY)


class Server:
    """The object behind the TRITONSERVER_Server that a backend gets. api/c/binding.py has the one with all methods."""

    def __init__(self, api: Any, config: dict[str, Any]) -> None:
        self.config = config  # of the backend's own model
        self.may_complete_config = True
        self._api = api
        self._link = context.require_link("a compiled backend")
        self._versions: dict[str, int] = {}  # the newest of each model, when it was last looked up

    def __getattr__(self, name: str) -> NoReturn:
        allowed = "it can look up, load, unload and call models"
        raise ServingError(Code.UNSUPPORTED, f"a compiled backend cannot ask the server for {name!r}; {allowed}")

    def own_config(self) -> bytes:
        return json.dumps(self.config).encode()

    def complete_config(self, text: str) -> None:
        if not self.may_complete_config:
            raise invalid("the config can be set only during TRITONBACKEND_ModelInitialize")
        self.config = self._link.ask("complete_config", [json.dumps(self.config), text])

    def is_live(self) -> bool:
        return not self._link.channel.ended

    def is_model_ready(self, name: str, version: int) -> bool:
        return context.is_model_ready(name, c_api.version_text(version))

    def batches(self, name: str, version: int) -> bool:
        return bool(self._look_up(name, version, "batches"))

    def is_decoupled(self, name: str, version: int) -> bool:
        return bool(self._look_up(name, version, "is_decoupled"))

    def model_config(self, name: str, version: int) -> bytes:
        return json.dumps(self._look_up(name, version, "config")).encode()

    def model_metadata(self, name: str, version: int) -> bytes:
        return json.dumps(self._look_up(name, version, "metadata")).encode()

    def load(self, name: str, parameters: dict[str, Any]) -> None:
        context.load_model(name, parameters.pop("config", ""), parameters)

    def unload(self, name: str, dependents: bool) -> None:
        context.unload_model(name, dependents)

    def prepare(
        self,
        request: int,
        recipient: int,
        request_id: str,
        described: tuple[str, int, tuple[c_api.Input, ...], tuple[str, ...], tuple[int, int | str, int, int]],
        parameters: dict[str, Any],
        data: Sequence[bytes | Sequence[c_api.Chunk]],
    ) -> "_Call":
        """Builds the BLS call for a request of TRITONSERVER_ServerInferAsync, with copies of its inputs."""
        name, version, inputs, outputs, (flags, correlation_id, priority, timeout_us) = described
        parameters |= {"priority": priority} if priority else {}
        given = RequestParameters(parameters, 0, timeout_us, correlation_id, flags)
        arrays = [*map(_read_input, inputs, data)]
        call = CallRequest(name, max(version, -1), request_id.encode(), given, arrays, (*sorted(outputs),))
        return _Call(self._api, call, request, recipient, self._versions.get(name, -1) if version < 0 else version)

    def _look_up(self, name: str, version: int, what: str) -> Any:
        found, answer = self._link.ask("look_up_model", [name, c_api.version_text(version), what])
        if version < 0:
            self._versions[name] = found
        return answer


class _Call:
    """A backend's call to another model. A thread of its own passes the responses to the backend's callback."""

    def __init__(self, api: Any, request: CallRequest, c_request: int, recipient: int, version: int) -> None:
        self._api, self._c_request, self._recipient, self._version = api, c_request, recipient, version
        self._call = context.require_link("a compiled backend").begin_call(request, streamed=True)

    def start(self) -> None:
        threading.Thread(target=self._deliver, daemon=True).start()

    def cancel_soon(self) -> None:
        self._call.cancel()

    def _deliver(self) -> None:
        while not self._call.ended:
            outcome = self._call.next_response()
            description: object = None
            content: object = None
            if isinstance(outcome, ServingError):
                content = describe(outcome)
            elif outcome[1] is not None:  # it is not only the final flag
                outputs = move_outputs(outcome[0], HOST)
                specs = c_api.describe_specs(TensorSpec(name, type, array.shape) for name, type, array in outputs)
                description = self._version, specs, c_api.describe_parameters(outcome[1])
                content = [*map(_bytes_of, outputs)]
            final = self._call.ended
            self._api.respond(self._recipient, final, self._c_request if final else 0, description, content)


def _read_input(described: c_api.Input, data: bytes | Sequence[c_api.Chunk]) -> NamedArray:
    name, code, shape = described
    spec = input_spec(name, datatypes.BY_CODE[code].name, shape)
    c_api.check_size(described, len(data) if isinstance(data, bytes) else sum(size for _, size, _ in data))
    if not isinstance(data, bytes):
        if any(gpu >= 0 for _, _, gpu in data):
            raise ServingError(Code.UNSUPPORTED, _NO_GPU_MEMORY)
        data = b"".join(ctypes.string_at(address, size) for address, size, _ in data)
    return name, spec.datatype, to_array(spec, data)


def _bytes_of(output: NamedArray) -> Any:
    _, datatype, values = output
    return pack_strings(values.ravel().tolist()) if datatype is datatypes.BYTES else values.tobytes()
