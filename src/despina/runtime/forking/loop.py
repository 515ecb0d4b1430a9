"""The loop of a template, which forks a worker whenever the server asks.

The template sends READY once. Each request is a ForkRequest as JSON, with the worker's channel and the arena attached,
and its reply is the worker's process id, or 0 if there is no worker.
"""

import contextlib
import json
import os
import socket
from typing import NamedTuple

READY = b"ready"
MESSAGE_BYTES = 4096


class ForkRequest(NamedTuple):
    """The arguments of one worker."""

    channel_fd: int
    arena_fd: int
    lease_base: int
    busy_poll_ns: int
    title: str = ""


def serve_forks(control_fd: int) -> ForkRequest | None:
    """Forks workers until the server closes the control socket. Returns None then, and in each worker its request."""
    with socket.socket(fileno=control_fd) as control, contextlib.suppress(ConnectionError):
        control.setblocking(True)  # a model may have set a default timeout
        control.send(READY)
        while True:
            message, fds, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 2)
            if not message:
                return None
            if _fork_orphan(control, has_fds=len(fds) == 2):
                return ForkRequest(*json.loads(message))._replace(channel_fd=fds[0], arena_fd=fds[1])
            for fd in fds:
                os.close(fd)
    return None


def _fork_orphan(control: socket.socket, has_fds: bool) -> bool:
    """Forks twice, so that the server adopts the grandchild, and tells the server its id. Returns True in that one."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(True)
        theirs.setblocking(True)
        try:
            middle = os.fork() if has_fds else -1
        except OSError:
            middle = -1
        if not middle:
            ours.close()
            _become_orphan(theirs)
            return True
        theirs.close()
        pid = ours.recv(MESSAGE_BYTES)
        if middle > 0:
            with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
                os.waitpid(middle, 0)
        control.send(pid or b"0")
        with contextlib.suppress(OSError):
            ours.send(READY)
    return False


def _become_orphan(template: socket.socket) -> None:
    """Forks and exits. Returns in the fork, once it has a session of its own and the server knows of it."""
    with contextlib.suppress(OSError):
        if not os.fork():
            os.setsid()
            template.send(str(os.getpid()).encode())
            if template.recv(MESSAGE_BYTES):
                return
    os._exit(0)
