"""A worker in the server's process, which it leaves as it found it."""

import os
from collections.abc import Callable

from despina.core.ipc.arena import Heap
from despina.runtime.backend import ModelSource
from despina.runtime.channel.in_process import MemoryChannel
from despina.runtime.worker import WorkerRuntime


class ThreadRuntime(WorkerRuntime):
    """The runtime of a worker on the server's threads. `on_end` gets the status from each thread that ends it."""

    def __init__(self, channel: MemoryChannel, heap: Heap, on_end: Callable[[int], None]) -> None:
        super().__init__(channel, heap)
        self._end_channel = channel.end
        self._on_end = on_end

    def before_first_model(self, source: ModelSource) -> None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as NVML numbers them, unless CUDA has started

    def gpu_fault(self) -> str:
        """Returns a GPU fault only if this worker uses a GPU: the context is the whole server's, and others go on."""
        return super().gpu_fault() if any(model.source.kind != "CPU" for model in self.link.worker_models) else ""

    def end(self, status: int) -> None:
        self._end_channel()
        for model in self.link.worker_models:
            model.cleanup.close()
        self._on_end(status)
