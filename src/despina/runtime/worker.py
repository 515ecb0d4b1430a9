"""A worker's life: open the model, start its instances, serve until the channel ends, close them.

The server sends calls, one at a time for each instance:

    open               load a model's file, and reply with what it says about the config; always to instance 0
    start              make this instance
    hook               call one of the model's optional methods
    take_direct_calls  from now on, the other models of the group call this instance themselves
    become_template    under share_weights: from now on, fork the model's instances, and serve nothing
    close              finalize this instance, while the rest of its group goes on
"""

import os
import threading
import time
from pathlib import Path
from typing import Any

from despina.core import log
from despina.core.config import ModelConfig
from despina.core.errors import quote
from despina.core.ipc import wire
from despina.core.ipc.arena import Heap
from despina.core.ipc.frames import BatchFrame, ReplyFrame, ResultsFrame
from despina.core.ipc.headers import decode_work
from despina.core.system.cpu_policy import adjust_thread_pools
from despina.core.system.gpus import Gpu
from despina.runtime import scope
from despina.runtime.backend import InstanceRunner, InstanceSpec, ModelSource, RuntimeBackend
from despina.runtime.backends import open_backend
from despina.runtime.bls.calls import ServerLink
from despina.runtime.bls.direct import DirectCallee
from despina.runtime.channel.base import Channel
from despina.runtime.execution.concurrent import ConcurrentBatches
from despina.runtime.execution.runner import BatchRunner
from despina.runtime.failures import report_exception
from despina.runtime.gpu import captures, driver, pinning, waits
from despina.runtime.gpu.faults import FaultMonitor
from despina.runtime.pb_utils.context import LinkedWorkerModel

_SLOT_STRIDE = 1 << 16  # between the numbers of one instance's slots, so that none is another instance's


class WorkerRuntime:
    """A worker: its channel, its heap, and a thread for each instance. A subclass adapts it to its process."""

    def __init__(self, channel: Channel, heap: Heap) -> None:
        self.channel = channel
        self.heap = heap
        self.link = ServerLink(channel, heap)
        self.faults = FaultMonitor(channel, self.gpu_fault, self._end_after_batch)
        self.runners: dict[int, BatchRunner] = {}  # by instance, or by slot
        self.holds_weights = False  # it will fork its model's instances, and run no batch
        self._threads: list[threading.Thread] = []
        self._first = _InstanceThread(self, 0)
        self._has_inherited = False

    def run(self) -> None:
        """Serves until the channel ends, with instance 0 on the calling thread, and then ends the worker."""
        self._serve_or_end(self._first)
        for thread in self._threads:
            thread.join()
        del self._first
        self.end(0)

    def end(self, status: int) -> None:
        raise NotImplementedError

    def before_first_model(self, source: ModelSource) -> None:
        """Prepares the process before the first model is opened."""

    def after_start(self) -> None:
        """Called each time that an instance has started."""

    def after_close(self) -> None:
        """Called when one instance has been closed while the others go on."""

    def prepare_to_fork(self, control_fd: int) -> None:
        """Readies the process for `serve_forks`. Raises ServingError if its model has made a fork unsafe."""
        raise NotImplementedError

    def serve_forks(self) -> None:
        raise NotImplementedError

    def inherit_model(self, holder: "WorkerRuntime") -> None:
        """Takes over the model of the worker that this one was forked from, in place of opening it."""
        model = self._first.worker_model = holder._first.worker_model
        self._first.backend, self._has_inherited = holder._first.backend, True
        model.link = self.link
        self.link.worker_models.append(model)

    def gpu_fault(self) -> str:
        """Returns the GPU error for which this worker has to be replaced, or ""."""
        return driver.sticky_error()

    def open_model(self, call: dict[str, Any]) -> dict[str, Any]:
        """Loads a model, starts its instances' threads, and returns what its file says about the config."""
        if self._has_inherited:
            return {}
        model = call["model"]
        paths = {"directory": Path(model["directory"]), "file": Path(model["file"])}
        config = ModelConfig.from_json(model["config"])
        source = ModelSource(**{**model, **paths, "config": config, "gpu": _decode_gpu(model["gpu"])})
        if not self.link.worker_models:
            self.before_first_model(source)
        worker_model = LinkedWorkerModel(source, call["numbers"][0], self.link)
        with scope.acting_for(worker_model):
            if gpu := _decode_gpu(call["pinned_to"]):
                pinning.pin(gpu)
            backend = open_backend(source)
            captures.wrap_frameworks()
            findings = backend.inspect(source.auto_complete) if source.inspect else {}
        for number in call["numbers"]:
            instance = _InstanceThread(self, number) if number else self._first
            instance.worker_model, instance.backend = worker_model, backend
            if number:
                thread = threading.Thread(
                    target=self._serve_or_end, args=[instance], name=worker_model.label, daemon=True
                )
                thread.start()
                self._threads.append(thread)
        return findings

    def exit(self, request: SystemExit) -> None:
        """Ends the worker as Python would for a model's `sys.exit`."""
        if not isinstance(request.code, int | None):
            log.logger.error("%s", request.code)
        self.end(request.code if isinstance(request.code, int) else int(request.code is not None))

    def _end_after_batch(self) -> None:
        """Ends the worker now, or has a running instance end it after its batch, so that requests get their errors."""
        runners = list(self.runners.values())
        for runner in runners:
            runner.has_failed = True
        if not any(runner.batch for runner in runners):
            self.end(1)

    def _serve_or_end(self, instance: "_InstanceThread") -> None:
        """Runs an instance's loop, and ends the worker if that fails, so that the server replaces the worker."""
        try:
            instance.serve()
        except SystemExit as request:
            self.exit(request)
        except BaseException as error:
            report_exception(error, "the worker failed")
            self.end(1)


class _InstanceThread:
    """One instance, and the loop of the thread that runs it."""

    worker_model: LinkedWorkerModel
    backend: RuntimeBackend
    _config: ModelConfig
    _spec: InstanceSpec
    _runner: BatchRunner

    def __init__(self, worker: WorkerRuntime, number: int) -> None:
        self._worker = worker
        self._number = number
        self._instance: InstanceRunner | None = None
        self._concurrent: ConcurrentBatches | None = None
        self._slots = [number]
        self._is_template = False
        self._lock = threading.Lock()  # a direct call takes it too

    def serve(self) -> None:
        """Runs the instance's batches and commands until the channel ends, and then finalizes it."""
        channel, number, link = self._worker.channel, self._number, self._worker.link
        last_batch_size = 0
        while frame := channel.receive(number, last_batch_size):
            if isinstance(frame, BatchFrame):
                if log.verbosity > 1:
                    log.logger.debug("instance '%s' runs %s", self._spec.name, _describe_batch(frame))
                if self._concurrent:
                    self._concurrent.start(frame)
                    del frame
                    continue
                with self._lock:
                    results = self._runner.run(frame)
                last_batch_size = self._runner.last_size
                is_gpu_lost = self._runner.has_failed and self._is_gpu_lost(self._runner)
                del frame  # so that its loans go back with the results
                channel.send(results, link.take_stats_frame() if link.has_stats_to_report() else None)
                if is_gpu_lost:
                    raise SystemExit(1)
                del results
                self._return_memory()
                adjust_thread_pools()
            else:
                channel.send(ReplyFrame(frame.number, self._run_command(wire.load_json(frame.body))))
                if self._is_template:
                    self._is_template = False
                    self._worker.serve_forks()
        try:
            self._close_instance({})
        except Exception as error:
            report_exception(error, "finalize failed")

    def _send_slots_results(self, runner: BatchRunner, results: ResultsFrame) -> None:
        """Does for a batch that has ended on the event loop what `serve` does after its own."""
        channel, link = self._worker.channel, self._worker.link
        is_gpu_lost = runner.has_failed and self._is_gpu_lost(runner)
        channel.send(results, link.take_stats_frame() if link.has_stats_to_report() else None)
        if is_gpu_lost:
            self._worker.end(1)
        adjust_thread_pools()

    def _return_memory(self) -> None:
        self._worker.channel.return_loans()
        if waits.returned:
            waits.release_returned()

    def _is_gpu_lost(self, runner: BatchRunner) -> bool:
        runner.has_failed = False
        return self._worker.faults.is_gpu_lost()

    def _run_command(self, call: dict[str, Any]) -> bytes:
        """Runs a command from the server, and returns its encoded result or error."""
        action, failure = {
            "open": (self._worker.open_model, "loading failed"),
            "start": (self._start_instance, "initialize failed"),
            "hook": (self._call_hook, f"{call.get('name')} failed"),
            "take_direct_calls": (self._take_direct_calls, "joining the worker group failed"),
            "become_template": (self._become_template, "sharing the weights failed"),
            "close": (self._close_instance, "finalize failed"),
        }[call["call"]]
        try:
            return wire.dump_json(action(call))
        except BaseException as error:
            return wire.encode_error(report_exception(error, failure))

    def _start_instance(self, call: dict[str, Any]) -> dict[str, Any]:
        worker, self._config = self._worker, ModelConfig.from_json(call["config"])
        scope.running.stack = [(self.worker_model, self._number)]
        began = time.monotonic()
        self._spec = spec = InstanceSpec(**{**call["spec"], "gpu": _decode_gpu(call["spec"]["gpu"])})
        self._instance = instance = self.backend.create_instance(self._config, spec)
        count = 1 if worker.holds_weights else self._config.max_concurrent_batches  # more would start a thread
        self._slots = [self._number + at * _SLOT_STRIDE for at in range(count)]
        runners = {
            slot: BatchRunner(instance, self._config, worker.heap, worker.channel, slot, worker.faults)
            for slot in self._slots
        }
        worker.runners.update(runners)
        scope.running.runner = self._runner = runners[self._number]
        if len(runners) > 1:
            worker.channel.share_mailbox(self._number, self._slots)
            callbacks = self._send_slots_results, self._return_memory, worker.exit
            self._concurrent = ConcurrentBatches(instance, self._config.name, runners, *callbacks)
        captures.wrap_frameworks()
        self.worker_model.decoupled = self._config.is_decoupled
        worker.after_start()
        seconds = time.monotonic() - began
        log.logger.debug("instance '%s' started in %.2f s, in process %d", spec.name, seconds, os.getpid())
        return {"hooks": list(instance.hooks), "extra_slots": self._slots[1:]}

    def _become_template(self, call: dict[str, Any]) -> dict[str, Any]:
        self._worker.prepare_to_fork(call["control_fd"])
        self._is_template = True
        return {}

    def _call_hook(self, call: dict[str, Any]) -> dict[str, Any]:
        assert self._instance
        if call["name"] == "is_ready" and self._lock.locked():  # by a direct call, which may be long
            return {"result": None}
        with self._lock:
            return {"result": bool(self._instance.hooks[call["name"]](*call["arguments"]))}

    def _close_instance(self, call: dict[str, Any]) -> dict[str, Any]:
        instance, self._instance = self._instance, None
        if instance:
            self._worker.link.direct.remove(instance)
            with self._lock:
                instance.close()
            if call:  # the process stays, so the model's memory has to be collected
                for slot in self._slots:
                    del self._worker.runners[slot]
                del self._runner, self.backend, instance
                scope.running.runner = self._concurrent = None
                self._worker.after_close()
                waits.release_returned()
        return {}

    def _take_direct_calls(self, call: dict[str, Any]) -> dict[str, Any]:
        """Makes the instance callable directly, unless the engine must see its requests or it needs its own thread."""
        worker, instance = self._worker, self._instance
        assert instance
        if self._config.allows_direct_calls and not (self._spec.passive or instance.needs_own_thread):
            worker.link.direct.add(DirectCallee(self.worker_model, self._config, instance, self._lock, worker.faults))
        return {}


def _describe_batch(frame: BatchFrame) -> str:
    requests = []
    for header, request_id in zip(frame.headers, frame.ids, strict=True):
        inputs = ", ".join(map(str, decode_work(header).inputs)) or "no inputs"
        requests.append(f"id {quote(wire.split_id(request_id)[2].decode())} with {inputs}")
    return f"a batch of {len(requests)}: {'; '.join(requests)}"


def _decode_gpu(fields: dict[str, Any] | None) -> Gpu | None:
    return Gpu(**fields) if fields else None
