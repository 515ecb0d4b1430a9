"""The channel of a worker that has a process of its own."""

import collections
import contextlib
import gc
import mmap
import os
import select
import socket
import threading
from collections.abc import Callable
from time import monotonic_ns, sleep
from typing import Final

from despina.core.busy_poll import BusyPoll
from despina.core.ipc.arena import Heap
from despina.core.ipc.codec import FrameCodec
from despina.core.ipc.frames import BatchFrame, CommandFrame, Frame, LogSettingsFrame, ReturnsFrame
from despina.core.limits import KIB
from despina.runtime.channel.base import Channel, Task

_READ_BYTES: Final = 256 * KIB
_COLLECT_SECONDS: Final = 2.0
_READER_EXIT_SECONDS: Final = 1.0


class SocketChannel(Channel):
    """A channel over a socket pair. It has no reader thread, since handing each batch over would cost a switch.

    Whichever thread is waiting reads the socket, and leaves frames that are not its own in their mailboxes.
    """

    def __init__(
        self, sock: socket.socket, heap: Heap, busy_poll_ns: int, on_log_settings: Callable[[bytes], None]
    ) -> None:
        super().__init__()
        self._socket = sock
        self._codec = FrameCodec(heap)
        self._busy_poll = BusyPoll(busy_poll_ns)
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._on_log_settings = on_log_settings  # called by whichever thread reads
        self._buffer = memoryview(mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE))  # its pages cost nothing until used
        self._sending = threading.Lock()
        self._collecting = threading.Lock()
        self._wanted: threading.Semaphore | None = None
        self._reader: threading.Thread | None = None
        self._reading = False
        self._waiting = 0
        self._mailboxes: dict[int, collections.deque[Task]] = collections.defaultdict(collections.deque)
        self._postponed: collections.deque[Frame] = collections.deque()

    def receive(self, instance: int, last_batch_size: int) -> Task | None:
        with self._lock:
            mailbox = self._mailboxes[instance]
            while not mailbox:
                if self.ended:
                    return None
                self._read_or_wait(last_batch_size)
            return mailbox.popleft()

    def share_mailbox(self, instance: int, slots: list[int]) -> None:
        with self._lock:
            for slot in slots:
                self._mailboxes[slot] = self._mailboxes[instance]

    def wait_until(self, condition: Callable[[], object]) -> None:
        with self._lock:
            while not (self.ended or condition()):
                self._read_or_wait()

    def poll(self) -> None:
        with self._lock:
            if not self._reading and not self.ended:
                self._read(socket.MSG_DONTWAIT)

    def send(self, frame: Frame, before: Frame | None = None) -> None:
        with self._sending:
            try:
                earlier = self._codec.encode(before) if before else b""
                self._socket.sendall(earlier + self._codec.encode(frame))
            except ConnectionError:
                pass  # the server has gone, which `receive` reports
        if self._postponed:
            self._send_postponed()

    def send_soon(self, frame: Frame) -> None:
        self._postponed.append(frame)
        self._send_postponed()

    def return_loans(self) -> None:
        if self._codec.returns_due:
            self.send(ReturnsFrame())

    def ensure_reader(self) -> None:
        """Wakes or starts the thread that reads for coroutines, since an event loop cannot wait on the socket."""
        if self._wanted is None:
            self._wanted = threading.Semaphore(0)
            self._reader = threading.Thread(target=self._read_for_coroutines, args=[self._wanted], daemon=True)
            self._reader.start()
        self._wanted.release()

    def stop_reader(self) -> None:
        """Ends the thread that reads for coroutines, unless one of them is waiting."""
        wanted, reader = self._wanted, self._reader
        if wanted is not None and reader is not None and not self.wakers:
            self._wanted = None
            wanted.release()
            reader.join(_READER_EXIT_SECONDS)

    def ensure_collector(self) -> None:
        if self._collecting.acquire(blocking=False):
            threading.Thread(target=self._collect_while_open, daemon=True).start()

    def _read_for_coroutines(self, wanted: threading.Semaphore) -> None:
        while wanted.acquire() and self._wanted is wanted:
            self.wait_until(lambda: not self.wakers)
            while self.ended and self.wakers:
                self.wakers.popitem()[1]()

    def _collect_while_open(self) -> None:
        """Collects garbage while senders are open: an idle worker would never free one dropped in a cycle."""
        while True:
            sleep(_COLLECT_SECONDS)
            if self.windows:
                gc.collect()
                continue
            self._collecting.release()
            if not (self.windows and self._collecting.acquire(blocking=False)):
                return

    def _send_postponed(self) -> None:
        while self._postponed and self._sending.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError, IndexError):
                    self._socket.sendall(self._codec.encode(self._postponed.popleft()))
            finally:
                self._sending.release()

    def _read_or_wait(self, last_batch_size: int = 0) -> None:
        """Reads from the socket, or waits for the thread that is reading it. The caller holds the lock."""
        if self._reading:
            self._waiting += 1
            self._changed.wait()
            self._waiting -= 1
        else:
            self._read(0, last_batch_size)

    def close_in_child(self) -> None:
        """Closes the socket in a forked child, which must not keep the channel open after the worker's death."""
        with contextlib.suppress(OSError):
            self._socket.close()

    def _busy_poll_socket(self) -> None:
        while not self._readable.poll(0):
            if (now_ns := monotonic_ns()) >= self._busy_poll.until_ns:
                self._busy_poll.give_up(now_ns)
                return
            os.sched_yield()  # the server may need this very core

    def _read(self, flags: int, last_batch_size: int = 0) -> None:
        """Reads from the socket once, and routes the frames. The caller holds the lock, which is released meanwhile."""
        self._reading = True
        self._lock.release()
        frames: list[Frame] = []
        try:
            if not flags and self._busy_poll.begin(monotonic_ns(), last_batch_size):
                self._busy_poll_socket()
            data = self._buffer[: self._socket.recv_into(self._buffer, 0, flags)].tobytes()
            if not flags:
                self._busy_poll.end(monotonic_ns())
            self.ended = not data
            frames = self._codec.feed(data)
        except BlockingIOError:
            pass
        except ConnectionError:
            self.ended = True
        finally:
            self._lock.acquire()
            self._reading = False
        for frame in frames:
            if isinstance(frame, BatchFrame):
                if self._cancelled:
                    self._cancelled.pop(frame.instance, None)
                self._mailboxes[frame.instance].append(frame)
            elif isinstance(frame, CommandFrame):
                self._mailboxes[frame.number].append(frame)
            elif isinstance(frame, LogSettingsFrame):
                self._on_log_settings(frame.body)
            else:
                self._handle_control_frame(frame)
        if self._waiting:
            self._changed.notify_all()
