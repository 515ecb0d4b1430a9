"""Makes a template of a worker that has initialized its model, under `share_weights`."""

import atexit
import contextlib
import fcntl
import gc
import io
import os
import signal
import socket
import stat
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.core.parameters import SHARE_WEIGHTS
from despina.runtime.forking.safety import find_obstacle, open_descriptors

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_SYNC
_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_ANONYMOUS_SHARED_MEMORY = "/dev/zero (deleted)"  # in /proc/PID/maps


class InitializedModel:
    """What a model's `initialize` has left in this process, which its forks must not share or would lack."""

    def __init__(self) -> None:
        """Notes the worker's own descriptors. Make it before the model is imported."""
        self._own = open_descriptors()
        self._files: dict[int, str] = {}  # open for reading, so that each fork needs a position of its own
        self._connections: dict[int, str] = {}
        self._writes_files = False
        self._buffered: list[Any] = []
        self._handlers: dict[int, Any] = {}

    def prepare_to_fork(self) -> None:
        """Stops the thread pools that can start again. Raises ServingError if a fork would not be safe even then."""
        _stop_progress_monitors()
        _stop_joblib_workers()
        if obstacle := find_obstacle() or self._sort_descriptors():
            fix = f"start that in the first `execute`, or remove the parameter '{SHARE_WEIGHTS}'"
            raise ServingError(
                Code.INVALID_ARG, f"the instances cannot share weights: after initialize, {obstacle}; {fix}"
            )
        if self._connections:
            logger.warning(
                "initialize has left %d connection(s) open, which the instances cannot share under '%s': each finds "
                "them closed. A pool connects again by itself; open any other connection in the first `execute`",
                *(len(self._connections), SHARE_WEIGHTS),
            )
        self._buffered = _find_buffered_files() if self._writes_files else []
        self._flush_files()  # or each fork would write the same bytes again
        self._handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def after_fork(self) -> None:
        """Gives a fork its own positions in files, closed connections, and the model's signal handlers."""
        atexit._clear()  # they may remove what the other instances still use, such as a temporary folder
        atexit.register(self._flush_files)  # the `finalize` that closes them does not run here
        # A library's fork hook or the collector may have closed one, and its number may be another's by now.
        still_open = open_descriptors().items()
        for fd, _ in self._files.items() & still_open:
            own = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS)
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd, inheritable=os.get_inheritable(fd))
            os.close(own)
        closed, peer = socket.socketpair()
        with closed, peer:
            for fd, _ in self._connections.items() & still_open:
                os.dup2(closed.fileno(), fd, inheritable=False)
        for number, handler in self._handlers.items():
            if handler is not None:  # which stands for one that was not set from Python
                signal.signal(number, handler)
        if "tokenizers" in sys.modules:  # it turns its pool off in a fork by itself, unless this says true
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def _flush_files(self) -> None:
        for file in self._buffered:
            with contextlib.suppress(OSError, ValueError):  # it is closed
                file.flush()

    def _sort_descriptors(self) -> str:
        """Notes the descriptors that the model has opened. Returns why one cannot be given to forks, or ""."""
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
        if _ANONYMOUS_SHARED_MEMORY in mappings:
            return "memory from mmap(-1) without MAP_PRIVATE is open, in which the instances would mix their data"
        for fd, target in open_descriptors().items():
            if self._own.get(fd) == target:
                continue
            mode, access = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(mode):
                # One that is mapped is shared on purpose, as by PyTorch's `share_memory`.
                if access == os.O_RDWR and _is_temporary(target) and target not in mappings:
                    return "a temporary file is open, in which the instances would mix their data"
                self._writes_files |= access != os.O_RDONLY
                if access != os.O_WRONLY:  # writers keep one position, so that none overwrites another's lines
                    self._files[fd] = target
            elif stat.S_ISSOCK(mode) and _is_stream(fd):
                self._connections[fd] = target
            elif stat.S_ISFIFO(mode) and access != os.O_WRONLY:
                return (
                    "a pipe is open, as to a child process, and the instances would read each other's answers from it"
                )
            elif target == "anon_inode:[eventpoll]":
                return "an event loop is open, whose events the instances would take from each other"
        return ""


def _is_temporary(path: str) -> bool:
    """Returns whether an open file is one of `tempfile`'s, which no other process was meant to find."""
    folder, name = os.path.split(path)
    is_named_so = name.startswith(tempfile.gettempprefix()) and folder == os.path.realpath(tempfile.gettempdir())
    return is_named_so or name.endswith(" (deleted)")


def _is_stream(fd: int) -> bool:
    with socket.socket(fileno=os.dup(fd)) as copy:
        return copy.type != socket.SOCK_DGRAM


def _find_buffered_files() -> list[Any]:
    gc.unfreeze()  # or the collector would not list them
    found = [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]
    gc.freeze()
    return found


def _stop_progress_monitors() -> None:
    """Ends the threads that tqdm leaves behind a progress bar, as after `from_pretrained`."""
    if tqdm := sys.modules.get("tqdm"):
        for thread in threading.enumerate():
            if isinstance(thread, tqdm.TMonitor):
                thread.exit()


def _stop_joblib_workers() -> None:
    """Ends the idle processes that joblib keeps after scikit-learn's `n_jobs`. It starts others when it needs them."""
    if executor := getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None):
        executor.shutdown(wait=True)
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":  # it closes the last pipe, after the shutdown has returned
                thread.join(1)
