"""The server's end of one worker, and of its instances."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from despina.core.compilation import mypyc_attr
from despina.core.errors import Code, ServingError
from despina.core.ipc import wire
from despina.core.ipc.frames import (
    CommandFrame,
    Frame,
    LeavingFrame,
    ReplyFrame,
    ResponseFrame,
    ResultsFrame,
    ReturnsFrame,
)
from despina.core.log import LogSettings, logger
from despina.runtime.backend import InstanceSpec, ModelSource

# Takes the worker's answer, or the reason why none will come.
OnAnswer = Callable[[Any], None]


class WorkerHost(Protocol):
    """The server's handler of what a worker sends unasked, such as its models' BLS calls."""

    def receive(self, worker: "Worker", frame: Frame) -> None: ...

    def worker_ended(self, worker: "Worker") -> None: ...


class InstanceOwner(Protocol):
    """The model version that an instance belongs to."""

    source: ModelSource
    started: bool  # its first load has started its instances

    def withdraw(self, instance: "InstanceHandle") -> None:
        """Takes an idle instance out of service."""


@mypyc_attr(allow_interpreted_subclasses=True, weakrefs=True)
class Worker:
    """The server's handle on one worker: sends it frames, matches its answers to them, and fails them if it ends.

    A subclass runs it somewhere, carries its frames, and calls `_receive` and, once, `_exited`.
    """

    def __init__(self, host: WorkerHost, label: str) -> None:
        self.instances: dict[int, InstanceHandle] = {}  # by number, once started
        self.owners: dict[int, InstanceOwner] = {}  # by number
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._label = label
        self._expected: dict[int, collections.deque[OnAnswer]] = collections.defaultdict(collections.deque)
        self._stopping = False
        self._finalizing = False
        self._why_killed = ""
        self._receiving = False
        self._ended = asyncio.Event()
        self.exit_error: ServingError | None = None

    async def connect(self) -> None:
        """Returns once frames can be sent."""

    def send(self, frame: Frame) -> None:
        raise NotImplementedError

    def set_log(self, settings: LogSettings) -> None:
        """Passes on the log's settings, if this worker writes the log by itself."""

    def poll(self) -> None:
        """Handles the frames that the worker has already sent, without waiting for the loop's next turn."""
        raise NotImplementedError

    @property
    def pid(self) -> int | None:
        raise NotImplementedError

    def ask(self, instance: int, frame: Frame, on_answer: OnAnswer) -> None:
        """Sends a frame that the instance will answer. `on_answer` is called once, and never before this returns."""
        if self.exit_error:
            self._loop.call_soon(on_answer, self.exit_error)
            return
        try:
            self.send(frame)
        except ServingError as error:
            self._loop.call_soon(on_answer, error.detached())
        else:
            self._expected[instance].append(on_answer)

    async def call(self, instance: int, call: str, **arguments: object) -> dict[str, Any]:
        """Sends a command, and returns its reply. Raises ServingError."""
        answered: asyncio.Future[ReplyFrame | ServingError] = self._loop.create_future()
        command = CommandFrame(instance, wire.dump_json({"call": call, **arguments}))
        self.ask(instance, command, lambda answer: None if answered.done() else answered.set_result(answer))
        answer = await answered
        if isinstance(answer, ServingError):
            raise answer.detached()
        return wire.decode_reply(answer.body)

    def kill(self, why: str) -> None:
        """Kills the worker, which is then replaced as after a crash. Its requests' error ends in `why`."""
        self._why_killed = why
        self._kill()

    async def wait_for_exit(self) -> ServingError:
        await self._ended.wait()
        assert self.exit_error
        return self.exit_error

    async def stop(self, timeout: float) -> None:
        """Ends the channel, upon which the worker finalizes its instances and exits. Past `timeout`, kills it."""
        self._stopping = True
        try:
            if timeout > 0 and self._end_channel():
                self._finalizing = True
            if self._finalizing and timeout > 0:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._ended.wait(), timeout)
        finally:
            self._kill()
        await self._ended.wait()

    def _end_channel(self) -> bool:
        """Closes the channel to the worker. Returns False if it was closed already."""
        raise NotImplementedError

    def _kill(self) -> None:
        raise NotImplementedError

    def _receive(self, frames: list[Frame]) -> None:
        """Hands each frame to whoever waits for it: the sender of a batch or command, an instance, or the host."""
        self._receiving = True
        for frame in frames:
            try:
                if isinstance(frame, ResultsFrame):
                    self._expected[frame.instance].popleft()(frame)
                elif isinstance(frame, ResponseFrame):
                    if (sender := self.instances.get(frame.instance)) and sender.on_response:
                        sender.on_response(sender, frame)
                elif isinstance(frame, ReplyFrame):
                    self._expected[frame.number].popleft()(frame)
                elif isinstance(frame, LeavingFrame):
                    for each in self.instances.values():
                        each.retired = True
                        if not each.running:
                            self.owners[each.number].withdraw(each)
                elif not isinstance(frame, ReturnsFrame):
                    self._host.receive(self, frame)
            except Exception:
                logger.exception("cannot handle a message from the worker of model '%s'", self._label)
        self._receiving = False

    def _exited(self, how: str) -> None:
        """Notes how the worker has ended, and fails all that still waits for its answers."""
        logger.debug("the worker of model '%s' %s", self._label, how)
        if self._stopping:
            self.exit_error = ServingError(Code.UNAVAILABLE, f"model '{self._label}' was stopped before it answered")
        else:
            how = self._why_killed or how
            self.exit_error = ServingError(Code.INTERNAL, f"the worker of model '{self._label}' {how}")
        self._ended.set()
        for answers in self._expected.values():
            while answers:
                answers.popleft()(self.exit_error)
        for instance in self.instances.values():
            if instance.on_response:
                instance.on_response(instance, self.exit_error)
        self.instances.clear()
        self._host.worker_ended(self)


class InstanceHandle:
    """The server's handle on a started instance of a model, in a worker. It runs one batch at a time.

    Under max_concurrent_batches an instance has a handle for each of its slots, and all but the first are extra.
    """

    __slots__ = (
        "calls",
        "hooks",
        "is_extra_slot",
        "next_serial",
        "number",
        "on_response",
        "retired",
        "running",
        "spec",
        "worker",
    )

    def __init__(self, worker: Worker, number: int, spec: InstanceSpec, hooks: Sequence[str]) -> None:
        self.worker = worker
        self.number = number
        self.spec = spec
        self.hooks = hooks  # the optional methods that the model has
        self.is_extra_slot = False
        self.next_serial = 1  # the number of its next request
        self.running = False  # it has a batch in progress
        self.retired = False  # it takes nothing new
        self.calls: dict[object, None] = {}  # to other models, which it waits for
        # Takes what a response sender has sent, or the reason why none will send any more.
        self.on_response: Callable[[InstanceHandle, ResponseFrame | ServingError], None] | None = None
        worker.instances[number] = self

    async def call_hook(self, name: str, *arguments: object) -> bool | None:
        """Calls one of `hooks` between two batches, and returns the truth of its result. Raises ServingError.

        `is_ready` does not wait for a direct call to end, and gives None instead.
        """
        result: bool | None = (await self.worker.call(self.number, "hook", name=name, arguments=arguments))["result"]
        return result
