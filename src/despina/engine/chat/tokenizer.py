"""The server's side of a tokenizer's process. `runtime/tokenizer_process.py` is the other."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from despina.core.errors import Code, ServingError, invalid, overloaded, quote
from despina.core.limits import MIB
from despina.core.log import logger
from despina.engine.background import convert_in_thread_if_large, spawn
from despina.runtime.tokenizer_process import LENGTH, TokenizerSource
from despina.workers.process import ChildProcess, WorkerLaunch, run_launcher

_MAX_WAITING = 4096
_MAX_CALL_BYTES = 16 * MIB
_COUNTED_AT_ONCE = 65_536  # characters
CALL_SECONDS = 10.0
_START_SECONDS = 300.0  # it may have to download
_RETRY_SECONDS = 30.0


class TokenizerProcess:
    """Runs a model's tokenizer and chat template in a process, one call at a time.

    The server cannot import transformers, and could not stop a template that ran for too long on one of its threads.
    Making it starts the process. If that ends, the next call starts another.
    """

    def __init__(self, model: str, source: TokenizerSource, launch: WorkerLaunch) -> None:
        self._subject = f"the tokenizer of model {quote(model)}"
        self._source, self._launch = source, launch
        self._process: ChildProcess | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._turn = asyncio.Lock()
        self._waiting = self._users = 0
        self._sessions = itertools.count()
        self._ended_sessions: list[int] = []  # that the process has yet to be told of
        self._start_failure: ServingError | None = None
        self._retry_at = 0.0
        self._is_closed = False
        spawn(self.call("count", text=""), self._report_failed_start)

    async def call(self, method: str, **arguments: object) -> Any:
        """Returns the result of a method of the process's TokenizerService. Raises ServingError."""
        if self._waiting >= _MAX_WAITING:
            raise overloaded(f"{_MAX_WAITING} calls wait for {self._subject}", 1)
        self._waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self._waiting -= 1
        # A caller that is cancelled leaves the call to finish, or the next would get its reply.
        task = asyncio.ensure_future(self._call(method, arguments))
        task.add_done_callback(self._end_turn)
        return await asyncio.shield(task)

    async def count(self, text: str, is_prompt: bool = False) -> int:
        """Returns a text's tokens, counted in pieces so that other calls get their turn. Raises ServingError."""
        if self._start_failure:  # a completion needs no template, so it does not wait for another attempt
            raise self._start_failure.detached()
        count = 0
        for at in range(0, len(text) or 1, _COUNTED_AT_ONCE):
            count += await self.call("count", text=text[at : at + _COUNTED_AT_ONCE], is_prompt=is_prompt and not at)
        return count

    @contextlib.contextmanager
    def session(self, keeps_state: bool) -> Iterator[int]:
        """Yields a key for a client's state in the process, which runs until then even if the model is unloaded."""
        self._users += 1
        session = next(self._sessions)
        try:
            yield session
        finally:
            if keeps_state:
                self._ended_sessions.append(session)
            self._users -= 1
            self._stop_if_unused()

    def close(self) -> None:
        self._is_closed = True
        self._stop_if_unused()

    async def _call(self, method: str, arguments: dict[str, object]) -> Any:
        if not self._streams or self._streams[0].at_eof():
            await self._start()
        data = msgspec.json.encode([method, arguments, self._ended_sessions])
        if len(data) > _MAX_CALL_BYTES:
            raise invalid(f"the prompt takes {len(data)} bytes as JSON; the limit is {_MAX_CALL_BYTES}")
        self._ended_sessions = []
        return await self._exchange(data, CALL_SECONDS)

    def _end_turn(self, task: asyncio.Future[Any]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log that of a cancelled caller
        self._turn.release()
        self._stop_if_unused()

    async def _start(self) -> None:
        self._stop()
        if self._is_closed and not self._users:
            raise ServingError(Code.UNAVAILABLE, f"{self._subject} has been unloaded")
        if self._start_failure and time.monotonic() < self._retry_at:
            raise self._start_failure.detached()
        ours, theirs = socket.socketpair()
        fd = theirs.fileno()
        arguments = ["tokenizer", fd, os.getpid()]
        self._process = ChildProcess(
            lambda _: run_launcher(self._launch, [fd], arguments), "tokenizer", lambda _: None, theirs
        )
        self._streams = await asyncio.open_connection(sock=ours)
        try:
            await self._exchange(msgspec.json.encode(self._source), _START_SECONDS)
            self._start_failure = None
        except ServingError as error:
            self._start_failure, self._retry_at = error.detached(), time.monotonic() + _RETRY_SECONDS
            self._stop()
            raise

    async def _exchange(self, data: bytes, seconds: float) -> Any:
        try:
            code, result = await asyncio.wait_for(self._send_and_receive(data), seconds)
        except (asyncio.TimeoutError, asyncio.IncompleteReadError, OSError) as error:
            self._stop()
            problem = f"took more than {seconds:g} s" if isinstance(error, asyncio.TimeoutError) else "has ended"
            raise ServingError(Code.INTERNAL, f"{self._subject} {problem}; the next call starts it again") from None
        if code is not None:
            raise ServingError(Code(code), result)
        return result

    async def _send_and_receive(self, data: bytes) -> Any:
        if not self._streams:
            raise ConnectionResetError
        reader, writer = self._streams
        writer.writelines([LENGTH.pack(len(data)), data])
        (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        reply = await reader.readexactly(size)
        return await convert_in_thread_if_large(size, msgspec.json.decode, reply)

    def _report_failed_start(self, error: ServingError) -> None:
        if not self._is_closed:
            logger.warning("chats will fail, since %s does not start: %s", self._subject, error.message)

    def _stop_if_unused(self) -> None:
        if self._is_closed and not self._users:
            self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
        if self._streams:
            self._streams[1].close()
        self._process = self._streams = None
