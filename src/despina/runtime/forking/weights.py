"""Makes a template of a worker that has initialized its model, under `share_weights`."""

import atexit
import fcntl
import os
import socket
import stat
import sys
import threading

from despina.core.errors import Code, ServingError
from despina.core.log import logger
from despina.core.parameters import SHARE_WEIGHTS
from despina.runtime.forking.safety import find_obstacle, open_descriptors


class InitializedModel:
    """What a model's `initialize` has left in this process, which its forks must not share or would lack."""

    def __init__(self) -> None:
        """Notes the worker's own descriptors. Make it before the model is imported."""
        self._own = open_descriptors()
        self._files: list[int] = []  # open for reading, so that each fork needs a position of its own
        self._connections: list[int] = []

    def prepare_to_fork(self) -> None:
        """Stops the thread pools that can start again. Raises ServingError if a fork would not be safe even then."""
        _stop_progress_monitors()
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

    def after_fork(self) -> None:
        """Gives a fork its own positions in files, and closed connections."""
        atexit._clear()  # they may remove what the other instances still use, such as a temporary folder
        for fd in self._files:
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd, inheritable=os.get_inheritable(fd))
            os.close(own)
        closed, peer = socket.socketpair()
        with closed, peer:
            for fd in self._connections:
                os.dup2(closed.fileno(), fd, inheritable=False)
        if "tokenizers" in sys.modules:  # it turns its pool off in a fork by itself, unless this says true
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def _sort_descriptors(self) -> str:
        """Notes the descriptors that the model has opened. Returns why one cannot be given to forks, or ""."""
        for fd, target in open_descriptors().items():
            if self._own.get(fd) == target:
                continue
            mode, access = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(mode) and access == os.O_RDONLY:
                self._files.append(fd)
            elif stat.S_ISSOCK(mode) and _is_stream(fd):
                self._connections.append(fd)
            elif stat.S_ISFIFO(mode) and access != os.O_WRONLY:
                return (
                    "a pipe is open, as to a child process, and the instances would read each other's answers from it"
                )
            elif target == "anon_inode:[eventpoll]":
                return "an event loop is open, whose events the instances would take from each other"
        return ""


def _is_stream(fd: int) -> bool:
    with socket.socket(fileno=os.dup(fd)) as copy:
        return copy.type != socket.SOCK_DGRAM


def _stop_progress_monitors() -> None:
    """Ends the threads that tqdm leaves behind a progress bar, as after `from_pretrained`."""
    if tqdm := sys.modules.get("tqdm"):
        for thread in threading.enumerate():
            if isinstance(thread, tqdm.TMonitor):
                thread.exit()
