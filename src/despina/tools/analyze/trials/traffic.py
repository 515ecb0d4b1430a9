"""One measurement of a trial's server, by the load generator of `despina perf`."""

import dataclasses
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from despina.core.config import ModelConfig
from despina.tools import perf
from despina.tools.analyze.records import AnalysisError, Concurrencies, ModelFigures, OutOfTime, TrialMeasurement
from despina.tools.analyze.trials.server import TrialServer
from despina.tools.perf.errors import no_such_input

_WARMUP, _FIRST_WARMUP = 0.2, 0.5  # of a window
_CYCLES_IN_A_WINDOW = 2
_OVERLOADED = ("HTTP 503", "UNAVAILABLE")


@dataclasses.dataclass(frozen=True)
class Workload:
    """The requests of an analysis. A shape's name or a file's path that starts with MODEL= is for that model only."""

    inputs: perf.Inputs = dataclasses.field(default_factory=perf.Inputs)
    protocol: Literal["http", "grpc"] = "http"
    window: float = 1.0
    pad_inputs: tuple[str, ...] = ()  # each as the parameter of that name, perhaps after MODEL=

    def files_of(self, model: str, models: list[str]) -> list[Path]:
        return [Path(path) for path in _for_model(list(map(str, self.inputs.files)), model, models).values()]

    def inputs_of(self, model: str, models: list[str], config: ModelConfig) -> perf.Inputs:
        """Returns perf's inputs for one of `models`, with only the shapes and files that are meant for it."""
        names = [tensor.name for tensor in config.input]
        shapes = {
            name: self.inputs.shapes[given]
            for given, name in _for_model(list(self.inputs.shapes), model, models).items()
            if name in names or given != name or len(models) == 1  # perf has the words for a wrong name
        }
        return dataclasses.replace(self.inputs, shapes=shapes, files=self.files_of(model, models))

    def check_shapes(self, models: list[str], served: Mapping[str, ModelConfig]) -> None:
        """Raises AnalysisError if a --shape names an input that none of the models has."""
        names = [tensor.name for model in models for tensor in served[model].input]
        for name in self.inputs.shapes:
            if name not in names and name.partition("=")[0] not in models:
                raise AnalysisError(f"--shape: {no_such_input(name, names)}", 2)


class TrialTraffic:
    """The load generator for one trial's server. `rates` are guesses at each model's requests a second."""

    def __init__(self, server: TrialServer, window: float, jobs: dict[str, perf.PerfJob], rates: dict[str, float]):
        self._server, self._window, self._jobs, self._rates = server, window, jobs, rates
        self._warmup = _FIRST_WARMUP * window

    def measure(self, load: Concurrencies, timeout: float, deadline: float) -> TrialMeasurement:
        """Measures the models at one load, twice if the warm-up proves short. Raises TrialFailed or OutOfTime."""
        # Until every client has been answered once, latencies are those of a queue that is still filling.
        cycle = max(clients / self._rates.get(model, float("inf")) for model, clients in load.items())
        for _ in range(2):
            warmup = max(self._warmup, 1.2 * cycle)
            duration = max(self._window, _CYCLES_IN_A_WINDOW * cycle)
            timing = perf.Timing(duration=duration, warmup=warmup, timeout=timeout)
            results = self._run_perf(load, timing, deadline)
            figures = {result.model: self._to_figures(result, load[result.model]) for result in results}
            self._rates.update({result.model: result.requests / result.seconds for result in results})
            cycle = max((clients - 1) / self._rates[model] for model, clients in load.items())
            if cycle <= 2 * warmup or any(each.refused for each in figures.values()):
                break
        self._warmup = _WARMUP * self._window
        ram, gpus = self._server.monitor.read()
        self._server.check_alive()
        return TrialMeasurement(figures, ram, gpus, any(result.client_bound for result in results))

    def _run_perf(self, load: Concurrencies, timing: perf.Timing, deadline: float) -> list[perf.PerfMeasurement]:
        """Runs perf once, kills the server at `deadline`, and turns perf's errors into the analysis's."""
        if time.monotonic() + timing.warmup + (timing.duration or 0) > deadline:
            raise OutOfTime
        jobs = [dataclasses.replace(self._jobs[model], load=perf.Concurrency(count)) for model, count in load.items()]
        is_out_of_time = threading.Event()

        def give_up() -> None:
            is_out_of_time.set()
            self._server.kill()  # which ends the measurement, whatever it waits for

        timer = threading.Timer(deadline - time.monotonic(), give_up)
        timer.daemon = True
        timer.start()
        self._server.monitor.begin_window()
        try:
            return perf.measure_together(jobs, timing)
        except perf.InputError as error:
            raise AnalysisError(str(error), 2) from None
        except perf.PerfError as error:
            if "answered nothing" in str(error):
                raise self._server.diagnose("hang", f"no request was answered for {timing.timeout:.0f} s") from None
            raise self._server.diagnose("crash", str(error)) from None
        finally:
            timer.cancel()
            if is_out_of_time.is_set():
                raise OutOfTime

    def _to_figures(self, result: perf.PerfMeasurement, clients: int) -> ModelFigures:
        """Converts perf's result. Raises TrialFailed for any error but a full queue's."""
        error = result.first_error
        if error and "no answer within" in error:
            raise self._server.diagnose("hang", f"a request to {result.model} got {error}")
        # A full queue marks the most clients that the config is meant for, and is no fault of it.
        is_full = error and error.startswith(_OVERLOADED) and clients > 1 and "unknown model" not in error
        if result.latency is None or (error and not is_full):
            raise self._server.diagnose("errors", f"{result.model} answered {error}")
        refused = result.errors + result.other_errors
        p50_ms, p99_ms = 1e3 * result.latency.p50, 1e3 * result.latency.p99
        return ModelFigures(clients, result.throughput, p50_ms, p99_ms, result.requests, refused)


def _for_model(values: list[str], model: str, models: list[str]) -> dict[str, str]:
    """Maps each value that is for all models, or for this one, to itself without its MODEL=."""
    parts = {value: value.partition("=") for value in values}
    shared = {value: value for value, (owner, mark, _) in parts.items() if not (mark and owner in models)}
    return shared | {value: rest for value, (owner, mark, rest) in parts.items() if mark and owner == model}
