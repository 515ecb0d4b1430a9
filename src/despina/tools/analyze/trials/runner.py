"""Runs trials on real servers, one server at a time, and saves each as it ends."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from despina.core.errors import quote
from despina.core.system.gpus import Gpu
from despina.tools import perf
from despina.tools.analyze.records import (
    AnalysisError,
    AnalysisResults,
    Changes,
    Concurrencies,
    ConfigTrial,
    OutOfTime,
    TrialFailed,
    TrialFailure,
    TrialMeasurement,
)
from despina.tools.analyze.report import wording
from despina.tools.analyze.search.plan import LoadSchedule
from despina.tools.analyze.search.space import BATCH, SearchSpace, batch_limit, build_space
from despina.tools.analyze.sources import UserRepository
from despina.tools.analyze.store import OutputFolder
from despina.tools.analyze.trials.monitor import ResourceMonitor
from despina.tools.analyze.trials.padding_check import PaddingCheck
from despina.tools.analyze.trials.server import TrialServer
from despina.tools.analyze.trials.staging import StagingRepository
from despina.tools.analyze.trials.traffic import TrialTraffic, Workload

_UNKNOWN_MODEL = re.compile(r"""unknown model: \\?['"](.+?)\\?['"]""")
_LABELS = {"search": "trial", "sweep": "sweep", "alone": "alone", "confirm": "turn"}


@dataclass(frozen=True)
class TrialConfig:
    """What every trial is run with."""

    sources: UserRepository
    staging: StagingRepository
    store: OutputFolder
    workload: Workload
    serve_flags: Sequence[str] = ()
    gpus: Sequence[Gpu] = ()
    # The least seconds after which a server that has not started, or a request with no answer, counts as hung.
    start_timeout: float = 20.0
    request_timeout: float = 10.0


class TrialRunner:
    """Runs the plan's trials. `began` is when this run started to use the time budget, on the monotonic clock."""

    def __init__(self, results: AnalysisResults, config: TrialConfig, began: float, say: Callable[[str], None]) -> None:
        self._results, self._config, self._say = results, config, say
        self._budget_start = began - results.spent_seconds
        self._running: tuple[Changes, TrialServer, TrialTraffic] | None = None
        self._padding: tuple[int, PaddingCheck] | None = None  # with the number of served configs that it knows

    @property
    def space(self) -> SearchSpace:
        results = self._results
        default = next((trial for trial in results.trials_for("search") if not trial.failure), None)
        idle = [name for name in results.served if default and not default.busy.get(name)]
        padding = self._padding_check()
        padded = (padding.values, padding.notes) if padding else ({}, [])
        return build_space(results.served_configs(), idle, results.cpus, results.rows, *padded)

    def spent(self) -> float:
        return time.monotonic() - self._budget_start

    def config_texts(self, names: Sequence[str], changes: Changes) -> dict[str, str]:
        rows = dict.fromkeys(self._results.models, self._results.rows)
        return self._config.sources.config_texts(names, changes, self.space, self._results.served_configs(), rows)

    def run(self, planned: ConfigTrial, schedule: LoadSchedule, until: float) -> ConfigTrial:
        """Runs and saves a trial. Repeats it if a callee was not loaded, and once if the default's requests fail."""
        purpose, changes, alone = planned.purpose, planned.changes, planned.alone
        targets = [alone] if alone else self._results.models
        title = f"{alone} alone" if alone else f"{_LABELS[purpose]} {len(self._results.trials_for(purpose)) + 1}"
        if not self._results.trials:
            self._say(f"starting {', '.join(self._results.members_of(targets))}")
        may_retry = not changes  # all else is judged by the default, so one stray error must not rule it out
        while True:
            trial = self._attempt(msgspec.structs.replace(planned, began=self.spent()), targets, schedule, until)
            if trial.failure and self._add_missing_callees(trial.failure, targets):
                continue
            if not (trial.failure and trial.failure.kind == "errors" and may_retry):
                break
            may_retry = False
        if trial.failure and not changes:
            self._on_default_failed(trial, trial.failure, targets)
        self._results.trials.append(trial)
        self._results.spent_seconds = self.spent()
        self._config.store.save(self._results)
        outcome = wording.format_outcome(trial, self._results.limits)
        self._say(f"[{self.spent():4.0f} s] {title}, {wording.config(changes)}: {outcome}")
        return trial

    def stop_server(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].stop()

    def _padding_check(self) -> PaddingCheck | None:
        """Returns None until a trial has had all models loaded, and so has shown which others they call."""
        results = self._results
        if results.trials_for("search") and not (self._padding and self._padding[0] == len(results.served)):
            self._padding = len(results.served), PaddingCheck(results, self._config.workload)
        return self._padding[1] if self._padding else None

    def _check_answers(self, changes: Changes, deadline: float) -> None:
        """Checks, on trial servers, that the config's padding keeps the answers. Raises TrialFailed."""

        @contextlib.contextmanager
        def serve(tried: Changes) -> Iterator[TrialServer]:
            self._start_server(tried, self._results.models, deadline)
            assert self._running
            try:
                yield self._running[1]
            finally:
                self.stop_server()

        if padding := self._padding_check():
            padding.require_same_answers(changes, serve, self._request_timeout(deadline))

    def _attempt(self, trial: ConfigTrial, targets: Sequence[str], schedule: LoadSchedule, until: float) -> ConfigTrial:
        """Runs a trial once, and returns it filled in. Two turns in a row of one config share a server."""
        deadline, failure, start_seconds = self._budget_start + until, None, 0.0
        measurements: list[TrialMeasurement] = []
        busy: dict[str, float] = {}
        keeps_server = False
        try:
            if not (self._running and (trial.purpose, trial.changes) == ("confirm", self._running[0])):
                self.stop_server()
                if trial.purpose == "search":  # any other has a config that passed there
                    self._check_answers(trial.changes, deadline)
                    trial = msgspec.structs.replace(trial, began=self.spent())  # later trials will not take that time
                self._start_server(trial.changes, targets, deadline)
                start_seconds = self.spent() - trial.began
            assert self._running
            _, server, traffic = self._running

            def measure(load: Concurrencies) -> TrialMeasurement:
                measurements.append(traffic.measure(load, self._request_timeout(deadline), deadline))
                if trial.purpose == "search" and len(measurements) == 1:
                    busy.update({name: _busy_seconds(server, name) for name in self._results.members_of(targets)})
                return measurements[-1]

            schedule(measure)
            keeps_server = trial.purpose == "confirm"  # the next turn may be its own again
        except TrialFailed as error:
            failure = error.failure
        except OutOfTime:
            if trial.purpose != "search" or not measurements:  # a search can use a part of a curve
                raise
        finally:
            if not keeps_server:
                self.stop_server()
        seconds = self.spent() - trial.began
        return msgspec.structs.replace(
            trial, measurements=measurements, failure=failure, seconds=seconds, start_seconds=start_seconds, busy=busy
        )

    def _start_server(self, changes: Changes, targets: Sequence[str], deadline: float) -> None:
        config, results, members = self._config, self._results, self._results.members_of(targets)
        usual = max((trial.start_seconds for trial in results.trials if not trial.changes), default=0.0)
        if time.monotonic() + usual > deadline:
            raise OutOfTime
        config.staging.write_models(members, self.config_texts(members, changes))
        monitor = ResourceMonitor(config.gpus, results.limits.ram_bytes)
        log = config.store.scratch / "server.log"
        server = TrialServer(config.staging.root, members, config.serve_flags, log, monitor)
        try:
            # Nothing tells how long the default may take.
            timeout = max(config.start_timeout, 4 * usual) if changes and usual else float("inf")
            server.wait_until_serving(timeout, deadline)
            self._read_configs(server, members, changes)
            self._running = changes, server, self._build_traffic(server, targets)
        except BaseException:
            server.stop()
            raise

    def _read_configs(self, server: TrialServer, members: Sequence[str], changes: Changes) -> None:
        """Records the default configs as the server completed them, and checks that a changed batch size holds."""
        results = self._results
        for name in members:
            if name not in results.served and name not in changes:
                results.served[name] = server.config_of(name).json
            elif BATCH in changes.get(name, {}) and batch_limit(server.config_of(name)) != changes[name][BATCH]:
                raise TrialFailed("load", f"{name} sets max_batch_size itself, in auto_complete_config")
        if all(model in results.served for model in results.models):
            self._config.workload.check_shapes(results.models, results.served_configs())

    def _build_traffic(self, server: TrialServer, targets: Sequence[str]) -> TrialTraffic:
        workload, jobs = self._config.workload, {}
        for model in targets:
            served = server.config_of(model)
            # Over HTTP a stream would go by the generate route, which takes only JSON.
            protocol = "grpc" if served.is_decoupled else workload.protocol
            target = perf.PerfTarget(server.addresses[protocol], protocol)
            inputs = workload.inputs_of(model, self._results.models, served)
            jobs[model] = perf.PerfJob(target, model, inputs=inputs)
        rates: dict[str, float] = {}
        for model, figures in (pair for each in self._measurements() for pair in each.models.items()):
            rates[model] = max(rates.get(model, 0.0), figures.throughput / self._results.rows)
        return TrialTraffic(server, workload.window, jobs, rates)

    def _request_timeout(self, deadline: float) -> float:
        """Returns the seconds after which a request counts as hung: ten times the slowest p99, once one is known."""
        least = self._config.request_timeout
        if slowest := max((each.p99_ms for each in self._measurements()), default=0.0):
            return max(least, 10 * slowest / 1000)
        return max(least, (deadline - time.monotonic()) / 3)

    def _measurements(self) -> list[TrialMeasurement]:
        return [each for trial in self._results.trials for each in trial.measurements]

    def _add_missing_callees(self, failure: TrialFailure, targets: Sequence[str]) -> bool:
        """Adds the repository's models that a failed call found unloaded. Returns whether there were any."""
        sources, results, loaded = self._config.sources, self._results, self._results.members_of(targets)
        missing = [name for name in _UNKNOWN_MODEL.findall(failure.detail) if name in sources and name not in loaded]
        callers = [target for target in targets if failure.detail.startswith(f"{target} answered")] or targets
        for target in callers if missing else ():
            results.members[target] = sources.needed_by([*results.members[target], *missing])
            results.setting = sources.fingerprints(results.members[target]) | results.setting
        return bool(missing)

    def _on_default_failed(self, trial: ConfigTrial, failure: TrialFailure, targets: Sequence[str]) -> None:
        """Raises if the requests seem at fault. Otherwise takes the written configs for the served ones."""
        if failure.kind == "errors" and not (trial.measurements or self._results.trials_for("search")):
            fix = "If the requests are at fault, give real ones with --input-data, or other sizes with --shape"
            subject = ", ".join(map(quote, targets))
            raise AnalysisError(f"a single client's requests to {subject} fail: {failure.detail}\n{fix}")
        for name in self._results.members_of(targets):
            self._results.served.setdefault(name, self._config.sources[name].draft.json)


def _busy_seconds(server: TrialServer, model: str) -> float:
    """Returns how long the model's instances have computed, by the server's statistics."""
    versions = server.fetch_model_info(model, "stats")["model_stats"]
    return float(sum(batch["compute_infer"]["ns"] for version in versions for batch in version["batch_stats"]) / 1e9)
