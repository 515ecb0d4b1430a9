"""A worker's end of its channel, whatever carries the frames."""

import collections
import threading
from collections.abc import Callable
from typing import Final

from despina.core.compilation import mypyc_attr
from despina.core.ipc.frames import (
    AnswerFrame,
    BatchFrame,
    CallCancelFrame,
    CancelFrame,
    CommandFrame,
    CreditFrame,
    Frame,
    WithdrawFrame,
)

Task = BatchFrame | CommandFrame  # what an instance is given to do

_FEW_BATCHES: Final = 64


class SenderWindow:
    """The flow control of one response sender: the credits granted to it, and whether it is cancelled."""

    __slots__ = ("cancelled", "granted")

    def __init__(self, cancelled: bool) -> None:
        self.cancelled = cancelled
        self.granted = 0


@mypyc_attr(allow_interpreted_subclasses=True)
class Channel:
    """A worker's connection to the server, shared by its threads. A subclass carries the frames.

    It routes each frame from the server to the instance, BLS call or response sender that it is for.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self.ended = False
        self._cancelled: dict[int, set[int]] = {}  # since each instance's last batch came
        self.withdrawn: set[int] = set()  # the instances that take no more direct calls
        self.windows: dict[tuple[int, int], SenderWindow] = {}  # of open response senders
        self.answers: dict[int, collections.deque[AnswerFrame]] = {}  # of open calls
        # By a batch's instance and first request: all its requests, and the calls that are open for it.
        self._calls: dict[tuple[int, int], tuple[range, set[int]]] = {}
        self._prune_threshold = _FEW_BATCHES
        self._longest_batch = 0
        self.wakers: dict[int, Callable[[], object]] = {}  # each is called once, when its call has an answer

    def receive(self, instance: int, last_batch_size: int) -> Task | None:
        """Waits for the next task of `instance`, or returns None at the end. The size guides busy polling."""
        raise NotImplementedError

    def share_mailbox(self, instance: int, slots: list[int]) -> None:
        """Has `receive` give an instance the tasks of its slots too. Call it before the server knows of them."""
        raise NotImplementedError

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Waits until a frame has made `condition` true, or until the channel has ended."""
        raise NotImplementedError

    def send(self, frame: Frame, before: Frame | None = None) -> None:
        """Sends a frame. `before` goes ahead of it in the same write, so that the server wakes only once."""
        raise NotImplementedError

    def send_soon(self, frame: Frame) -> None:
        """Sends a frame now or shortly, without waiting for a lock, so that a finalizer may call this."""
        raise NotImplementedError

    def poll(self) -> None:
        """Handles the frames that have arrived, without waiting."""

    def return_loans(self) -> None:
        """Tells the server of the blocks that are no longer used here."""

    def ensure_reader(self) -> None:
        """Ensures that some thread reads frames for the waiting coroutines. Call it after adding a waker."""

    def ensure_collector(self) -> None:
        """Ensures that dropped response senders get garbage-collected. Call it after opening a window."""

    def is_cancelled(self, instance: int, serial: int) -> bool:
        """Returns whether the server has cancelled a request of the batch that `instance` is running."""
        self.poll()
        return self.ended or serial in self._cancelled.get(instance, ())

    def open_window(self, instance: int, serial: int) -> SenderWindow:
        """Registers a response sender for a request of the batch that `instance` is running."""
        with self._lock:
            window = self.windows[instance, serial] = SenderWindow(serial in self._cancelled.get(instance, ()))
        return window

    def add_call(self, call: int, instance: int, serials: range) -> set[int]:
        """Registers a call to be cancelled with its caller's batch. Returns the set to remove it from when it ends."""
        with self._lock:
            if len(self._calls) > self._prune_threshold:
                self._calls = {key: batch for key, batch in self._calls.items() if batch[1]}
                self._prune_threshold = 2 * len(self._calls) + _FEW_BATCHES
            self._longest_batch = max(self._longest_batch, len(serials))
            calls = self._calls.setdefault((instance, serials.start), (serials, set()))[1]
            calls.add(call)
        return calls  # removing from it needs no lock

    def _handle_control_frame(self, frame: Frame) -> None:
        """Handles an answer, credit, cancellation or withdrawal from the server. The caller holds the lock."""
        if isinstance(frame, AnswerFrame):
            if (answers := self.answers.get(frame.number)) is not None:
                answers.append(frame)
            if wake := self.wakers.pop(frame.number, None):
                wake()
        elif isinstance(frame, CreditFrame):
            if window := self.windows.get((frame.instance, frame.serial)):
                window.granted += frame.credits
        elif isinstance(frame, CancelFrame):
            self._cancelled.setdefault(frame.instance, set()).add(frame.serial)
            self._cancel_batch_calls(frame.instance, frame.serial)
            if window := self.windows.get((frame.instance, frame.serial)):
                window.cancelled = True
        elif isinstance(frame, WithdrawFrame):
            self.withdrawn.add(frame.instance)

    def _cancel_batch_calls(self, instance: int, serial: int) -> None:
        """Cancels a batch's calls once all of its requests are cancelled, since a call may serve any of them."""
        for first in range(serial - self._longest_batch + 1, serial + 1):
            batch = self._calls.get((instance, first))
            if batch is not None and serial in batch[0]:
                windows = [(each, self.windows.get((instance, each))) for each in batch[0]]
                if all(each in self._cancelled[instance] or (window and window.cancelled) for each, window in windows):
                    for call in sorted(batch[1].copy(), reverse=True):  # so that none takes a cancelled one's place
                        self.send_soon(CallCancelFrame(call))
