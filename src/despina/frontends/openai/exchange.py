"""The engine's requests that one call makes, and their responses in one queue."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterable, Mapping

import msgspec

from despina.core import datatypes
from despina.core.errors import Code, ServingError
from despina.core.limits import KIB, MIB
from despina.core.requests import Buffers, RequestHeader, ResponseHeader
from despina.core.tensors import Array, TensorSpec, bfloat16_to_float32, pack_strings
from despina.engine.background import convert_in_thread_if_large
from despina.engine.inference.context import RequestContext
from despina.engine.inference.request import Backpressure, DecodedRequest, Request
from despina.engine.models.model import LoadedModel
from despina.frontends.http.generate.route import GenerateService
from despina.repository.backends.known import LLM
from despina.runtime.backend import to_array

_MAX_OPEN = 64  # of one call at a time, so that it cannot fill a model's queue alone
_MAX_OPEN_BYTES = 8 * MIB  # each choice has a copy of its prompt
_ENCODER_BYTES = 16 * KIB  # about the tokens of one pass on a CPU
_ENCODER_ROWS = 8  # however long, since they are truncated

Outputs = dict[str, Array]
_Event = tuple["_OpenAiRequest", Outputs | ServingError, bool]


class OpenAiRequests:
    """Runs the inference requests of one OpenAI call, a bounded number at a time, and merges their responses."""

    def __init__(self, service: GenerateService, context: RequestContext) -> None:
        self.engine = service.engine
        self.context = context
        self.backpressure = Backpressure()
        self.events: asyncio.Queue[_Event] = asyncio.Queue()
        self.open: set[_OpenAiRequest] = set()
        self._reader = service.reader

    async def find(self, name: str) -> LoadedModel:
        """Returns the model `name`. For a Hugging Face id, it also tries the last part, under which that is served."""
        try:
            return await self.engine.find_or_load(self.context, name, "")
        except ServingError as error:
            if error.code is not Code.NOT_FOUND or "/" not in name:
                raise
        return await self.engine.find_or_load(self.context, name.rpartition("/")[2], "")

    async def run(
        self, model: LoadedModel, bodies: Iterable[Mapping[str, object]], tensors: Mapping[str, Array] = {}
    ) -> AsyncIterator[tuple[int, Outputs, bool]]:
        """Sends each body as `generate` would, and yields (its number, a response, whether that is its last).

        Each request also has `tensors`, which are numeric inputs in their own shapes.
        """
        waiting = enumerate(map(msgspec.json.encode, bodies))
        unanswered: dict[int, int] = {}  # the size of each body that has not had its last response
        encoders = _encoders_on_cpu(model)
        rows, size = (_ENCODER_ROWS * encoders, _ENCODER_BYTES * encoders) if encoders else (_MAX_OPEN, 0)
        while True:
            while len(unanswered) < _MAX_OPEN and (held := sum(unanswered.values())) < _MAX_OPEN_BYTES:
                if len(unanswered) >= rows and held >= size:  # more would run no faster, and others wait for the batch
                    break
                if not (following := next(waiting, None)):
                    break
                await self._submit(model, *following, tensors)
                unanswered[following[0]] = len(following[1])
            if not unanswered:
                return
            request, outcome, is_last = await self.events.get()
            if isinstance(outcome, ServingError):
                raise outcome.detached()
            if is_last:
                del unanswered[request.number]
            yield request.number, outcome, is_last

    async def run_with_file(
        self, model: LoadedModel, body: Mapping[str, object], name: str, file: bytes
    ) -> AsyncIterator[Outputs]:
        """Sends one body with `file` as its string input `name`, which JSON cannot carry, and yields the responses."""

        def read() -> DecodedRequest:
            decoded = self._reader.read(model.signature, "", msgspec.json.encode({name: "", **body}))
            header, request_id, parameters, (_, *buffers) = decoded
            return header, request_id, parameters, [pack_strings([file]), *buffers]

        self._start(0, await convert_in_thread_if_large(len(file), read))
        is_last = False
        while not is_last:
            _, outcome, is_last = await self.events.get()
            if isinstance(outcome, ServingError):
                raise outcome.detached()
            yield outcome

    async def drain(self) -> None:
        """Waits for the requests of a run that failed, and drops their responses, so that another run can follow."""
        while self.open or not self.events.empty():
            await self.events.get()

    def cancel(self) -> None:
        for request in list(self.open):
            request.cancel()

    def cut_short(self, number: int) -> None:
        """Cancels a request whose answer is complete, so that it ends as if it had finished."""
        for request in [each for each in self.open if each.number == number and not each.is_cut_short]:
            request.is_cut_short = True
            request.cancel()

    async def _submit(self, model: LoadedModel, number: int, body: bytes, tensors: Mapping[str, Array]) -> None:
        read = functools.partial(self._reader.read, model.signature, "", body)
        decoded = await convert_in_thread_if_large(len(body), read)
        self._start(number, _with_tensors(decoded, tensors) if tensors else decoded)

    def _start(self, number: int, decoded: DecodedRequest) -> None:
        request = _OpenAiRequest(self, number, decoded)
        self.open.add(request)
        self.engine.infer(request)


class _OpenAiRequest(Request):
    """One of an exchange's inference requests, which puts its responses and errors in the exchange's queue."""

    __slots__ = ("_exchange", "is_cut_short", "number")

    def __init__(self, exchange: OpenAiRequests, number: int, decoded: DecodedRequest) -> None:
        super().__init__(exchange.context, *decoded)
        self._exchange, self.number, self.backpressure = exchange, number, exchange.backpressure
        self.is_cut_short = False

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._enqueue(_to_arrays(header, buffers), False)

    def send_error(self, error: ServingError) -> None:
        self._enqueue(error, False)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._enqueue(_to_arrays(header, buffers), True)

    def on_finished(self) -> None:
        self._enqueue({}, True)

    def on_failed(self, error: ServingError) -> None:
        self._enqueue(error, True)

    def _enqueue(self, outcome: Outputs | ServingError, is_last: bool) -> None:
        if is_last:
            self._exchange.open.discard(self)
        self._exchange.events.put_nowait((self, {} if self.is_cut_short else outcome, is_last))


def _encoders_on_cpu(model: LoadedModel) -> int:
    """Returns the number of a model's instances if it is a Hugging Face embedder or cross-encoder on a CPU, or 0."""
    config = model.definition.config
    if config.backend != LLM or model.decoupled or any(each.kind != "KIND_CPU" for each in config.instance_group):
        return 0
    return sum(each.count for each in config.instance_group)


def _with_tensors(decoded: DecodedRequest, tensors: Mapping[str, Array]) -> DecodedRequest:
    header, id, parameters, buffers = decoded
    by_numpy_name = {each.numpy_name: each for each in reversed(datatypes.ALL)}
    specs = [TensorSpec(name, by_numpy_name[array.dtype.name], array.shape) for name, array in tensors.items()]
    header = RequestHeader(header.model_name, header.model_version, (*header.inputs, *specs), shares_inputs=True)
    return header, id, parameters, [*buffers, *(array.ravel().view("u1").data for array in tensors.values())]


def _to_arrays(header: ResponseHeader, buffers: Buffers) -> Outputs:
    """Returns a response's outputs as NumPy arrays by name, with BF16 widened to FP32."""
    arrays = {spec: to_array(spec, buffer) for spec, buffer in zip(header.outputs, buffers, strict=True)}
    return {
        spec.name: bfloat16_to_float32(each) if spec.datatype is datatypes.BF16 else each
        for spec, each in arrays.items()
    }
