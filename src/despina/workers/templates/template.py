"""The server's handle on a template. A worker that it forks becomes the server's own child, and may outlive it."""

import contextlib
import ctypes
import json
import os
import select
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from despina.runtime.forking.loop import MESSAGE_BYTES, READY, ForkRequest

_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_LONGEST_TITLE = 256
_GIVE_UP_CHECK_MS = 50

_libc = ctypes.CDLL(None)
_adopting = threading.Lock()  # the setting is the whole process's


def can_fork_workers() -> bool:
    """Returns whether this system lets the server adopt a template's forks, as Linux does."""
    return sys.platform == "linux" and not _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(ctypes.c_int()))


class ForkedProcess:
    """An adopted worker, with the members of `subprocess.Popen` that the server uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def wait(self) -> int:
        try:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # an embedding program ignores SIGCHLD, or has reaped it
            self.returncode = 0
        return self.returncode


class Template:
    """The control socket of a template. Whoever starts its process passes it `theirs`, and then closes that."""

    is_optional = False  # whether a new interpreter will do if it cannot fork

    def __init__(self) -> None:
        self._control, self.theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._control.close)  # not in `close`, since a thread may be using it
        self._lock = threading.Lock()
        self.was_ready = False

    def wait_until_ready(self, is_given_up: Callable[[], bool]) -> None:
        """Blocks while the template imports its backends. Raises InterruptedError if the wait is given up."""
        readable = select.poll()
        readable.register(self._control, select.POLLIN)
        while not (self.was_ready or readable.poll(_GIVE_UP_CHECK_MS)):
            if is_given_up():
                raise InterruptedError("its start was given up")

    def fork(self, request: ForkRequest) -> ForkedProcess:
        """Has the template fork a worker. Blocks, and raises OSError."""
        message = json.dumps(request._replace(title=request.title[:_LONGEST_TITLE])).encode()
        with self._lock:
            self.was_ready = self.was_ready or self._control.recv(MESSAGE_BYTES) == READY
            with _adopting_orphans():
                socket.send_fds(self._control, [message], [request.channel_fd, request.arena_fd])
                reply = self._control.recv(MESSAGE_BYTES)
        if not int(reply or 0):
            raise OSError(
                "its template is out of processes, memory or descriptors" if reply else "its template has ended"
            )
        return ForkedProcess(int(reply))

    def worker_starts(self) -> None:
        """Called on the loop before each `fork`."""

    def worker_ended(self) -> None:
        """Called on the loop once for each `worker_starts`."""

    def close(self) -> None:
        """Ends the template's loop, and fails the forks that wait for it."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Makes this process a subreaper for the block. Were it one for good, it would have to reap every orphan."""
    with _adopting:
        before = ctypes.c_int()
        _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before))
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        try:
            yield
        finally:
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value))
