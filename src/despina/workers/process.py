"""A worker's process, as the operating system sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import despina.runtime
from despina.core.system.gpus import DEVICE_ORDER, VISIBLE_DEVICES, Gpu
from despina.core.system.secret_variables import without_secrets
from despina.core.system.thread_pools import spin_limits
from despina.runtime.forking.loop import ForkRequest
from despina.workers.log_relay.pipes import LogPipes
from despina.workers.templates.template import ForkedProcess, Template

_LAUNCHER = Path(despina.runtime.__file__).with_name("launch.py")


@dataclass(frozen=True)
class Interpreter:
    """The Python of a model's own environment."""

    path: Path
    variables: Mapping[str, str]  # all of them, as activation has left them


@dataclass(frozen=True)
class WorkerLaunch:
    """The settings with which a worker is started, and restarted."""

    cpus: int
    pinned_to: Gpu | None = None
    interpreter: Interpreter | None = None  # by default, the server's
    in_server: bool = False  # as threads, and not as a process
    busy_poll_ns: int = 0  # the longest that it and the server poll for each other
    only_gpu: Gpu | None = None  # what CUDA_VISIBLE_DEVICES names at its start, pinned or not
    preload: tuple[str, ...] | None = None  # the backends of its warm template; None for a new interpreter
    template: Template | None = field(default=None, compare=False)  # that it is forked from
    control: socket.socket | None = field(default=None, compare=False)  # if it is to become a template
    log_pipes: LogPipes = field(default_factory=LogPipes, compare=False)


Process = subprocess.Popen[bytes] | ForkedProcess
# Starts a process, and may block or raise OSError. Its argument says whether the process is to be killed anyway.
Start = Callable[[Callable[[], bool]], Process]


class ChildProcess:
    """A process of the server's. Making one starts it; `on_exit` is called on the loop with how it ended, in words."""

    def __init__(self, start: Start, label: str, on_exit: Callable[[str], None], *theirs: socket.socket | None) -> None:
        """`start` runs on a thread, and `theirs` are closed after it."""
        self._loop = asyncio.get_running_loop()
        self._on_exit = on_exit
        self._process: Process | None = None
        self._killed = False
        # The kernel kills a process when the thread that started it ends, so this one waits for it.
        threading.Thread(target=self._start_and_wait, args=(start, theirs), name=label, daemon=True).start()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def kill(self) -> None:
        self._killed = True
        if self._process and self._process.returncode is None:
            kill_process_group(self._process.pid)

    def _start_and_wait(self, start: Start, theirs: Sequence[socket.socket | None]) -> None:
        try:
            with contextlib.ExitStack() as closing:
                for sock in filter(None, theirs):
                    closing.enter_context(sock)
                self._process = start(lambda: self._killed)
        except OSError as error:
            ending = f"could not be started: {error}"
        else:
            if self._killed:
                self.kill()
            ending = describe_exit(self._process.wait())
            kill_process_group(self._process.pid)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_exit, ending)


def start_worker_process(
    channel: socket.socket,
    arena_fd: int,
    lease_base: int,
    launch: WorkerLaunch,
    label: str,
    on_exit: Callable[[str], None],
) -> ChildProcess:
    """Starts a worker, as a fork of its template or else as a new interpreter."""
    request, template = ForkRequest(channel.fileno(), arena_fd, lease_base, launch.busy_poll_ns, label), launch.template

    def start(is_killed: Callable[[], bool]) -> Process:
        if template:
            try:
                return template.fork(request, is_killed)
            except OSError:
                if is_killed() or not template.is_optional:
                    raise
        fds = [*request[:2], *([launch.control.fileno()] if launch.control else [])]
        return run_launcher(launch, fds, [*request[:4], os.getpid(), label])  # the label is there for `ps`

    def exited(how: str) -> None:
        if template:
            template.worker_ended()
        on_exit(how)

    process = ChildProcess(start, label, exited, channel, launch.control)
    if template:
        template.worker_starts()
    return process


def run_launcher(launch: WorkerLaunch, fds: Sequence[int], arguments: Sequence[object]) -> Process:
    """Starts `launch.py` in a new interpreter, which inherits `fds`. Raises OSError."""
    command = [str(launch.interpreter.path) if launch.interpreter else sys.executable, str(_LAUNCHER)]
    inherited = launch.log_pipes.popen_arguments(tuple(fds), environment_variables(launch))
    # In a session of its own, it misses the terminal's Ctrl-C, and its children can be ended with it.
    return subprocess.Popen(
        [*command, *map(str, arguments)], stdin=subprocess.DEVNULL, start_new_session=True, **inherited
    )


def environment_variables(launch: WorkerLaunch) -> dict[str, str]:
    # OpenMP, OpenBLAS, MKL and PyTorch all read this. Left alone, each takes every core of the host.
    threads = {"OMP_NUM_THREADS": str(launch.cpus)} if launch.cpus < (os.cpu_count() or 1) else {}
    gpus = DEVICE_ORDER | ({VISIBLE_DEVICES: launch.only_gpu.uuid} if launch.only_gpu else {})
    inherited = launch.interpreter.variables if launch.interpreter else os.environ
    return without_secrets({**threads, **inherited, **spin_limits(inherited), **gpus})


def kill_process_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    detail = "as happens when memory runs out" if name == "SIGKILL" else signal.strsignal(-status)
    return f"was killed by {name} ({detail})"
