"""`max_concurrent_batches` on the real engine, whose batches end in a random order and whose workers are killed."""

import asyncio
import random
import sys

import pytest

from despina.core.errors import Code
from tests.support import timed
from tests.support.repositories import parameters, python_model
from tests.support.simulation import simulation

# Workers are threads here, so the model finds the game as a module.
SOURCE = """
import slots_game

class TritonPythonModel:
    async def execute(self, requests):
        await slots_game.hold(self, [request.request_id() for request in requests])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
EVENTS = {"send": 10, "end": 12, "fail": 2, "kill": 1, "wait": 1}
SETTLE_SECONDS = 0.005


class Game:
    def __init__(self, rng, sim, slots):
        self.rng, self.sim, self.slots = rng, sim, slots
        self.running = {}  # by the future that ends a batch: its instance, and its requests
        self.tasks, self.expected = {}, {}  # by request; an error's code is expected once its batch has begun
        self.begun = []

    async def hold(self, instance, ids):
        self.running[future := asyncio.get_running_loop().create_future()] = instance, ids
        self.begun += ids
        await future

    def release(self, future, code=None):
        self.expected |= dict.fromkeys(self.running.pop(future)[1], code)
        result = (future.set_exception, ValueError()) if code else (future.set_result, None)
        future.get_loop().call_soon_threadsafe(*result)

    def instances(self):
        return self.sim.engine.registry.find("m", "").whole_instances

    def send(self):
        for _ in range(self.rng.choice([1, 1, 2, 7])):
            id = str(len(self.tasks))
            self.tasks[id] = self.sim.submit("m", id=id)

    def end(self, code=None):
        for future in self.rng.sample([*self.running], min(len(self.running), self.rng.choice([1, 1, 4]))):
            self.release(future, code)

    def fail(self):
        self.end(Code.INTERNAL)

    def kill(self):
        if instances := self.instances():
            self.rng.choice(instances).worker.kill("was killed")
            self.sim.sleep(SETTLE_SECONDS)
            # A thread cannot be killed, so the batches that the server has given up are ended here.
            for future, (_, ids) in list(self.running.items()):
                if self.tasks[ids[0]].done():
                    self.release(future, Code.INTERNAL)

    def wait(self):
        self.sim.sleep(0.3)

    def check_moment(self):
        self.sim.sleep(SETTLE_SECONDS)
        busy = [instance for instance, _ in self.running.values()]
        assert max(map(busy.count, busy), default=0) <= self.slots
        assert len(self.begun) == len(set(self.begun))
        waiting = [id for id, task in self.tasks.items() if not (task.done() or id in self.begun)]
        assert not waiting or len(busy) == self.slots * len(self.instances()), "a slot is idle while a request waits"
        assert {id for id, task in self.tasks.items() if task.done()} == set(self.expected)

    def play(self, count):
        for event in self.rng.choices([*EVENTS], [*EVENTS.values()], k=60):
            getattr(self, event)()
            self.check_moment()
        self.sim.sleep(10)
        assert len(self.instances()) == count
        while self.running:
            self.end()
            self.check_moment()
        errors = {id: task.result().error for id, task in self.tasks.items()}
        assert {id: error and error.code for id, error in errors.items()} == self.expected


@pytest.mark.parametrize("seed", range(8))
def test_an_instance_runs_as_many_batches_as_it_has_slots_and_no_more(seed, tmp_path, monkeypatch):
    rng, slots, count = random.Random(seed), (2, 3, 5)[seed % 3], 1 + seed % 2
    config = f"instance_group {{ count: {count} kind: KIND_CPU }} {'dynamic_batching {}' * (seed >= 4)}"
    python_model(tmp_path, "m", timed.BATCHES + config + parameters(max_concurrent_batches=slots), SOURCE)
    with simulation(tmp_path) as sim:
        monkeypatch.setitem(sys.modules, "slots_game", game := Game(rng, sim, slots))
        sim.load("m")
        try:
            game.play(count)
        finally:
            while game.running:
                game.end()
                sim.sleep(SETTLE_SECONDS)
