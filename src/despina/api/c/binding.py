"""The Python end of libdespina, which calls only this module. Pointers are integers, and text is UTF-8.

The paths for a GPU's memory have not run on one.
"""

import collections
import functools
import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from despina.api.c.callback_threads import CallbackThreads
from despina.api.engine_thread import EngineThread
from despina.api.submission import Outcome, SchedulingFields, Submission, buffer_of, header_for, parameters_for
from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.c_api import (
    Chunk,
    Input,
    check_size,
    describe_error,
    describe_parameters,
    describe_specs,
    version_text,
)
from despina.core.errors import Code, ServingError, invalid, quote
from despina.core.memo import Memo
from despina.core.requests import RequestHeader, ResponseHeader
from despina.engine.engine import Engine
from despina.repository.stores.location import parse_location
from despina.runtime.gpu import driver
from despina.runtime.gpu.arrays import GpuArray, array_at

# What the library and this module expect of each other. sdk/c/internal.h has the same number.
BRIDGE_VERSION = 1

# A request's model, version, inputs, outputs and scheduling.
RequestDescription = tuple[str, int, tuple[Input, ...], tuple[str, ...], SchedulingFields]
Respond = Callable[[int, bool, int, object, object], None]

_BYTE = np.dtype(np.uint8)
_CACHE_JSON = "--cache-json="  # Triton's API gives a cache's settings as one object

# Functions of the library: one makes a response and passes it to the program, the other releases the request.
_respond: Respond
_release: Callable[[int], None]

_headers: Memo[tuple[Any, ...], RequestHeader] = Memo()
_descriptions: Memo[ResponseHeader, tuple[Any, ...]] = Memo()


describe = describe_error  # the library calls it for each exception


def connect(version: int, respond: Respond, release: Callable[[int], None]) -> None:
    """Takes the library's two callbacks, after checking that it was built from this release."""
    global _respond, _release
    if version != BRIDGE_VERSION:
        raise ServingError(Code.UNSUPPORTED, "libdespina was built from another release; run `despina sdk` again")
    _respond, _release = respond, release


def copy_to_gpu(source: Buffer, address: int, gpu: int) -> None:
    with driver.current(gpu):
        driver.synchronize_stream(None)  # the program may have prepared its buffer on the default stream
    driver.copy(gpu, address, np.frombuffer(source, _BYTE).ctypes.data, len(source))


class Server:
    """The object behind a TRITONSERVER_Server. C calls its methods by name, and gets numbers, or text as bytes."""

    def __init__(self, flags: Sequence[bytes]) -> None:
        self._engine_thread = EngineThread([each for flag in flags for each in _expand_cache_json(os.fsdecode(flag))])
        self._call_engine = self._engine_thread.call_engine
        self._callback_threads = CallbackThreads(self._engine_thread)

    def stop(self) -> None:
        self._engine_thread.stop()
        self._callback_threads.add_thread_if_needed()

    def close(self) -> None:
        self.stop()
        self._callback_threads.close()

    def is_live(self) -> bool:
        return self._engine_thread.is_serving

    def is_ready(self) -> bool:
        return self.is_live() and self._call_engine(Engine.is_ready)

    def is_model_ready(self, name: str, version: int) -> bool:
        return self.is_live() and self._engine_thread.is_model_ready(name, version_text(version))

    def batches(self, name: str, version: int) -> bool:
        """Returns whether the model takes batches. C also calls it to check that the model serves."""
        return self._engine_thread.find_model(name, version_text(version)).signature.max_batch_size > 0

    def is_decoupled(self, name: str, version: int) -> bool:
        return self._engine_thread.find_model(name, version_text(version)).decoupled

    def label(self, name: str, version: int, output: str, index: int) -> bytes:
        labels = self._engine_thread.find_model(name, version_text(version)).labels.get(output, ())
        return labels[index].encode() if index < len(labels) else b""

    def metadata(self) -> bytes:
        return _dump_json(self._call_engine(Engine.metadata))

    def model_metadata(self, name: str, version: int) -> bytes:
        return _dump_json(self._call_engine(Engine.model_metadata, name, version_text(version)))

    def model_config(self, name: str, version: int) -> bytes:
        return _dump_json(self._engine_thread.find_model(name, version_text(version)).definition.config.json)

    def statistics(self, name: str, version: int) -> bytes:
        return _dump_json(self._call_engine(Engine.statistics, name, version_text(version)))

    def index(self, only_ready: bool) -> bytes:
        return _dump_json(self._call_engine(Engine.index, only_ready))

    def metrics(self) -> bytes:
        return self._engine_thread.render_metrics().encode(errors="replace")

    def load(self, name: str, parameters: dict[str, object]) -> None:
        self._engine_thread.load_model(name, parameters)

    def unload(self, name: str, dependents: bool) -> None:
        self._call_engine(Engine.unload, name, dependents)

    def poll(self) -> None:
        self._call_engine(Engine.poll)

    def add_repository(self, path: bytes, names: dict[str, object]) -> None:
        if not all(isinstance(name, str) for name in names.values()):
            raise invalid(f"a name mapping takes string parameters, got {quote(names)}")
        self._call_engine(Engine.add_repository, parse_location(os.fsdecode(path)), names)

    def remove_repository(self, path: bytes) -> None:
        self._call_engine(Engine.remove_repository, parse_location(os.fsdecode(path)))

    def prepare(
        self,
        request: int,
        recipient: int,
        request_id: str,
        described: RequestDescription,
        parameters: dict[str, object],
        data: Sequence[bytes | Sequence[Chunk]],
    ) -> "_CSubmission":
        """Builds the submission for a C request. Small inputs come as bytes, and the others as chunks of memory."""
        loan = None
        buffers: list[Any] = [*data]
        for position, given in enumerate(data):
            if not isinstance(given, bytes):
                loan = loan or _InputLoan()
                buffers[position] = self._join_chunks(described[2][position], given, loan)
        is_lent = loan is not None and loan.is_borrowed
        key = described[:4], is_lent, *map(len, buffers)
        if (header := _headers.get(key)) is None:
            header = _headers.remember(key, _build_checked_header(described, buffers, is_lent), len(repr(key)))
        decoded = header, request_id.encode(), parameters_for(described[4], parameters), buffers
        call = _CSubmission(self._engine_thread, decoded, streams=True)
        call.attach(self._callback_threads, request, recipient, loan if is_lent else None)
        return call

    def _join_chunks(self, described: Input, chunks: Sequence[Chunk], loan: "_InputLoan") -> Buffer:
        """Returns an input's chunks as one buffer: the program's own memory if it can be borrowed, or else a copy."""
        check_size(described, size := sum(length for _, length, _ in chunks))  # before any is read
        arrays = [
            array_at(address, (length,), _BYTE, loan)
            if gpu < 0
            else GpuArray.from_pointer(address, (length,), _BYTE, gpu, None).to_host()
            for address, length, gpu in chunks
        ]
        if len(arrays) == 1:
            buffer, is_shared = buffer_of(self._engine_thread, arrays[0])
            loan.is_borrowed |= is_shared
            return buffer
        block = self._engine_thread.allocate(size)
        np.concatenate(arrays, out=np.frombuffer(block, _BYTE))
        return block


class _InputLoan:
    """The owner of every view of a program's input memory. When it is freed, the program gets the memory back."""

    is_borrowed = False  # the memory was borrowed, and not copied
    on_return: Callable[[], None] | None = None

    def __del__(self) -> None:
        if self.on_return:
            self.on_return()


class _CSubmission(Submission):
    """A C program's request in flight. Its callbacks run in order, on whichever callback thread is free."""

    __slots__ = ("_busy", "_callback_threads", "_callbacks", "_holds", "_recipient", "_request")

    def attach(self, threads: CallbackThreads, request: int, recipient: int, loan: _InputLoan | None) -> None:
        """Links this to the C request and recipient, by their addresses, and to the loan of its inputs."""
        self._callback_threads, self._request, self._recipient = threads, request, recipient
        self._callbacks: collections.deque[Callable[[], None]] = collections.deque()
        self._busy = threading.Lock()
        self._holds = 2 if loan else 1  # what has to end before the request is released: itself, and its loan
        if loan:
            loan.on_return = functools.partial(self._queue_callback, self._on_loan_returned)

    def start(self) -> None:
        try:
            self.submit_checked()
        except ServingError:
            self.buffers = []  # the loan refers back to this
            raise

    def deliver(self, outcome: Outcome, final: bool) -> None:
        self._queue_callback(functools.partial(self._respond_with, outcome, final))

    def _queue_callback(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self._callback_threads.submit(self._run_callbacks)

    def _run_callbacks(self) -> None:
        while self._callbacks and self._busy.acquire(blocking=False):
            try:
                while self._callbacks:
                    self._callbacks.popleft()()
            finally:
                self._busy.release()

    def _respond_with(self, outcome: Outcome, final: bool) -> None:
        """Passes one outcome to the program's response callback, and releases the request if that is due."""
        # The request goes back first, so that a program which waits only for the response may use it again.
        self._holds -= final
        released = self._request if final and not self._holds else 0
        if type(outcome) is tuple:
            header, buffers = outcome
            _respond(self._recipient, final, released, _descriptions.get(header) or _describe_response(header), buffers)
        else:
            error = describe(outcome) if isinstance(outcome, ServingError) else None
            _respond(self._recipient, final, released, None, error)
        if not final:
            self.mark_read(outcome)

    def _on_loan_returned(self) -> None:
        """Notes that the inputs are no longer borrowed, and releases the request if its last response has gone."""
        self._holds -= 1
        if not self._holds:
            _release(self._request)


def _build_checked_header(described: RequestDescription, buffers: Sequence[Buffer], is_lent: bool) -> RequestHeader:
    name, version, inputs, outputs, _ = described
    for each, buffer in zip(inputs, buffers, strict=True):
        check_size(each, len(buffer))
    named = tuple((each, datatypes.BY_CODE[code].name, shape) for each, code, shape in inputs)
    return header_for((name, version_text(version)), named, outputs, shares_inputs=is_lent)


def _describe_response(header: ResponseHeader) -> tuple[Any, ...]:
    """Returns a response's version, outputs and parameters as the tuples that response.c reads."""
    description = int(header.model_version), describe_specs(header.outputs), describe_parameters(header.parameters)
    return _descriptions.remember(header, description, len(repr(description)))


def _expand_cache_json(flag: str) -> list[str]:
    """Expands --cache-json into one --cache-config for each setting. Any other flag stays as it is."""
    if not flag.startswith(_CACHE_JSON):
        return [flag]
    cache, _, text = flag.removeprefix(_CACHE_JSON).partition(",")
    try:
        settings = json.loads(text).items()
    except (ValueError, AttributeError):
        example = '{"size": 1048576}'
        raise invalid(f"the config of the cache {quote(cache)} must be a JSON object, such as {example}") from None
    return [f"--cache-config={cache},{key}={value}" for key, value in settings]


def _dump_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
