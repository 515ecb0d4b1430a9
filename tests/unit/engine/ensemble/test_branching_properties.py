"""Random branching graphs, whose steps answer in a random order, beside a plain interpreter of the rules.

A tensor's bytes spell out how it was made. One with zero rows has none.
"""

import collections
import hashlib
import random
import re
import time

import pytest

from despina.core.datatypes import UINT8
from despina.core.errors import Code
from despina.core.requests import NO_PARAMETERS, RequestHeader, ResponseHeader
from despina.core.signature import Signature, TensorSignature
from despina.core.tensors import TensorSpec
from despina.engine.ensemble.run import EnsembleScheduler
from despina.engine.inference.context import TRUSTED_CONTEXT
from despina.engine.inference.request import Backpressure, Request, cancelled_error
from despina.engine.inference.responder import OutputDecoder, Responder
from despina.engine.models.model import LoadedModel
from despina.engine.stats.statistics import Statistics
from despina.scheduling.ensemble.graph import EnsembleGraph, GraphStep, MixedStreamsError

INPUTS = ("x", "y")
SIZE = 8

Written = collections.namedtuple("Written", "step value has_run")


def signature(name, inputs, outputs, batches=True, optional=()):
    shape = (-1, SIZE)
    ports = [
        {each: TensorSignature(each, UINT8, shape, shape, each in optional, False) for each in names}
        for names in (inputs, outputs)
    ]
    return Signature(name, "1", 4 * batches, *ports)


def specs(tensors):
    return tuple(TensorSpec(name, UINT8, (len(value) // SIZE, SIZE)) for name, value in tensors.items())


def digest(*facts):
    return hashlib.sha1(repr(facts).encode()).digest()[:SIZE]


def responses_of(step, inputs):
    """What a step's model answers. It leaves out some outputs, and gives zero rows for some."""
    responses = []
    for index in range(digest(step.number, inputs)[0] % 4 if step.decoupled else 1):
        values = {name: digest(step.number, inputs, name, index) for name in step.outputs}
        responses.append({name: value * (value[1] > 50) for name, value in values.items() if value[0] > 100})
    return [each for each in responses if each or not step.decoupled]


def draw_steps(rng):
    """Each after those that it needs, which is not the order of their numbers."""
    tensors, read, steps, share = list(INPUTS), set(INPUTS), [], rng.choice([0, 0.3, 0.6])
    for number in rng.sample(range(1, (count := rng.randint(2, 7)) + 1), count):
        among = [*steps[0].outputs.values()] if steps and rng.random() < 0.5 else tensors  # as after a router
        inputs = {f"in{index}": rng.choice(among) for index in range(rng.choice([1, 1, 1, 2, 3]))}
        read.update(inputs.values())
        outputs = {f"out{index}": f"t{number}.{index}" for index in range(rng.randint(1, 3))}
        if (unread := [each for each in tensors if each not in read]) and rng.random() < 0.6:
            outputs["out0"] = unread[-1]
        optional = [name for name in inputs if rng.random() < 0.3]
        ports = signature(str(number), inputs, outputs, rng.random() < 0.7, optional)
        steps.append(GraphStep(number, ports, "", rng.random() < share, inputs, outputs))
        tensors += [each for each in outputs.values() if each not in tensors]
    return steps, tensors[len(INPUTS) :]


def places_of(steps):
    """Returns the streams that each step runs in, outermost first, or None if one would pair two streams."""
    places, streams = {}, collections.defaultdict(lambda: [()])
    for step in steps:
        paths = [path for tensor in step.inputs.values() for path in streams[tensor]]
        places[step.number] = place = max(paths, key=len)
        if any(place[: len(path)] != path for path in paths):
            return None
        for tensor in step.outputs.values():
            streams[tensor].append(place + (step.number,) * step.decoupled)
    return places


class Interpreter:
    """Finds a request's `calls` of steps, its `responses`, and the `conflicts` of two steps that wrote one tensor."""

    def __init__(self, steps, inputs, wanted):
        self.places, self.wanted, self.steps, needed = places_of(steps), wanted, [], set(wanted)
        for step in reversed(steps):
            if needed & {*step.outputs.values()}:
                self.steps.insert(0, step)
                needed.update(step.inputs.values())
        self.calls, self.conflicts = [], set()
        self.responses, _ = self.follow((), {name: [Written(0, value, True)] for name, value in inputs.items()})

    def read(self, tensors, name):
        written = tensors.get(name, [])
        real = [each for each in written if each.has_run]
        self.note_conflicts(name, [each.step for each in real], [each.step for each in real])
        return next(iter(real or sorted(written)), None)

    def note_conflicts(self, name, these, those):
        self.conflicts |= {(name, frozenset((one, other))) for one in these for other in those if one != other}

    def run(self, step, tensors):
        """Returns whether the step runs, and the tensors after each of its responses. A skipped one has just one."""
        given = {name: each.value for name, tensor in step.inputs.items() if (each := self.read(tensors, tensor))}
        has_run, responses = False, [{}]
        if given and all(port.optional or name in given for name, port in step.signature.inputs.items()):
            if any(given.values()) or not step.signature.max_batch_size:
                self.calls.append((step.number, tuple(given.items())))
                has_run, responses = True, responses_of(step, tuple(given.items()))
            elif not step.decoupled:
                responses = [dict.fromkeys(step.outputs, b"")]

        def after(response):
            made = {step.outputs[name]: Written(step.number, value, has_run) for name, value in response.items()}
            return tensors | {name: [*tensors.get(name, []), each] for name, each in made.items()}

        return has_run, [*map(after, responses)]

    def follow(self, place, tensors):
        """Returns the responses that follow from one response of a stream, or from the request, and their writers.

        Each response comes with the depth of the innermost stream that it belongs to.
        """
        here = [step for step in self.steps if self.places[step.number] == place]
        for step in (step for step in here if not step.decoupled):
            _, (tensors,) = self.run(step, tensors)
        streams = [step for step in here if step.decoupled]
        if not streams:
            found = {name: each for name in self.wanted if (each := self.read(tensors, name))}
            response = frozenset((name, each.value) for name, each in found.items())
            depth = max((len(self.path_of(each.step)) for each in found.values()), default=0)
            writers = {(name, each.step) for name, each in found.items() if each.has_run}
            return [(response, depth)] * bool(found or not place), writers
        responses, spare, writers = [], [], set()
        for step in streams:
            has_run, scopes = self.run(step, tensors)
            own = set()
            for scope in scopes:
                inner, inner_writers = self.follow((*place, step.number), scope)
                own |= inner_writers
                for response, depth in inner:
                    if has_run or depth > len(place):
                        responses.append((response, max(depth, len(place) + 1)))
                    else:  # a skipped stream adds nothing, so this goes out once, and only if nothing else has it
                        spare = [(response, depth)]
            for name, writer in own:
                self.note_conflicts(name, [writer], [other for each, other in writers if each == name])
            writers |= own
        return responses or spare, writers

    def path_of(self, number):
        (step,) = (each for each in self.steps if each.number == number)
        return self.places[number] + (number,) * step.decoupled


class Client(Request):
    def __init__(self, number, inputs, wanted):
        header = RequestHeader("e", "", specs(inputs), tuple(wanted))
        buffers = [memoryview(bytearray(value)) for value in inputs.values()]
        super().__init__(TRUSTED_CONTEXT, header, b"%d" % number, NO_PARAMETERS, buffers)
        self.inputs, self.backpressure, self.arrival_ns = inputs, Backpressure(), time.monotonic_ns()
        self.calls, self.responses, self.endings, self.is_cancelled = [], [], [], False

    def send(self, header, buffers):
        tensors = dict(zip((spec.name for spec in header.outputs), map(bytes, buffers), strict=True))
        self.responses.append(frozenset(tensors.items()) if header.outputs == specs(tensors) else header)

    def on_succeeded(self, header, buffers):
        self.send(header, buffers)
        self.on_finished()

    def on_finished(self):
        self.endings.append(None)

    def on_failed(self, error):
        self.endings.append(error)


class StepModel(LoadedModel):
    def __init__(self, name):
        self.name, self.max_queue_seconds = name, 0.0


class Game:
    def __init__(self, rng, steps, outputs):
        self.rng, self.steps, self.limit = rng, {step.number: step for step in steps}, rng.choice([0, 0, 1, 2])
        ports = signature("e", INPUTS, outputs, optional=["y"])
        graph = EnsembleGraph(ports, sorted(steps, key=lambda step: step.number), is_branching=True)
        models = {number: StepModel(str(number)) for number in self.steps}
        responder = Responder(OutputDecoder(ports), Statistics())
        self.scheduler = EnsembleScheduler(graph, "", models, self.limit, responder, 0.0, self.infer)
        self.open = {}  # by call: its client, its step, and the responses that are yet to come
        self.clients = []
        for number in range(6):
            inputs = {name: digest(number, name) for name in INPUTS[: rng.choice([1, 2, 2])]}
            self.clients.append(Client(number, inputs, rng.sample(outputs, rng.randint(0, len(outputs)))))
        self.expected = {each: Interpreter(steps, each.inputs, each.header.outputs or outputs) for each in self.clients}

    def infer(self, call):
        client, step = self.clients[int(call.id)], self.steps[int(call.header.model_name)]
        given = dict(zip((spec.name for spec in call.header.inputs), map(bytes, call.buffers), strict=True))
        assert call.header.inputs == specs(given)
        for buffer in () if call.header.shares_inputs else filter(None, call.buffers):  # the model may write to them
            buffer[:] = bytes(SIZE)
        client.calls.append((step.number, tuple(given.items())))
        call.arrival_ns, call.on_cancel = time.monotonic_ns(), self.cancel
        self.open[call] = client, step, responses_of(step, tuple(given.items()))

    def cancel(self, call):
        del self.open[call]
        call.fail(cancelled_error())

    def move(self):
        free = [call for call in self.open if not (call.backpressure and call.backpressure.held)]
        assert free, "every step is paused"
        client, step, responses = self.open[call := self.rng.choice(free)]
        if self.rng.random() < 0.02:
            client.is_cancelled = True
            client.cancel()
        elif not responses:
            del self.open[call]
            call.finish()
        else:
            response = responses.pop(0)
            if is_last := not step.decoupled or (not responses and self.rng.random() < 0.5):
                del self.open[call]
            buffers = [memoryview(bytearray(value)) for value in response.values()]
            (call.succeed if is_last else call.send)(ResponseHeader("s", "1", specs(response), {}), buffers)

    def play(self):
        for client in self.clients:
            self.scheduler.submit(client)
        while self.open:
            in_flight = collections.Counter(step.number for _, step, _ in self.open.values())
            assert not self.limit or max(in_flight.values()) <= self.limit
            assert not any(client.endings for client, _, _ in self.open.values())
            self.move()
        assert (self.scheduler.open_runs, self.scheduler.waiting) == (0, 0)
        for client, rules in self.expected.items():
            (error,) = client.endings
            got = collections.Counter([*client.calls, *client.responses])
            expected = collections.Counter([*rules.calls, *(response for response, _ in rules.responses)])
            if client.is_cancelled:
                assert error.code is Code.CANCELLED
            elif error:
                writers = frozenset(map(int, re.findall(r"step (\d)", error.message)))
                assert (re.search("the tensor '(.*?)'", error.message)[1], writers) in rules.conflicts
            else:
                assert (got, set()) == (expected, rules.conflicts)
            assert got <= expected


@pytest.mark.parametrize("seed", range(10))
def test_steps_and_responses_are_the_interpreters(seed):
    rng = random.Random(seed)
    for _ in range(100):
        steps, tensors = draw_steps(rng)
        outputs = rng.sample(tensors, rng.randint(1, min(len(tensors), 4)))
        if places_of(steps) is None:
            with pytest.raises(MixedStreamsError):
                Game(rng, steps, outputs)
        else:
            Game(rng, steps, outputs).play()
