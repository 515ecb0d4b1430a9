"""A worker that has a process to itself."""

import atexit
import faulthandler
import gc
import os
import socket
import traceback
from collections.abc import Callable, Sequence

from despina.core import log
from despina.core.ipc import wire
from despina.core.ipc.arena import Arena, Heap, Lease
from despina.core.limits import MIB
from despina.core.parameters import SHARE_WEIGHTS
from despina.core.system.machine import return_free_memory
from despina.runtime import scope
from despina.runtime.backend import ModelSource
from despina.runtime.channel.socket_pair import SocketChannel
from despina.runtime.forking.identity import assume_identity
from despina.runtime.forking.loop import ForkRequest, serve_forks
from despina.runtime.forking.warm import warm_up
from despina.runtime.pb_utils import context
from despina.runtime.printing import capture_printed, flush_printed
from despina.runtime.worker import WorkerRuntime

_WARM_BYTES = 64 * MIB


class _ProcessRuntime(WorkerRuntime):
    """The runtime of a worker process, in which it may take over the log, the standard streams and the collector."""

    def __init__(self, request: ForkRequest, rejoin: Callable[[], None]) -> None:
        for fd in (request.channel_fd, request.arena_fd):
            os.set_inheritable(fd, False)
        heap = Heap(Arena(request.arena_fd), Lease(request.lease_base), _WARM_BYTES)
        sock = socket.socket(fileno=request.channel_fd)
        sock.setblocking(True)  # whatever default timeout a model has set before the fork
        self._socket_channel = channel = SocketChannel(sock, heap, request.busy_poll_ns, self._update_log_settings)
        super().__init__(channel, heap)
        self._rejoin = rejoin
        self._log_settings = log.LogSettings()
        context.link = self.link
        os.register_at_fork(after_in_child=channel.close_in_child)

    def before_first_model(self, source: ModelSource) -> None:
        log.configure(self._log_settings, lambda: scope.current_model().label)
        log.hide_from_dict_config()
        capture_printed()
        if source.config.switch(SHARE_WEIGHTS, default=False):
            from despina.runtime.forking.weights import InitializedModel

            self._initialized, self.holds_weights = InitializedModel(), True

    def prepare_to_fork(self, control_fd: int) -> None:
        self._socket_channel.stop_reader()
        self._initialized.prepare_to_fork()
        self._control_fd = control_fd

    def serve_forks(self) -> None:
        """Forks the instances of the model that this worker holds. In a fork, it never returns."""
        flush_printed()
        if request := serve_forks(self._control_fd):
            try:
                _become_worker(request, self._rejoin)
                self._initialized.after_fork()
                fork = _ProcessRuntime(request, self._rejoin)
                fork.inherit_model(self)
                fork.run()
            finally:
                traceback.print_exc()
                os._exit(1)  # the holder's loop is below, and would finalize the model

    def after_start(self) -> None:
        gc.collect()
        gc.freeze()
        return_free_memory()

    def after_close(self) -> None:
        gc.unfreeze()
        gc.collect()

    def end(self, status: int) -> None:
        # Not sys.exit, which would wait for any thread that the model has left running.
        atexit._run_exitfuncs()
        flush_printed()
        os._exit(status)

    def _update_log_settings(self, encoded: bytes) -> None:
        self._log_settings = log.LogSettings(**wire.load_json(encoded))
        log.update(self._log_settings)


def run_worker(request: ForkRequest, rejoin: Callable[[], None]) -> None:
    """Runs the worker until the process exits. Call it on the main thread, so that instance 0 may handle signals.

    `rejoin` ties a fork of this process to the server.
    """
    faulthandler.enable()
    _ProcessRuntime(request, rejoin).run()


def run_template(control_fd: int, implementations: Sequence[str], rejoin: Callable[[], None]) -> None:
    """Imports the backends, and forks workers for them. If a fork would be unsafe, the process exits instead."""
    if warm_up(implementations) and (request := serve_forks(control_fd)):
        _become_worker(request, rejoin)
        run_worker(request, rejoin)
    os._exit(0)


def _become_worker(request: ForkRequest, rejoin: Callable[[], None]) -> None:
    rejoin()
    assume_identity(request.title)
