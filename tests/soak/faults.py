"""What is done to the server while it serves: its workers are killed, and its models edited and reloaded."""

import contextlib
import random
import re
import time

import psutil

from tests.soak.accounts import samples
from tests.soak.ledger import PATIENCE_SECONDS, Kill
from tests.soak.models import GROUP, MODELS, VETERAN
from tests.support.server import wait_for

KILL, KILL_AGAIN, KILL_EDITED = "kill", "kill while it starts", "kill under edited files"
RELOAD, RESIZE, EDIT = "reload", "change the instances", "edit without a load"
FAULTS = (KILL, KILL_AGAIN, KILL_EDITED, RELOAD, RESIZE, EDIT)

_RESIZABLE = ["batched", "native", "implicit", "tokens", "combined"]
_EDITABLE = [name for name, model in MODELS.items() if model.instances and name != VETERAN]
# The server reaps a worker on a thread, a moment before its loop learns of it.
_NOTICE_SECONDS = 1.0


def hosted_by(worker):
    """The names of a worker's models; none if it has ended, or has yet to show its command."""
    with contextlib.suppress(psutil.Error, IndexError):
        if re.fullmatch(r"\w+:1(\+\w+:1)*", label := worker.cmdline()[-1]):
            return frozenset(label.replace(":1", "").split("+"))
    return frozenset()


def _rounds(generator, cards):
    """Yields the cards at random, but leaves none out for long."""
    while True:
        yield from generator.sample(cards, len(cards))


class Killer:
    """Picks among all of a model's workers, so also those that are loading, or finishing after a reload."""

    def __init__(self, server, ledger, seed, reloader):
        self._server = server
        self._reloader = reloader
        self._ledger = ledger
        self._random = random.Random(seed)
        self._targets = _rounds(
            self._random, [name for name, model in MODELS.items() if model.instances and name != VETERAN]
        )

    def run(self, stop, pause):
        for again in _rounds(self._random, [False, False, True]):
            if stop.wait(self._random.uniform(0, 2 * pause)):
                return
            # By chance alone, a kill would seldom meet a change of the same model.
            changed = self._reloader.latest
            collides = self._random.random() < 0.4 and changed and MODELS[changed].instances
            self._kill(changed if collides else next(self._targets), again)

    def _workers(self, model):
        return [worker for worker in self._server.workers() if model in hosted_by(worker)]

    def _kill(self, model, again):
        workers = wait_for(lambda: self._workers(model), f"'{model}' to have a worker", PATIENCE_SECONDS)
        kill = Kill(frozenset(GROUP if model in GROUP else [model]))
        self._ledger.kills.append(kill)
        self._end(self._random.choice(workers), KILL_EDITED if model in self._reloader.originals else KILL)
        # A worker that was on its way out has no successor.
        deadline = time.monotonic() + 2
        while again and time.monotonic() < deadline:
            time.sleep(0.02)
            if successors := [worker for worker in self._workers(model) if worker not in workers]:
                self._ledger.kills.append(Kill(kill.models, until=0))  # for the count; the first has the time
                self._end(successors[0], KILL_AGAIN)
                break
        wait_for(lambda: all(map(self._is_whole, kill.models)), f"'{model}' to recover", PATIENCE_SECONDS)
        kill.until = time.monotonic() + _NOTICE_SECONDS

    def _end(self, worker, fault):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
            self._ledger.fault(fault)
        wait_for(lambda: not worker.is_running(), f"the server to reap {worker.pid}", PATIENCE_SECONDS)

    def _is_whole(self, model):
        time.sleep(0.05)
        (group,) = self._server.get(f"/v2/models/{model}/config").json()["instance_group"]
        return samples(self._server.metrics(), "despina_instances_up").get(model) == group["count"]


class Reloader:
    def __init__(self, server, ledger, seed, repository):
        self._server = server
        self._ledger = ledger
        self._random = random.Random(seed)
        self._repository = repository
        self.latest = None  # the model that is changing, or was last
        self._targets = _rounds(self._random, [name for name in MODELS if name != VETERAN])
        self.originals = {}  # of the models whose files are spoilt now

    def run(self, stop, pause):
        for fault in _rounds(self._random, [RELOAD, RELOAD, RESIZE, EDIT]):
            if stop.wait(self._random.uniform(0, 2 * pause)):
                return
            if fault == RELOAD:
                self._reload(next(self._targets))
            elif fault == EDIT:
                self._edit(self._random.choice(_EDITABLE))
            else:
                self._resize(self._random.choice(_RESIZABLE))

    def restore(self):
        """Back to the files and the counts of instances that the run began with."""
        for model in _RESIZABLE:
            self._set_count(model, MODELS[model].instances)
        # All, since one whose reload was killed may serve from a restored folder, which takes a descriptor.
        for model in sorted(MODELS.keys() - {VETERAN}):
            self._load(model)

    def _edit(self, model):
        """Leaves a file that cannot load, or gives wrong answers, until the next load. No restart may read it."""
        (file,) = (self._repository / model / "1").glob("model.*")
        original = self.originals.setdefault(model, (file, file.read_bytes()))[1]
        wrong = original.replace(b'{"Y": y,', b'{"Y":-y,')  # of the same size
        assert wrong != original or file.suffix != ".py", f"{model} has no output for the edit to negate"
        file.write_bytes(wrong if wrong != original and self._random.random() < 0.7 else b"(")
        self.latest = model
        self._ledger.fault(EDIT)

    def _reload(self, model):
        before = self._server.log.count(sign := f"loading model '{model}'")
        (self._repository / model / "stamp").write_text(str(time.time_ns()))
        if self._load(model) and self._server.log.count(sign) > before:
            self._ledger.fault(RELOAD)

    def _resize(self, model):
        before = self._count(model)
        self._set_count(model, count := self._random.choice([each for each in (1, 2, 3) if each != before]))
        if self._load(model):
            assert self._count(model) == count, f"'{model}' does not have the {count} instances that it was given"
            self._ledger.fault(RESIZE)

    def _count(self, model):
        return self._server.get(f"/v2/models/{model}/config").json()["instance_group"][0]["count"]

    def _set_count(self, model, count):
        file = self._repository / model / "config.pbtxt"
        file.write_text(re.sub(r"count: \d", f"count: {count}", file.read_text()))

    def _load(self, model):
        for each in GROUP if model in GROUP else [model] if MODELS[model].instances else MODELS[model].calls:
            if edited := self.originals.pop(each, None):
                edited[0].write_bytes(edited[1])
        self.latest, since = model, time.monotonic()
        reply = self._server.post(f"/v2/repository/models/{model}/load")
        if reply.status != 200:
            if "was killed by SIGKILL" in reply.error and self._ledger.was_killed(model, since):
                self._ledger.fault("kill that fails a load")
            else:
                self._ledger.violate(f"no fault explains why '{model}' did not load: {reply.error}")
        return reply.status == 200
