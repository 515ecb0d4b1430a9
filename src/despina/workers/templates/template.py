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
_LATE_REPLY_MS = 2000  # for a fork that was given up, which must still be adopted and ended

_libc = ctypes.CDLL(None)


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
        weakref.finalize(self, self._control.close)  # if a thread was using it during `close`
        self._control.setblocking(True)  # an embedding program may have set a default timeout
        self._lock = threading.Lock()
        self.was_ready = False
        self.is_stuck = False  # it has left a request unanswered, and gets no more

    def wait_until_ready(self) -> None:
        """Blocks until the template has imported its backends, or has ended or been closed."""
        with contextlib.suppress(OSError), self._turn_when_ready(lambda: False):
            pass

    def fork(self, request: ForkRequest, is_given_up: Callable[[], bool]) -> ForkedProcess:
        """Has the template fork a worker, once it is ready. Blocks. Raises OSError; InterruptedError if given up."""
        message = json.dumps(request._replace(title=request.title[:_LONGEST_TITLE])).encode()
        with self._turn_when_ready(is_given_up), _adopting_orphans:
            socket.send_fds(self._control, [message], [request.channel_fd, request.arena_fd])
            reply = self._await_reply(is_given_up)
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
        if self._lock.acquire(blocking=False):
            self._control.close()
            self._lock.release()

    @contextlib.contextmanager
    def _turn_when_ready(self, is_given_up: Callable[[], bool]) -> Iterator[None]:
        """Holds the control socket for the block, which begins once the template has said that it is ready."""
        _wait_until(lambda: self._lock.acquire(timeout=_GIVE_UP_CHECK_MS / 1000), is_given_up)
        try:
            if self._control.fileno() < 0:
                raise OSError("its template has ended")
            if not self.was_ready:
                _wait_until(self._is_readable, is_given_up)
                self.was_ready = self._control.recv(MESSAGE_BYTES) == READY
            yield
        finally:
            self._lock.release()

    def _is_readable(self, milliseconds: int = _GIVE_UP_CHECK_MS) -> bool:
        readable = select.poll()
        readable.register(self._control, select.POLLIN)
        return bool(readable.poll(milliseconds))

    def _await_reply(self, is_given_up: Callable[[], bool]) -> bytes:
        try:
            _wait_until(self._is_readable, is_given_up)
        except InterruptedError:
            if not self._is_readable(_LATE_REPLY_MS):
                self.is_stuck = True
                Template.close(self)  # the socket alone, since this is not the loop's thread
                raise
        return self._control.recv(MESSAGE_BYTES)


def _wait_until(has_happened: Callable[[], bool], is_given_up: Callable[[], bool]) -> None:
    """Repeats a short wait until it succeeds. Raises InterruptedError if it is given up first."""
    while not has_happened():
        if is_given_up():
            raise InterruptedError("its start was given up")


class _Subreaper:
    """Makes this process a subreaper while any thread is in the block. For good, it would have to reap every orphan."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entered = 0
        self._before = ctypes.c_int()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(self._before))
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            self._entered += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(self._before.value))


_adopting_orphans = _Subreaper()  # the setting is the whole process's
