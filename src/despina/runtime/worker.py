"""A worker's life: open the model, start its instances, serve until the channel ends, close them.

The server sends calls, one at a time for each instance:

    open      load the model's file; with `inspect`, reply with what it says about the config
    start     make this instance
    is_ready  ask the instance's own readiness check
"""

import atexit
import faulthandler
import functools
import gc
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from despina.core import log, wire
from despina.core.arena import Arena, Heap, Lease
from despina.core.frames import BATCH, REPLY, RESULTS
from despina.core.limits import MIB
from despina.runtime.backend import Backend, Instance, InstanceSpec, ModelSource
from despina.runtime.backends import open_backend
from despina.runtime.batches import BatchRunner
from despina.runtime.channel import Channel
from despina.runtime.failures import report
from despina.runtime.printing import capture_printed, flush_printed

_WARM_BYTES = 64 * MIB


class _Worker:
    """What the instances of one process share."""

    backend: Backend
    source: ModelSource

    def __init__(self, channel: Channel, heap: Heap) -> None:
        self.channel = channel
        self.heap = heap
        self.threads: list[threading.Thread] = []

    def open(self, call: dict[str, Any]) -> dict[str, Any]:
        model = call["model"]
        self.source = ModelSource(**{**model, "directory": Path(model["directory"]), "file": Path(model["file"])})
        capture_printed(log.configure(log.LogSettings(**call["log"]), call["label"]))
        self.backend = open_backend(self.source)
        for number in range(1, self.source.instance_count):
            self.threads.append(threading.Thread(target=_or_exit, args=[_Slot(self, number).serve], daemon=True))
            self.threads[-1].start()
        return self.backend.inspect(call["auto_complete"]) if call["inspect"] else {}


class _Slot:
    """One instance, and the loop of the thread that runs it."""

    _runner: BatchRunner

    def __init__(self, worker: _Worker, number: int) -> None:
        self._worker = worker
        self._number = number
        self._instance: Instance | None = None

    def serve(self) -> None:
        channel, number = self._worker.channel, self._number
        while frame := channel.receive(number):
            if frame[0] == BATCH:
                results = self._runner.run(frame[2])
                del frame  # so that its loans go back with the results
                channel.send(RESULTS, number, results)
                del results
                channel.return_loans()
            else:
                channel.send(REPLY, number, [self._answer(wire.load(frame[2][0]))])
        if self._instance:
            try:
                self._instance.close()
            except Exception as error:
                report(error, "finalize failed")

    def _answer(self, call: dict[str, Any]) -> bytes:
        action, failure = {
            "open": (self._worker.open, "loading failed"),
            "start": (self._start, "initialize failed"),
            "is_ready": (self._is_ready, "is_ready failed"),
        }[call["call"]]
        try:
            return wire.dump(action(call))
        except BaseException as error:
            return wire.encode_error(report(error, failure))

    def _start(self, call: dict[str, Any]) -> dict[str, Any]:
        worker = self._worker
        self._instance = worker.backend.create_instance(call["config"], InstanceSpec(**call["spec"]))
        is_cancelled = functools.partial(worker.channel.is_cancelled, self._number)
        self._runner = BatchRunner(self._instance, call["config"], worker.heap, is_cancelled)
        gc.collect()
        gc.freeze()
        return {"checks_readiness": self._readiness_check() is not None}

    def _is_ready(self, call: dict[str, Any]) -> dict[str, Any]:
        check = self._readiness_check()
        return {"ready": check is None or bool(check())}

    def _readiness_check(self) -> Callable[[], object] | None:
        return getattr(self._instance, "is_ready", None)


def run(channel_fd: int, arena_fd: int, lease_base: int) -> NoReturn:
    faulthandler.enable()
    for fd in (channel_fd, arena_fd):
        os.set_inheritable(fd, False)
    heap = Heap(Arena(arena_fd), Lease(lease_base), _WARM_BYTES)
    sock = socket.socket(fileno=channel_fd)
    worker = _Worker(Channel(sock, heap), heap)
    os.register_at_fork(after_in_child=worker.channel.abandon)
    # Instance 0 has the main thread, where a model may set signal handlers.
    _or_exit(_Slot(worker, 0).serve)
    for thread in worker.threads:
        thread.join()
    _exit(0)


def _or_exit(serve: Callable[[], None]) -> None:
    """A worker that has lost an instance ends, so that the server answers its requests and replaces it."""
    try:
        serve()
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            log.logger.error("%s", request.code)
        _exit(request.code if isinstance(request.code, int) else int(request.code is not None))
    except BaseException as error:
        report(error, "the worker failed")
        _exit(1)


def _exit(status: int) -> NoReturn:
    # Not sys.exit, which would wait for any thread that the model has left running.
    atexit._run_exitfuncs()
    flush_printed()
    os._exit(status)
