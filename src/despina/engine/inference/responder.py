"""What every stage needs in order to end a model's requests: its decoded results, and the count of its failures."""

from time import monotonic_ns

from despina.core.errors import ServingError, quote
from despina.core.ipc.headers import decode_result
from despina.core.log import logger
from despina.core.memo import Memo
from despina.core.requests import ResponseHeader
from despina.core.signature import Signature, fits, reshaped
from despina.core.tensors import TensorSpec
from despina.engine.inference.request import Request
from despina.engine.inference.shape_advice import shape_fix
from despina.engine.stats.statistics import FailureReason, Statistics

_MAX_WARNINGS = 100  # a model could invent a new output name for each request


class OutputDecoder:
    """Decodes one model's results, and warns once about each way in which an output differs from the config.

    Such outputs pass unchanged: Triton does not check a Python model's outputs, and working models rely on that.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._warned: set[tuple[str, str]] = set()
        self.model_name = signature.model_name
        self.headers: Memo[bytes, ResponseHeader] = Memo()

    def decode_header(self, encoded: bytes) -> ResponseHeader:
        """Decodes a result, and remembers it in `headers`. If the result is an error, this raises it."""
        result = decode_result(encoded)
        for name in result.undeclared:
            self._warn_once(name, "name", "is not in config.pbtxt, so it is dropped; add it to `output` to send it")
        outputs = tuple(map(self._for_client, result.outputs))
        header = ResponseHeader(self.model_name, self._signature.version, outputs, result.parameters, gpus=result.gpus)
        return self.headers.remember(encoded, header, len(encoded))

    def _for_client(self, spec: TensorSpec) -> TensorSpec:
        """Returns an output's spec after the config's `reshape`, and warns if its datatype or shape is unexpected."""
        name, datatype, shape = spec
        declared = self._signature.outputs[name]
        if datatype is not declared.datatype:
            problem = f"is {datatype}, but config.pbtxt says {declared.datatype.config_name}"
            fix = f"Set data_type: {datatype.config_name}, or convert it in the model"
            self._warn_once(name, "datatype", f"{problem}; it is sent as it is. {fix}")
        if not fits(shape, declared.model_shape):
            fix = shape_fix(shape, declared, self._signature.max_batch_size > 0)
            problem = f"has the shape {list(shape)}, but config.pbtxt implies {list(declared.model_shape)}"
            self._warn_once(name, "shape", f"{problem}; it is sent as it is. {fix}")
        client_shape = reshaped(shape, declared.model_shape, declared.client_shape)
        return spec if client_shape is None else TensorSpec(name, datatype, client_shape)

    def _warn_once(self, name: str, kind: str, text: str) -> None:
        if (name, kind) not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add((name, kind))
            logger.warning("model '%s': output %s %s", self.model_name, quote(name), text)


class Responder:
    """One model's output decoder and statistics. Stages fail requests through it, so that failures are counted."""

    def __init__(self, outputs: OutputDecoder, statistics: Statistics) -> None:
        self.model_name = outputs.model_name
        self.outputs = outputs
        self.statistics = statistics

    def fail(self, request: Request, error: ServingError, reason: FailureReason) -> None:
        """Counts and fails a request, unless it has ended."""
        if not request.has_ended:
            if request.is_counted:
                self.statistics.count_failure(reason, monotonic_ns() - request.arrival_ns, error.message)
            request.fail(error)
