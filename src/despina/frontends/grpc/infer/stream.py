"""The ModelStreamInfer method: any number of requests and their responses, on one call."""

import asyncio
import collections
from collections.abc import Callable, Sequence

from despina.core.buffers import Buffer
from despina.core.errors import ServingError, shutting_down
from despina.core.limits import KIB, MIB
from despina.core.requests import NO_PARAMETERS, SEQUENCE_END, Buffers, RequestHeader, RequestParameters, ResponseHeader
from despina.engine.background import convert_in_thread, spawn
from despina.engine.inference.access import Authenticator
from despina.engine.inference.context import Api, RequestContext
from despina.engine.inference.request import Backpressure, DecodedRequest, Request, cancelled_error
from despina.frontends.engine_proxy import EngineOrProxy, as_local
from despina.frontends.grpc import calls
from despina.frontends.grpc.fields import ID_TAG, RAW_OUTPUT_TAG, field_start
from despina.frontends.grpc.infer.request import GrpcRequestReader, id_of_refused
from despina.frontends.grpc.infer.response import EncodedHeaders, encode_header
from despina.transport.grpc.service import MessageReservation, StreamingCall

# Limits on a stream's unanswered requests, with the responses that wait their turn. At either, reading pauses.
MAX_UNANSWERED_REQUESTS = 4096
MAX_UNANSWERED_BYTES = 256 * MIB

ERROR_HEADER = "triton_grpc_error"  # if "true", a request's error ends the call

_FEW_SEQUENCES = 1024
_DRAIN_POLL_SECONDS = 0.1
_CONGESTED_BYTES = 256 * KIB
_LONGEST_ERROR = 64 * KIB  # characters; well within the 4 MiB that clients take by default

# The fields of a ModelStreamInferResponse.
_ERROR_TAG = 0x0A
_RESPONSE_TAG = 0x12

# Each is one entry of a ModelInferResponse's `parameters`.
_FINAL, _NOT_FINAL = (encode_header(ResponseHeader("", "", (), {"triton_final_response": it})) for it in (True, False))

_UNREAD = RequestHeader("", "", ())  # of a request that could not be read

# A message in pieces, or an error that is to end the call.
_StreamOutput = Sequence[Buffer] | ServingError


class StreamInferMethod:
    """What all ModelStreamInfer calls share. `open` makes the receiver of one call's messages."""

    def __init__(self, engine: EngineOrProxy, authenticator: Authenticator) -> None:
        self.authenticator = authenticator
        self.engine = engine
        self.reader = GrpcRequestReader()
        self.descriptions = EncodedHeaders()

    def open(self, call: StreamingCall) -> "_InferStream":
        return _InferStream(self, call)


class _InferStream:
    """The receiver of one ModelStreamInfer call. Responses keep their requests' order, except a decoupled model's."""

    def __init__(self, method: StreamInferMethod, call: StreamingCall) -> None:
        self._engine = as_local(method.engine)
        self._reader = method.reader
        self._call = call
        self.descriptions = method.descriptions
        self.errors_end_call = call.metadata.get(ERROR_HEADER, "").lower() == "true"
        self._backpressure = Backpressure()
        self._unanswered: set[_StreamRequest] = set()
        self._unanswered_bytes = 0
        self._in_order: collections.deque[_StreamRequest] = collections.deque()  # the requests answered in order
        self._decoding = False
        self._cancel_wait: Callable[[], None] | None = None  # while a request waits for its model to load on demand
        self._half_closed = False
        self._winding_down = False
        self._closed = False
        self._sequences: dict[tuple[str, int | str], RequestHeader] = {}  # used on this call, and not ended
        self._prune_sequences_at = _FEW_SEQUENCES
        self._drain_timer: asyncio.TimerHandle | None = None
        call.flow_controller = self
        call.on_cancel = self._close
        self._context = method.authenticator.context(call.metadata, call.deadline_ns)
        if refusal := self._context.denied.get(Api.INFERENCE):
            self._abort(refusal)

    # Called by the transport.

    def message(self, data: Buffer) -> None:
        """Decodes a request and submits it: at once, or from a thread if it is large."""
        try:
            decoded = self._reader.read(data)
        except ServingError as error:
            self._refuse(data, error)
            return
        if isinstance(decoded, tuple):
            self._submit(decoded, len(data), self._call.take_reservation())
        else:
            self._decoding = True  # later requests wait, since those of a sequence must keep their order
            spawn(self._read_in_thread(data, decoded, self._call.take_reservation()), self._abort)

    def end(self) -> None:
        self._half_closed = True
        self._finish_if_done()

    def is_full(self) -> bool:
        return (
            self._decoding
            or self._cancel_wait is not None
            or len(self._unanswered) >= MAX_UNANSWERED_REQUESTS
            or self._unanswered_bytes >= MAX_UNANSWERED_BYTES
        )

    def unanswered(self) -> int:
        return len(self._unanswered)

    def sent(self) -> None:
        if self._backpressure.held and self._call.unsent_bytes <= _CONGESTED_BYTES:
            self._backpressure.release()

    def wind_down(self) -> None:
        self._winding_down = True
        self._finish_if_done()

    # Called by this stream's requests.

    def put(self, request: "_StreamRequest", output: _StreamOutput) -> None:
        """Sends a request's output, or holds it until the requests before that one have been answered."""
        if request.held_outputs is None:
            self._emit(output)
            return
        request.held_outputs.append(output)
        size = 0 if isinstance(output, ServingError) else sum(map(len, output))
        request.size += size
        self._unanswered_bytes += size

    def on_request_ended(self, request: "_StreamRequest") -> None:
        """Frees a finished request, sends the output that waited behind it, and resumes reading if there is room."""
        if request.reservation:
            request.reservation.release()
        in_order = self._in_order
        was_full = self.is_full()
        if request.backpressure:
            self._forget(request)
        while in_order and in_order[0].has_ended:
            self._forget(in_order.popleft())
            if in_order:
                waiting, in_order[0].held_outputs = in_order[0].held_outputs, None
                for output in waiting or ():
                    self._emit(output)
        if was_full:
            asyncio.get_running_loop().call_soon(self._call.resume)  # not now: the engine is in mid-batch
        self._finish_if_done()

    async def _read_in_thread(
        self, data: Buffer, read: Callable[[], DecodedRequest], reservation: MessageReservation | None
    ) -> None:
        """Decodes a large request on a thread and submits it, and then lets the call read on."""
        try:
            decoded = await convert_in_thread(len(data), read)
        except ServingError as error:
            self._refuse(data, error)
        else:
            if not self._closed:
                if reservation:
                    reservation.resize(sum(map(len, decoded[3])))
                self._submit(decoded, len(data), reservation)
                reservation = None  # now the request's
        finally:
            if reservation:
                reservation.release()
        self._decoding = False
        self._call.resume()
        self._finish_if_done()

    def _submit(
        self, decoded: DecodedRequest, size: int, reservation: MessageReservation | None, may_wait: bool = True
    ) -> None:
        """Passes a decoded request to the engine. During a drain, only one that continues a sequence is let in."""
        header, _, parameters, _ = decoded
        try:
            decoupled = self._engine.find(self._context, header.model_name, header.model_version).decoupled
        except ServingError:
            if may_wait and self._wait_for_model(decoded, size, reservation):
                return
            decoupled = False  # the engine is about to refuse it
        if parameters.correlation_id:
            self._track_sequence(header, parameters)
        request = self._add(decoded, size, decoupled)
        request.reservation = reservation
        if self._winding_down and not parameters.continues_sequence:
            request.fail(shutting_down())
            return
        self._engine.infer(request)
        request.admitted = True

    def _wait_for_model(self, decoded: DecodedRequest, size: int, reservation: MessageReservation | None) -> bool:
        """Holds a request, and the call's later ones, while its model loads on demand. False if no load would help.

        Only the loaded model tells whether its responses take their turn among the others.
        """

        def on_done(error: ServingError | None) -> None:
            self._cancel_wait = None
            if error or self._closed:
                request = self._add(decoded, size, decoupled=False)
                request.reservation = reservation
                request.fail(error or cancelled_error())
            else:
                self._submit(decoded, size, reservation, may_wait=False)
            asyncio.get_running_loop().call_soon(self._call.resume)

        header, _, parameters, _ = decoded
        try:
            self._cancel_wait = self._engine.when_loaded(
                self._context, header.model_name, header.model_version, on_done, parameters.timeout_us
            )
        except ServingError as error:
            on_done(error.detached())
            return True
        return self._cancel_wait is not None

    def _track_sequence(self, header: RequestHeader, parameters: RequestParameters) -> None:
        """Records that this call has used or ended a sequence, so that a drain can wait for those still open."""
        if parameters.flags & SEQUENCE_END:
            self._sequences.pop((header.model_name, parameters.correlation_id), None)
            return
        if len(self._sequences) >= self._prune_sequences_at:  # some are never ended
            self._prune_sequences_at = 2 * self._count_open_sequences() + _FEW_SEQUENCES
        self._sequences[header.model_name, parameters.correlation_id] = header

    def _count_open_sequences(self) -> int:
        """Forgets this call's sequences that have ended or timed out, and returns how many remain."""
        self._sequences = {
            key: each for key, each in self._sequences.items() if self._engine.router.is_sequence_open(each, key[1])
        }
        return len(self._sequences)

    def _refuse(self, data: Buffer, error: ServingError) -> None:
        """Answers a message that could not be decoded with an error, in its turn."""
        self._add((_UNREAD, id_of_refused(data), NO_PARAMETERS, []), len(data), decoupled=False).fail(error)

    def _add(self, decoded: DecodedRequest, size: int, decoupled: bool) -> "_StreamRequest":
        """Makes a request and counts it as unanswered. Unless `decoupled`, it is answered in order."""
        request = _StreamRequest(self, self._context, decoded, size, self._backpressure if decoupled else None)
        self._unanswered.add(request)
        self._unanswered_bytes += size
        if not decoupled:
            if self._in_order:
                request.held_outputs = []
            self._in_order.append(request)
        return request

    def _forget(self, request: "_StreamRequest") -> None:
        self._unanswered.remove(request)
        self._unanswered_bytes -= request.size

    def _emit(self, output: _StreamOutput) -> None:
        """Writes a message to the call, with backpressure if the client lags; or ends the call, given an error."""
        if isinstance(output, ServingError):
            self._abort(output)
            return
        call = self._call
        call.send(*output)
        if call.unsent_bytes > _CONGESTED_BYTES:
            self._backpressure.hold()

    def _finish_if_done(self) -> None:
        """Ends the call once all is answered: if the client has finished, or in a drain with no sequence open."""
        if self._unanswered or self._decoding or self._cancel_wait:
            return
        if self._half_closed:
            self._call.finish()
        elif self._winding_down and not self._closed:
            if self._drain_timer:
                self._drain_timer.cancel()
            if self._count_open_sequences():  # polled, since nothing reports that one has timed out
                self._drain_timer = asyncio.get_running_loop().call_later(_DRAIN_POLL_SECONDS, self._finish_if_done)
            else:
                self._abort(shutting_down())

    def _abort(self, error: ServingError) -> None:
        calls.fail(self._call, error)
        self._close()

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            # Not now: the engine may be in the middle of one of these very requests.
            asyncio.get_running_loop().call_soon(self._cancel_all)

    def _cancel_all(self) -> None:
        if self._cancel_wait:
            self._cancel_wait()
        for request in list(self._unanswered):
            request.cancel()
        self._backpressure.release()


class _StreamRequest(Request):
    """One request of a ModelStreamInfer call, which encodes its responses and errors as that call's messages."""

    __slots__ = ("_id_field", "_stream", "admitted", "held_outputs", "reservation", "size")

    def __init__(
        self,
        stream: _InferStream,
        context: RequestContext,
        decoded: DecodedRequest,
        size: int,
        backpressure: Backpressure | None,
    ) -> None:
        header, request_id, parameters, buffers = decoded
        super().__init__(context, header, request_id, parameters, buffers)
        self._stream = stream
        self._id_field = field_start(ID_TAG, len(request_id)) + request_id if request_id else b""
        self.size = size
        self.backpressure = backpressure
        self.reservation: MessageReservation | None = None
        self.admitted = False
        self.held_outputs: list[_StreamOutput] | None = None  # a list for as long as it is not this request's turn

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._put_response(header, buffers, _NOT_FINAL)

    def _put_response(self, header: ResponseHeader, buffers: Buffers, flag: bytes) -> None:
        """Encodes a response, with the `flag` that says whether it is final, and gives it to the stream."""
        stream = self._stream
        description = stream.descriptions.get(header) + flag + self._id_field
        parts: list[Buffer] = [b"", description]
        size = len(description)
        for buffer in buffers:
            start = field_start(RAW_OUTPUT_TAG, len(buffer))
            parts += (start, buffer)
            size += len(start) + len(buffer)
        parts[0] = field_start(_RESPONSE_TAG, size)
        stream.put(self, parts)

    def send_error(self, error: ServingError) -> None:
        self._put_error(error, _NOT_FINAL)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._put_response(header, buffers, _FINAL)
        self._stream.on_request_ended(self)

    def on_finished(self) -> None:
        if self.parameters.wants_empty_final:
            self._stream.put(self, self._empty_response(_FINAL))
        self._stream.on_request_ended(self)

    def on_failed(self, error: ServingError) -> None:
        # As from Triton, a refusal has only the id, and never ends the call.
        self._put_error(error, _FINAL if self.admitted else b"")
        self._stream.on_request_ended(self)

    def _put_error(self, error: ServingError, flag: bytes) -> None:
        """Sends an error as a message, or ends the call if the client asked for that. A refusal has no `flag`."""
        if flag and self._stream.errors_end_call:
            self._stream.put(self, error.detached())
            return
        text = error.message or error.code.name  # without a text, clients would take it for a response
        if len(text) > _LONGEST_ERROR:
            text = f"{text[: _LONGEST_ERROR // 2]} [...] {text[-_LONGEST_ERROR // 2 :]}"
        response = self._empty_response(flag) if flag else _field(_RESPONSE_TAG, self._id_field)
        self._stream.put(self, (*_field(_ERROR_TAG, text.encode(errors="replace")), *response))

    def _empty_response(self, flag: bytes) -> tuple[bytes, bytes]:
        names = encode_header(ResponseHeader(self.header.model_name, self.header.model_version, (), {}))
        return _field(_RESPONSE_TAG, names + flag + self._id_field)


def _field(tag: int, value: bytes) -> tuple[bytes, bytes]:
    return field_start(tag, len(value)), value
