"""A worker in a process of its own, behind a socket pair."""

import asyncio
import dataclasses
import os
import socket
from time import monotonic_ns
from typing import Any, Final

from despina.core.busy_poll import BusyPoll
from despina.core.ipc import wire
from despina.core.ipc.arena import Heap, OwnedArena
from despina.core.ipc.codec import FrameCodec
from despina.core.ipc.frames import AnswerFrame, BatchFrame, Frame, LogSettingsFrame, ReturnsFrame
from despina.core.ipc.return_timer import ReturnTimer
from despina.core.limits import KIB, MIB
from despina.core.log import LogSettings, logger
from despina.workers.process import ChildProcess, WorkerLaunch, start_worker_process
from despina.workers.worker import Worker, WorkerHost

_POLL_BYTES: Final = 64 * KIB
_LAST_READ_BYTES: Final = 16 * MIB  # more than the socket holds


class BusyPoller:
    """Keeps the event loop awake while a worker's frame is due, with a callback. The loop still serves its sockets."""

    __slots__ = ("_call_soon", "_is_scheduled", "_poll")

    def __init__(self, usual_ns: int) -> None:
        self._poll = BusyPoll(usual_ns)
        self._call_soon = asyncio.get_running_loop().call_soon
        self._is_scheduled = False

    def expect_frame(self) -> None:
        """Starts to poll, if BusyPoll judges that worthwhile."""
        if not self._poll.began_ns and self._poll.begin(monotonic_ns()) and not self._is_scheduled:
            self._is_scheduled = True
            self._call_soon(self._poll_once)

    def frame_came(self) -> None:
        if self._poll.began_ns:
            self._poll.end(monotonic_ns())

    def _poll_once(self) -> None:
        poll = self._poll
        if poll.until_ns and (now_ns := monotonic_ns()) >= poll.until_ns:
            poll.give_up(now_ns)
        if poll.until_ns:
            os.sched_yield()  # the worker may need this very core
            self._call_soon(self._poll_once)
        else:
            self._is_scheduled = False


class ProcessWorker(Worker):
    """A Worker that is a child process. It is also the asyncio protocol of the socket to that process."""

    def __init__(self, arena: OwnedArena, heap: Heap, host: WorkerHost, label: str, launch: WorkerLaunch) -> None:
        super().__init__(host, label)
        self.template = launch.template
        lease = arena.lease()
        self._codec = FrameCodec(heap, lease, ReturnTimer(self._loop, self._return_loans).start)
        self._busy_poller = BusyPoller(launch.busy_poll_ns)
        self._transport: asyncio.Transport | None = None
        logger.debug("starting a worker for model '%s', with %d CPU(s)", label, launch.cpus)
        self._socket, theirs = socket.socketpair()
        self._process: ChildProcess | None = start_worker_process(
            theirs, arena.fd, lease.base, launch, label, self._exited
        )

    async def connect(self) -> None:
        protocol: Any = self
        await self._loop.create_unix_connection(lambda: protocol, sock=self._socket)

    def send(self, frame: Frame) -> None:
        if self._transport is not None:
            self._transport.write(self._codec.encode(frame))
            if isinstance(frame, (BatchFrame, AnswerFrame)):  # the worker will send a frame as soon as it can
                self._busy_poller.expect_frame()

    def set_log(self, settings: LogSettings) -> None:
        self.send(LogSettingsFrame(0, wire.dump_json(dataclasses.asdict(settings))))

    def poll(self) -> None:
        self._read_now(_POLL_BYTES)

    def _read_now(self, limit: int) -> None:
        if self._transport and not self._receiving:
            try:
                data = self._socket.recv(limit, socket.MSG_DONTWAIT)
            except OSError:
                return
            self.data_received(data)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self.exit_error:
            transport.abort()

    def data_received(self, data: bytes) -> None:
        self._busy_poller.frame_came()
        if not self.exit_error:
            self._receive(self._codec.feed(data))

    def eof_received(self) -> None:
        """Does nothing, so the transport closes."""

    def pause_writing(self) -> None:
        """Does nothing: what is sent is bounded by the batches and calls in progress."""

    def resume_writing(self) -> None:
        """Does nothing, since writing is never paused."""

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if not self._stopping:
            self._kill()  # it is dying already, or else of no more use

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    def _end_channel(self) -> bool:
        transport, self._transport = self._transport, None
        if transport:
            transport.write_eof()
        return transport is not None

    def _exited(self, how: str) -> None:
        self._process = None
        try:
            self._read_now(_LAST_READ_BYTES)  # news of the exit can overtake the worker's last frames
        finally:
            if self._transport:
                self._transport.abort()
                self._transport = None
            self._codec.close()
            super()._exited(how)

    def _return_loans(self) -> None:
        """Tells the worker which of its arena blocks the server is done with, if no other frame has said so."""
        if self._codec.returns_due:
            self.send(ReturnsFrame())
