"""The real engine and real models on a fake clock, for tests of what depends on how long things take.

Workers are threads, as with --isolation=thread. Only a model's `time.sleep` and the trip to a worker take time.
"""

import asyncio
import contextlib
import itertools
import queue
import threading
import types
from dataclasses import dataclass

import pytest

from despina.core.errors import ServingError
from despina.core.requests import make_request_header, read_parameters
from despina.core.tensors import input_spec
from despina.engine.engine import Engine
from despina.engine.explain import recorder
from despina.engine.inference.context import TRUSTED_CONTEXT, RequestContext
from despina.engine.inference.request import Request
from despina.flags.serve import parse_options
from despina.runtime.backends.python import event_loop
from despina.runtime.channel.in_process import MemoryChannel
from despina.workers.environments.cache import Environments
from despina.workers.thread_worker import ThreadWorker
from tests.support.fake_clock import FakeClock

TRIP_SECONDS = 0.0001  # of a batch, to its worker
CORES = 8


@dataclass
class Outcome:
    error: ServingError | None
    seconds: float  # from sending until the answer


class _Request(Request):
    def on_succeeded(self, header, buffers):
        self.ended.set_result(None)

    def on_failed(self, error):
        self.ended.set_result(error)


class Simulation:
    """Time passes only in `wait`, `sleep` and the methods that say that they wait."""

    def __init__(self, clock, repository, flags):
        self.clock, self.repository = clock, repository
        fixed = [f"--model-repository={repository}", "--model-control-mode=explicit", "--isolation=thread"]

        async def start():
            self.engine = Engine(parse_options([*fixed, f"--cpus={CORES}", *flags]).engine)
            await self.engine.start()

        self.wait(start())

    def wait(self, awaitable):
        return self.clock.loop.run_until_complete(awaitable)

    def wait_all(self, awaitables):
        return [self.wait(each) for each in [*map(self.clock.loop.create_task, map(_awaited, awaitables))]]

    def sleep(self, seconds):
        self.wait(asyncio.sleep(seconds))

    def load(self, *names):
        for name in names:
            self.wait(self.engine.load(TRUSTED_CONTEXT, name))

    def explain(self, name=""):
        return self.wait(self.engine.explain(TRUSTED_CONTEXT, name))

    def status(self, key="", context=TRUSTED_CONTEXT):
        return self.wait(self.engine.status(context, key))

    def statistics(self, name):
        return self.engine.statistics(TRUSTED_CONTEXT, name)["model_stats"][0]

    def waiting(self, name):
        return self.engine.registry.find(name, "").dispatcher.waiting

    def submit(self, model, **options):
        """Starts `infer`, and returns its task."""
        return self.clock.loop.create_task(self.infer(model, **options))

    def call(self, model, **options):
        """Sends a request and waits for its Outcome."""
        return self.wait(self.infer(model, **options))

    def send(self, model, clients=1, each=12, width=lambda client: 4, rows=1):
        """Waits while each client sends its requests, one after another. All have to succeed."""

        async def client(number):
            for _ in range(each):
                assert (await self.infer(model, width=width(number), rows=rows)).error is None

        self.wait_all(map(client, range(clients)))

    async def infer(self, model, id="", width=1, deadline=0, rows=1, **parameters):
        """Sends the input X as a front end does: with its bytes reserved, and cancelled at its deadline."""
        loop, began_ns = self.clock.loop, self.clock.now_ns
        context = RequestContext(deadline_ns=deadline and began_ns + round(deadline * 1e9))
        header = make_request_header(model, "", [input_spec("X", "FP32", (rows, width))], [])
        request = _Request(context, header, id.encode(), read_parameters(parameters), [bytes(4 * rows * width)])
        request.ended, granted = loop.create_future(), loop.create_future()
        ticket = self.engine.budget.new_reservation(model, context.deadline_ns)
        error = None if ticket.reserve(4 * rows * width, granted.set_result) else await granted
        if error is None:
            self.engine.infer(request)
            if deadline:
                loop.call_at(context.deadline_ns / 1e9, request.cancel)
            error = await request.ended
        ticket.release()
        return Outcome(error, (self.clock.now_ns - began_ns) / 1e9)


async def _awaited(awaitable):
    return await awaitable


@contextlib.contextmanager
def simulation(repository, *flags):
    """Yields a Simulation with no model loaded. Nothing is known of its workers' use of the CPU."""
    clock, pids, receive = FakeClock(), {}, MemoryChannel.receive
    numbers = itertools.count(1)

    def receive_after_trip(channel, instance, last_batch_size):
        clock.wait_until(channel._mailbox(instance).qsize)
        clock.sleep(TRIP_SECONDS)
        return receive(channel, instance, last_batch_size)

    def wait_until(channel, condition):
        clock.wait_until(lambda: channel.ended or condition())

    async def same_interpreter(environments, source):
        return None

    class QueueOnClock(queue.SimpleQueue):
        def get(self):
            clock.wait_until(self.qsize)
            return super().get()

    class EventOnClock(threading.Event):
        def wait(self):
            clock.wait_until(self.is_set)

    with pytest.MonkeyPatch.context() as patch, clock.installed():
        patch.setattr(event_loop, "threading", types.SimpleNamespace(**vars(threading) | {"Event": EventOnClock}))
        patch.setattr(event_loop, "SimpleQueue", QueueOnClock)
        patch.setattr(MemoryChannel, "receive", receive_after_trip)
        patch.setattr(MemoryChannel, "wait_until", wait_until)
        patch.setattr(ThreadWorker, "pid", property(lambda worker: pids.setdefault(worker, next(numbers))))
        patch.setattr(Environments, "interpreter_of", same_interpreter)  # another would need a process
        patch.setattr(recorder, "read_threads", lambda pid: {})
        errors = []
        clock.loop.set_exception_handler(lambda loop, context: errors.append(context))
        made = Simulation(clock, repository, flags)
        try:
            yield made
        finally:
            made.wait(made.engine.stop(timeout=3600))
        assert not errors
