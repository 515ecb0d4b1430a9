"""The channel of a worker that is a few threads of the server's process. Frames cross as they are."""

import queue
from collections.abc import Callable

import numpy as np

from despina.core.buffers import LARGE_BYTES, Buffer
from despina.core.ipc.arena import Block, Heap
from despina.core.ipc.frames import AnswerFrame, BatchFrame, CommandFrame, Frame
from despina.runtime.channel.base import Channel, Task


class MemoryChannel(Channel):
    """A channel of in-memory queues. The server calls `deliver` and `end`; `to_server` must never wait."""

    def __init__(self, heap: Heap, to_server: Callable[[Frame], None]) -> None:
        super().__init__()
        self._heap = heap
        self._to_server = to_server
        self._mailboxes: dict[int, queue.SimpleQueue[Task | None]] = {}

    def deliver(self, frame: Frame) -> None:
        """Passes a frame from the server to the worker. Raises ServingError if a tensor cannot be allocated."""
        if isinstance(frame, BatchFrame):
            frame.inputs = [[*map(self._to_worker_buffer, tensors)] for tensors in frame.inputs]
            self._cancelled.pop(frame.instance, None)
            self._mailbox(frame.instance).put(frame)
        elif isinstance(frame, CommandFrame):
            self._mailbox(frame.number).put(frame)
        else:
            if isinstance(frame, AnswerFrame):
                frame.outputs = [*map(self._to_worker_buffer, frame.outputs)]
            with self._lock:
                self._handle_control_frame(frame)
                self._changed.notify_all()

    def end(self) -> None:
        with self._lock:
            self.ended = True
            self._changed.notify_all()
            for mailbox in self._mailboxes.values():
                mailbox.put(None)
        for wake in list(self.wakers.values()):
            wake()

    def receive(self, instance: int, last_batch_size: int) -> Task | None:
        return self._mailbox(instance).get()

    def share_mailbox(self, instance: int, slots: list[int]) -> None:
        mailbox = self._mailbox(instance)
        with self._lock:
            self._mailboxes.update(dict.fromkeys(slots, mailbox))

    def wait_until(self, condition: Callable[[], object]) -> None:
        with self._lock:
            self._changed.wait_for(lambda: self.ended or condition())

    def send(self, frame: Frame, before: Frame | None = None) -> None:
        if before:
            self._to_server(before)
        self._to_server(frame)

    def send_soon(self, frame: Frame) -> None:
        self._to_server(frame)

    def _mailbox(self, instance: int) -> "queue.SimpleQueue[Task | None]":
        if mailbox := self._mailboxes.get(instance):
            return mailbox
        with self._lock:
            mailbox = self._mailboxes.setdefault(instance, queue.SimpleQueue())
            if self.ended:
                mailbox.put(None)
        return mailbox

    def _to_worker_buffer(self, part: Buffer) -> Buffer:
        """Returns a buffer in the form that a socket would deliver, but leaves an embedder's large array in place."""
        owner = part.obj if type(part) is memoryview else None
        if len(part) < LARGE_BYTES:
            return part if isinstance(owner, Block) and owner.divided and len(part) else bytes(part)
        if isinstance(owner, (Block, np.ndarray)):
            return part
        copy = self._heap.allocate(len(part))
        copy[:] = part
        return copy
