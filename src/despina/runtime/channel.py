"""A worker's end of its channel."""

import collections
import contextlib
import socket
import threading
from collections.abc import Sequence

from despina.core.arena import Heap
from despina.core.buffers import Buffer
from despina.core.frames import CANCEL, POSITION, RETURNS, Frame, FrameCodec
from despina.core.limits import KIB

_READ_BYTES = 64 * KIB


class Channel:
    """Shared by the worker's instance threads.

    No thread exists only to read, since handing each batch over would cost a thread switch. Whichever
    thread is waiting reads the socket, and leaves frames that are not its own in their mailboxes.
    """

    def __init__(self, sock: socket.socket, heap: Heap) -> None:
        self._socket = sock
        self._codec = FrameCodec(heap)
        self._sending = threading.Lock()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._reading = False
        self._waiting = 0
        self._ended = False
        self._mailboxes: dict[int, collections.deque[Frame]] = collections.defaultdict(collections.deque)
        self._cancelled: dict[int, set[int]] = collections.defaultdict(set)

    def receive(self, instance: int) -> Frame | None:
        """The next frame for `instance`, or None once the server has closed the channel."""
        with self._lock:
            mailbox = self._mailboxes[instance]
            while not mailbox:
                if self._ended:
                    return None
                if self._reading:
                    self._waiting += 1
                    self._changed.wait()
                    self._waiting -= 1
                else:
                    self._read(0)
            return mailbox.popleft()

    def is_cancelled(self, instance: int, position: int) -> bool:
        """Whether the client of that request, in the batch that `instance` is running, has given up."""
        with self._lock:
            if not self._reading and not self._ended:
                self._read(socket.MSG_DONTWAIT)
            return self._ended or position in self._cancelled[instance]

    def send(self, kind: int, instance: int, parts: Sequence[Buffer]) -> None:
        with self._sending:
            try:  # noqa: SIM105 - contextlib.suppress is too slow for this path
                self._socket.sendall(self._codec.encode(kind, instance, parts))
            except ConnectionError:
                pass  # the server has gone, which `receive` reports

    def return_loans(self) -> None:
        if self._codec.returns_due:
            self.send(RETURNS, 0, ())

    def abandon(self) -> None:
        """For a forked child of the worker, which must not keep the channel open after the worker's death."""
        with contextlib.suppress(OSError):
            self._socket.close()

    def _read(self, flags: int) -> None:
        """Reads once. The lock is held before and after, but not meanwhile."""
        self._reading = True
        self._lock.release()
        frames: list[Frame] = []
        try:
            data = self._socket.recv(_READ_BYTES, flags)
            self._ended = not data
            frames = self._codec.feed(data)
        except BlockingIOError:
            pass
        except ConnectionError:
            self._ended = True
        finally:
            self._lock.acquire()
            self._reading = False
        for frame in frames:
            kind, instance, parts = frame
            if kind == CANCEL:
                self._cancelled[instance].update(POSITION.unpack(parts[0]))
            elif kind != RETURNS:
                if self._cancelled:
                    self._cancelled.pop(instance, None)
                self._mailboxes[instance].append(frame)
        if self._waiting:
            self._changed.notify_all()
