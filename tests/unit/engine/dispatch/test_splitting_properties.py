"""Split requests over a real dispatcher, whose fake instances answer, fail and crash in a random order.

Each row names its request and its own number, so a lost, repeated or misplaced row shows in the answer.
"""

import asyncio
import collections
import random
import struct

import pytest

from despina.core.config import ModelConfig
from despina.core.datatypes import BYTES, INT32
from despina.core.errors import Code, ServingError
from despina.core.ipc.frames import BatchFrame, ResultsFrame
from despina.core.ipc.headers import decode_work, encode_failure, encode_result, pack_specs
from despina.core.requests import NO_PARAMETERS, RequestHeader
from despina.core.signature import Signature
from despina.core.tensors import TensorSpec
from despina.engine.dispatch import splitting
from despina.engine.dispatch.dynamic import DynamicDispatcher
from despina.engine.dispatch.executor import DispatcherConfig
from despina.engine.inference.context import RequestContext
from despina.engine.inference.request import Request
from despina.engine.inference.responder import OutputDecoder, Responder
from despina.engine.inference.validation import validate
from despina.engine.models.model import LoadedModel
from despina.engine.stats.statistics import FailureReason, Statistics
from despina.runtime.backend import InstanceSpec
from despina.scheduling.dynamic_batching.policy import BatchPolicy
from despina.workers.worker import InstanceHandle, Worker
from tests.support.fake_clock import FakeClock

EVENTS = {"send": 10, "answer": 30, "wait": 4, "fail": 1, "cancel": 2, "crash": 0.7, "unload": 0.15}


def specs(rows):
    return TensorSpec("N", INT32, (rows, 2)), TensorSpec("T", BYTES, (rows, 1))


def tensors(number, rows):
    texts = [b"%d" % row * (row % 3) for row in rows]
    numbers = b"".join(struct.pack("<2i", number, row) for row in rows)
    return [numbers, b"".join(struct.pack("<I", len(text)) + text for text in texts)]


def draw_config(rng):
    queue = {"max_queue_size": rng.choice([0, 0, 1, 3]), "default_timeout_microseconds": rng.choice([0, 0, 20_000])}
    batching = {
        "max_queue_delay_microseconds": rng.choice([0, 2000]),
        "preserve_ordering": rng.random() < 0.3,
        "default_queue_policy": queue,
    }
    ports = [{"name": name, "data_type": kind.config_name, "dims": [shape[1]]} for name, kind, shape in specs(1)]
    config = {"name": "m", "max_batch_size": rng.choice([1, 3, 4]), "input": ports, "output": ports}
    config["parameters"] = {"split_batches": {"string_value": "true"}}
    return config | ({"dynamic_batching": batching} if rng.random() < 0.8 else {})


class Client(Request):
    def __init__(self, game, rows, deadline_ns):
        self.game, self.number, self.rows = game, len(game.clients), rows
        header, buffers = RequestHeader("m", "", specs(rows), ()), tensors(self.number, range(rows))
        super().__init__(RequestContext(deadline_ns=deadline_ns), header, b"%d" % self.number, NO_PARAMETERS, buffers)
        self.endings, self.rows_run = [], []
        self.may_fail = {Code.UNAVAILABLE} if deadline_ns else set()
        self.must_fail = False

    def on_succeeded(self, header, buffers):
        self.endings.append((header.outputs, [*map(bytes, buffers)]))
        self.game.succeeded.append(self)

    def on_failed(self, error):
        self.endings.append(error)


class FakeWorker(Worker):
    """Has one instance, which holds its batch until the game has it answer."""

    def __init__(self, game):
        super().__init__(game, "m")
        self.game, self.frame, self.clients = game, None, []
        self.instance = InstanceHandle(self, 0, InstanceSpec("m_0", "CPU", False, 0), ())

    def send(self, frame):
        if isinstance(frame, BatchFrame):
            self.game.sent.append((self.frame, frame))
            self.frame, self.clients = frame, [self.game.clients[int(id)] for id in frame.ids]
            self.game.late += [client for client in self.clients if client.endings]

    def poll(self):
        pass

    def answer(self, failing=None):
        frame, self.frame = self.frame, None
        headers = [encode_result(pack_specs(decode_work(each).inputs), None, None, None) for each in frame.headers]
        if failing is not None:
            headers[failing] = encode_failure(ServingError(Code.UNSUPPORTED, "no"))
        self._receive([ResultsFrame(0, 0, 0, 0, headers, *frame.inputs)])


class Model(LoadedModel):
    def __init__(self, config):
        self.signature, self.policy = Signature.from_config(config, 1), BatchPolicy.from_config(config)
        self.padding, self.steps, self.requests_in_stages, self.statistics = None, {}, 0, Statistics()
        self.timings = self.statistics.timings
        self.responder = Responder(OutputDecoder(self.signature), self.statistics)
        setup = DispatcherConfig(self.responder, None, self.policy.preserve_ordering, max(self.policy.max_rows, 1))
        self.dispatcher = DynamicDispatcher(setup, self.policy)

    @property
    def instances(self):
        return self.dispatcher.instances


class Game:
    def __init__(self, rng, clock):
        self.rng, self.clock = rng, clock
        config = draw_config(rng)
        batching = config.get("dynamic_batching", {})
        self.most, self.in_order = config["max_batch_size"], batching.get("preserve_ordering")
        self.queue = batching.get("default_queue_policy", {"max_queue_size": 0})
        self.model = Model(ModelConfig.from_json(config))
        self.model.first_stage = splitting.SplitStage(self.model, self)
        self.clients, self.succeeded, self.sent, self.late = [], [], [], []
        self.under_way = collections.defaultdict(list)
        self.workers, self.is_unloaded = [FakeWorker(self) for _ in range(rng.randint(1, 3))], False
        self.window = min(2 * len(self.workers), self.queue["max_queue_size"] or 99)
        self.model.dispatcher.instances_up([worker.instance for worker in self.workers])

    def submit(self, part):
        """Stands between the stage and the dispatcher."""
        self.under_way[int(part.id)].append(part)
        self.model.dispatcher.submit(part)

    def worker_ended(self, worker):
        self.model.dispatcher.instances_down([worker.instance])

    def busy_workers(self):
        return [worker for worker in self.workers if worker.frame]

    def send(self, may_be_late=True):
        deadline_ns = self.clock.now_ns + 15_000_000 if may_be_late and self.rng.random() < 0.2 else 0
        client = Client(self, self.rng.choice([1, self.most, self.most + 1, 2 * self.most, 11, 23]), deadline_ns)
        self.clients.append(client)
        if self.is_unloaded or (may_be_late and any(self.queue.values())):
            client.may_fail.add(Code.UNAVAILABLE)
        validated = validate(client.header, self.model)
        client.scheduling, client.work_header = validated.scheduling, validated.work_header
        client.arrival_ns = self.clock.now_ns
        if deadline_ns:
            self.clock.loop.call_at(deadline_ns / 1e9, self.cancel, client)
        validated.first_stage.submit(client)

    def answer(self):
        if workers := self.busy_workers():
            self.rng.choice(workers).answer()

    def wait(self):
        self.clock.now_ns += self.rng.choice([100_000, 1_000_000, 8_000_000])

    def fail(self):
        for worker in self.busy_workers()[:1]:
            position = self.rng.randrange(len(worker.clients))
            self.doom(worker.clients[position], Code.UNSUPPORTED)
            worker.answer(failing=position)

    def cancel(self, client=None):
        for each in [client] if client else self.rng.sample(self.clients[-4:], min(len(self.clients), 1)):
            self.doom(each, Code.CANCELLED)
            each.cancel()

    def crash(self):
        self.end_worker(self.workers.pop(self.rng.randrange(len(self.workers))))
        self.workers.append(FakeWorker(self))
        if not self.is_unloaded:
            self.model.dispatcher.instances_up([self.workers[-1].instance])

    def unload(self):
        self.is_unloaded = True
        for client in self.clients:
            client.may_fail.add(Code.UNAVAILABLE)
        self.model.dispatcher.refuse_all(ServingError(Code.UNAVAILABLE, "unloaded"))

    def end_worker(self, worker):
        for client in worker.clients if worker.frame else ():
            self.doom(client, Code.INTERNAL)
        worker._exited("was killed")

    def doom(self, client, code):
        if not client.endings:
            client.must_fail = True
            client.may_fail.add(code)

    def check_moment(self):
        assert not self.late, "a part was started for a request that had ended"
        while self.sent:
            running, frame = self.sent.pop(0)
            assert running is None
            assert sum(decode_work(header).rows for header in frame.headers) <= self.most
            for id, header, buffers in zip(frame.ids, frame.headers, frame.inputs, strict=True):
                client, first = self.clients[int(id)], struct.unpack_from("<2i", buffers[0])[1]
                rows = range(first, min(first + self.most, client.rows))
                assert (tuple(decode_work(header).inputs), buffers) == (specs(len(rows)), tensors(client.number, rows))
                client.rows_run += rows
        for parts in self.under_way.values():
            parts[:] = [part for part in parts if not part.has_ended]
            assert self.in_order or len(parts) <= self.window
        assert self.model.is_busy or all(client.endings for client in self.clients), "a drain would end too soon"

    async def finish(self, batch_ns=0):
        for _ in range(2000):
            self.check_moment()
            if not self.model.is_busy:
                return
            if self.busy_workers():
                self.clock.now_ns += batch_ns
                self.answer()
            else:
                await asyncio.sleep(0.001)

    async def play(self):
        self.send(may_be_late=False)  # alone, a request of any size fits any queue, however slow its parts are
        await self.finish(batch_ns=30_000_000)
        for event in self.rng.choices([*EVENTS], [*EVENTS.values()], k=100):
            getattr(self, event)()
            self.check_moment()
            if self.rng.random() < 0.7:
                await asyncio.sleep(0)
        await self.finish()
        self.check_end()

    def check_end(self):
        for client in self.clients:
            (ending,) = client.endings
            if isinstance(ending, ServingError):
                assert ending.code in client.may_fail, ending
                assert len(client.rows_run) == len(set(client.rows_run))
            else:
                assert not client.must_fail
                assert ending == (specs(client.rows), tensors(client.number, range(client.rows)))
                assert sorted(client.rows_run) == [*range(client.rows)]
        if self.in_order:
            assert self.succeeded == sorted(self.succeeded, key=self.clients.index)
        statistics, failed = self.model.statistics, len(self.clients) - len(self.succeeded)
        assert (statistics.totals().successes, sum(statistics.failures.values())) == (len(self.succeeded), failed)
        assert sum(statistics.refusals.values()) == statistics.failures[FailureReason.REJECTED]
        assert not (self.model.is_busy or self.model.dispatcher.executor.held or any(self.under_way.values()))


@pytest.mark.parametrize("seed", range(10))
def test_each_request_ends_once_with_its_rows_or_an_error_that_has_a_cause(seed, monkeypatch, caplog):
    rng, uses_threads = random.Random(seed), seed % 3 == 0
    if uses_threads:
        monkeypatch.setattr(splitting, "INLINE_BYTES", 60)
        monkeypatch.setattr(splitting, "_INLINE_JOIN_BYTES", 60)

    async def play_all():
        for _ in range(15):
            await Game(rng, clock).play()

    with FakeClock().installed() as clock:
        clock.loop.run_until_complete(play_all())
    assert not [record for record in caplog.records if record.exc_info]
