"""The worker's end of a response sender."""

import _thread
import contextlib
import threading
from collections.abc import Callable

from despina.core.errors import ServingError
from despina.core.ipc.frames import (
    CREDIT_WINDOW,
    DROPPED,
    FINAL,
    NO_RESPONSE,
    RESCHEDULED,
    RESCHEDULED_SENDER_GONE,
    ResponseFrame,
    credits_for,
)
from despina.core.requests import Buffers
from despina.runtime.backend import ModelResponse
from despina.runtime.channel.base import Channel
from despina.runtime.gpu import waits
from despina.runtime.gpu.faults import FaultMonitor

Encode = Callable[[ModelResponse | ServingError], tuple[bytes, Buffers]]


class ChannelSender:
    """A ResponseSender that sends to the server. It waits for credits, and reports being dropped while open."""

    def __init__(self, channel: Channel, instance: int, serial: int, encode: Encode, faults: FaultMonitor) -> None:
        self.ended = False
        self._channel = channel
        self._instance = instance
        self._serial = serial
        self._encode = encode
        self._faults = faults
        self._window = channel.open_window(instance, serial)
        self._spent = 0
        self._lock = threading.Lock()
        self._drop_flag = DROPPED  # what the server is told if the model lets go of this
        channel.ensure_collector()

    def send(self, outcome: ModelResponse | ServingError | None, final: bool) -> None:
        is_gpu_lost = isinstance(outcome, ServingError) and self._faults.is_gpu_lost()
        with self._lock:
            if not (final or self.has_room()):
                self._channel.wait_until(self.has_room)
            if not self._window.cancelled:
                header, outputs = self._encode(outcome) if outcome else (NO_RESPONSE, [])
                if not outputs and isinstance(outcome, tuple) and outcome[0]:  # they may have failed to leave the GPU
                    is_gpu_lost = self._faults.is_gpu_lost()
                self._spent += credits_for(header, outputs)
                self._channel.send(ResponseFrame(self._instance, self._serial, FINAL if final else 0, header, outputs))
            if final:
                self.ended = True
                self.discard()
        if is_gpu_lost:
            self._faults.end_worker()
        elif final and waits.returned:  # the batch may have ended long ago
            waits.release_returned()

    def is_cancelled(self) -> bool:
        self._channel.poll()
        return self._window.cancelled or self._channel.ended

    def mark_rescheduled(self) -> None:
        self._drop_flag = self._drop_flag and RESCHEDULED_SENDER_GONE

    def reschedule(self, inputs: Buffers) -> None:
        """Gives the request back to the server, to run again, after its batch has ended."""
        self.mark_rescheduled()
        self._channel.send(ResponseFrame(self._instance, self._serial, 0, RESCHEDULED, inputs))

    def discard(self) -> None:
        self._drop_flag = 0
        self._window.cancelled |= not self.ended  # so that what the model still sends neither leaves nor waits
        self._channel.windows.pop((self._instance, self._serial), None)

    def __del__(self) -> None:
        if self._drop_flag:
            self._channel.send_soon(ResponseFrame(self._instance, self._serial, self._drop_flag, NO_RESPONSE, []))
        if self._drop_flag == DROPPED:  # as when the model's thread dies of an exception
            # A finalizer must not take a lock, and starting a `threading.Thread` takes one.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._faults.end_if_gpu_lost, ())
        self.discard()

    def has_room(self) -> bool:
        return self._spent - self._window.granted < CREDIT_WINDOW or self._window.cancelled
