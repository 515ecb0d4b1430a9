"""The course of a run: warm up, rest and measure; the storm; rest and measure again; unload everything."""

import collections
import contextlib
import copy
import threading
import time
import traceback

import psutil

from tests.soak import accounts, resources
from tests.soak.faults import FAULTS, Killer, Reloader
from tests.soak.ledger import GIVEN_UP, KILLED, PATIENCE_SECONDS, RIGHT, Ledger
from tests.soak.models import MODELS, WORKERS, write_repository
from tests.soak.traffic import GIVING_UP, TRAFFIC, Client
from tests.support.server import Server

CLIENTS = 8
# A budget that two large tensors fill, so that senders are held back too.
_FLAGS = ("--model-control-mode=explicit", "--load-model=*", "--max-pending-bytes=16777216")
_PROGRESS_SECONDS = 30
_MOST_VIOLATIONS = 20


class Soak:
    def __init__(self, folder, seconds, seed, say=print):
        self.ledger = Ledger()
        self.before = self.after = self.unloaded = {}
        self._folder, self._seconds, self._seed, self._say = folder, seconds, seed, say
        self._repository = write_repository(folder / "models")

    def run(self):
        self._server = Server(self._folder / "server.log", f"--model-repository={self._repository}", *_FLAGS)
        try:
            self._guarded(self._phases)
        finally:
            if status := self._server.stop():
                self.ledger.violate(f"the server exited with {status}")
        self._report(accounts.signs_of_bugs(self._server.log))

    def _phases(self):
        self._server.wait_until_serving()
        self._counts, self._seen = accounts.counted(self._server.metrics()), copy.deepcopy(self.ledger.by_model)
        self._storm("warm-up", self._seconds / 10, lambda: ())
        if self.ledger.violations:
            return
        self.before = self._rest("warm-up")
        earlier = self._happened()
        self._storm("soak", self._seconds, lambda: missing(self._happened() - earlier) or self._unbatched())
        self.after = self._rest("soak", self.before)
        self._unload()

    def _happened(self):
        ledger = self.ledger
        answered = collections.Counter({kind: ledger.by_kind[kind][RIGHT] for kind in TRAFFIC})
        return answered + collections.Counter({**ledger.faults.copy(), KILLED: ledger.total(KILLED)})

    def _unbatched(self):
        sizes = [each["batch_size"] for each in self._server.statistics("batched")["batch_stats"]]
        return [] if max(sizes, default=0) > 3 else ["a batch of several requests"]

    def _storm(self, phase, seconds, still_missing):
        """Goes on past its time, within reason, until every kind of traffic and of fault has happened."""
        ledger, seed, stop = self.ledger, f"{self._seed} {phase}", threading.Event()
        reloader = Reloader(self._server, ledger, f"{seed} reloads", self._repository)
        killer = Killer(self._server, ledger, f"{seed} kills", reloader)
        pause = min(1.0, self._seconds / 20)
        threads = [self._thread(each.run, stop, pause) for each in (killer, reloader)]
        threads += self._clients(seed, CLIENTS, lambda rounds: stop.is_set(), with_faults=True)
        began, lines = time.monotonic(), 1
        try:
            while len(ledger.violations) < _MOST_VIOLATIONS and all(thread.is_alive() for thread in threads):
                elapsed = time.monotonic() - began
                if elapsed > seconds and not still_missing():
                    break
                if elapsed > seconds + PATIENCE_SECONDS:
                    self._report(f"this never happened: {name}" for name in still_missing())
                    break
                if elapsed > lines * _PROGRESS_SECONDS:
                    lines += 1
                    self._progress(phase, elapsed)
                time.sleep(0.05)
        finally:
            stop.set()
        self._join(threads)
        reloader.restore()
        self._progress(phase, time.monotonic() - began)

    def _progress(self, phase, elapsed):
        ledger, memory = self.ledger, psutil.Process(self._server.process.pid).memory_info()
        self._say(
            f"{phase} {elapsed:4.0f} s: {ledger.total():,} requests, {ledger.total(GIVEN_UP):,} given up, "
            f"{ledger.total(KILLED):,} failed by {len(ledger.kills)} kills, {ledger.faults['reload']} reloads, "
            f"server {(memory.rss - memory.shared) / 2**20:.1f} MiB, {len(ledger.violations)} violations"
        )

    def _rest(self, phase, before=None):
        """A round without faults comes first, so that new workers have started all that they start on demand."""
        self._settle(self._unfinished)
        self._square_accounts()
        self._join(self._clients(f"{self._seed} after {phase}", 3, lambda rounds: rounds >= 1, with_faults=False))
        resources.sweep_arena(self._server, self.ledger)
        self._settle(self._unfinished)
        self._square_accounts()
        readings = [resources.measure(self._server)]

        def problems():
            readings.append(resources.measure(self._server))
            # The first measurement has only to stop falling.
            return resources.growth(before, readings[-1]) if before else resources.growth(readings[-1], readings[-2])

        time.sleep(0.1)
        self._settle(problems)
        return readings[-1]

    def _unfinished(self):
        if (count := len(self._server.workers())) != WORKERS:
            yield f"{count} workers run at rest, not {WORKERS}"
        yield from accounts.leftovers(self._server.metrics(), self.ledger.kills)

    def _square_accounts(self):
        seen = {name: self.ledger.by_model[name] - self._seen[name] for name in MODELS}
        self._settle(lambda: accounts.miscounts(self._counts, accounts.counted(self._server.metrics()), seen))
        self._counts, self._seen = accounts.counted(self._server.metrics()), copy.deepcopy(self.ledger.by_model)

    def _unload(self):
        """A request that was never ended keeps its model's workers, and a block that is still held keeps its range."""
        for name in MODELS:
            assert self._server.post(f"/v2/repository/models/{name}/unload").status == 200

        def problems():
            self.unloaded = resources.measure(self._server)
            for name in ("worker processes", "workers' ranges with pages"):
                if value := self.unloaded[name].value:
                    yield f"{name}: {value} with no model loaded"

        self._settle(problems)

    def _settle(self, problems):
        """Reports the `problems()` that do not go away. A run that has failed already does not wait for long."""
        deadline = time.monotonic() + (5 if self.ledger.violations else PATIENCE_SECONDS / 2)
        found = ["the server cannot be measured"]
        while True:
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                found = list(problems())
            if not found or time.monotonic() > deadline:
                return self._report(found)
            time.sleep(0.05)

    def _clients(self, seed, count, is_done, with_faults):
        clients = [Client(self._server, self.ledger, f"{seed} {number}") for number in range(count)]
        return [self._thread(client.run, is_done, with_faults) for client in clients]

    def _thread(self, *call):
        thread = threading.Thread(target=self._guarded, args=call, daemon=True)
        thread.start()
        return thread

    def _guarded(self, function, *arguments):
        try:
            function(*arguments)
        except Exception:
            self.ledger.violate(traceback.format_exc(limit=-3))

    def _join(self, threads):
        for thread in threads:
            thread.join()  # each of its waits has a limit
        self.ledger.check_all_ended()

    def _report(self, problems):
        for problem in problems:
            self.ledger.violate(problem)


def missing(happened):
    """KILLED stands for a kill that struck a request."""
    return [name for name in (*TRAFFIC, *GIVING_UP, *FAULTS, KILLED) if not happened[name]]
