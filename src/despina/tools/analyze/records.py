"""What is measured, as results.json holds it. The field names are part of that format."""

from collections.abc import Iterable, Sequence
from statistics import fmean, geometric_mean, median
from typing import Any, Literal

from msgspec import Struct

from despina.core.config import ModelConfig

FORMAT_VERSION = 1

Changes = dict[str, dict[str, int]]  # by model and knob: how a config differs from the default
Concurrencies = dict[str, int]  # the concurrency of each model that gets requests
Purpose = Literal["search", "sweep", "alone", "confirm"]
FailureKind = Literal["load", "crash", "hang", "memory", "errors", "answers"]

_NEARLY_BEST = 0.97  # a lower concurrency is preferred if it keeps this much of the best throughput


class AnalysisError(Exception):
    """The analysis cannot go on. The message names the cause and the fix."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class ModelFigures(Struct, frozen=True):
    """One model's throughput and latency at one concurrency, as its clients saw them."""

    concurrency: int
    throughput: float  # rows a second
    p50_ms: float
    p99_ms: float
    requests: int
    refused: int = 0  # by a limit on the queue


class GpuUse(Struct, frozen=True):
    """What a trial's server used of one GPU."""

    memory_bytes: int  # the peak since the server started
    utilization: float | None  # the mean, from 0 to 1; a MIG device does not tell


class TrialMeasurement(Struct, frozen=True):
    """The figures of every model at one load, and the memory that their server used."""

    models: dict[str, ModelFigures]
    ram_bytes: int  # the peak PSS of the server and all that it started
    gpus: dict[str, GpuUse] = {}  # by UUID
    client_bound: bool = False

    @property
    def load(self) -> Concurrencies:
        return {name: figures.concurrency for name, figures in self.models.items()}

    @property
    def throughput(self) -> float:
        """The models' geometric mean, so that a tenth more counts the same for a slow model as for a fast one."""
        return geometric_mean(max(figures.throughput, 1e-9) for figures in self.models.values())

    @property
    def p99_ms(self) -> float:
        return max(figures.p99_ms for figures in self.models.values())

    @property
    def gpu_bytes(self) -> int:
        """The memory used on the fullest GPU."""
        return max((use.memory_bytes for use in self.gpus.values()), default=0)

    @staticmethod
    def typical(measurements: Sequence["TrialMeasurement"]) -> "TrialMeasurement":
        """Merges measurements of one load: the geometric mean throughput, the median latency, and the peak memory."""
        models = {}
        for name in measurements[0].models:
            figures = [each.models[name] for each in measurements]
            models[name] = ModelFigures(
                figures[0].concurrency,
                geometric_mean(max(each.throughput, 1e-9) for each in figures),
                median(each.p50_ms for each in figures),
                median(each.p99_ms for each in figures),
                sum(each.requests for each in figures),
                sum(each.refused for each in figures),
            )
        gpus = {}
        for uuid in measurements[0].gpus:
            uses = [each.gpus[uuid] for each in measurements if uuid in each.gpus]
            known = [use.utilization for use in uses if use.utilization is not None]
            gpus[uuid] = GpuUse(max(use.memory_bytes for use in uses), fmean(known) if known else None)
        mostly_client_bound = 2 * sum(each.client_bound for each in measurements) > len(measurements)
        return TrialMeasurement(models, max(each.ram_bytes for each in measurements), gpus, mostly_client_bound)


class Limits(Struct, frozen=True):
    """The user's bounds on latency and memory. Its repr is stored in results.json, so the class keeps its name."""

    p99_ms: float | None = None
    ram_bytes: int | None = None
    gpu_bytes: int | None = None

    def latency_ratio(self, figures: ModelFigures) -> float:
        """Returns p99 over its limit, or at least 1.5 if requests were refused. Above 1, there are too many clients."""
        ratio = figures.p99_ms / self.p99_ms if self.p99_ms else 0.0
        return max(ratio, 1.5) if figures.refused else ratio

    def worst_latency_ratio(self, measurement: TrialMeasurement) -> float:
        return max(map(self.latency_ratio, measurement.models.values()))

    def memory_ratio(self, measurement: TrialMeasurement) -> float:
        """Returns memory over its limit, for RAM or the fullest GPU, whichever is higher. 0 with no limit."""
        pairs = (measurement.ram_bytes, self.ram_bytes), (measurement.gpu_bytes, self.gpu_bytes)
        return max(used / limit if limit else 0.0 for used, limit in pairs)

    def worst_ratio(self, measurement: TrialMeasurement) -> float:
        """Returns the highest ratio of a figure to its limit. Above 1, a limit is broken."""
        return max(self.memory_ratio(measurement), self.worst_latency_ratio(measurement))

    def best_of(self, measurements: list[TrialMeasurement]) -> TrialMeasurement:
        """Returns the fastest measurement within the limits, or else the nearest to them."""
        within = [each for each in measurements if self.worst_ratio(each) <= 1]
        if not within:
            timely = [each for each in measurements if self.worst_latency_ratio(each) <= 1]
            return max(timely, key=lambda each: each.throughput) if timely else min(measurements, key=self.worst_ratio)
        enough = _NEARLY_BEST * max(each.throughput for each in within)
        return min((each for each in within if each.throughput >= enough), key=lambda each: sum(each.load.values()))


class TrialFailure(Struct, frozen=True):
    """Why a config did not work."""

    kind: FailureKind
    detail: str


class TrialFailed(Exception):
    """Raised when a config does not work. The runner records it as the trial's result, and goes on."""

    def __init__(self, kind: FailureKind, detail: str) -> None:
        super().__init__(detail)
        self.failure = TrialFailure(kind, detail)


class OutOfTime(Exception):
    """The budget ran out in the middle of a trial, which says nothing about its config."""


class ConfigTrial(Struct, frozen=True):
    """One config on one server, at one load or several."""

    purpose: Purpose
    changes: Changes
    measurements: list[TrialMeasurement]
    failure: TrialFailure | None = None
    began: float = 0.0  # seconds into the budget
    seconds: float = 0.0
    start_seconds: float = 0.0  # of those, until its server served
    busy: dict[str, float] = {}  # by model: the seconds that its instances computed
    alone: str = ""  # the one model that was loaded
    rival: Changes = {}  # in a confirmation, on both sides: the config that is set against the default

    @staticmethod
    def typical_by_load(trials: Iterable["ConfigTrial"]) -> list[TrialMeasurement]:
        """Returns one typical measurement for each load that occurs in the trials."""
        measurements = [each for trial in trials for each in trial.measurements]
        loads = {tuple(each.load.items()): each.load for each in measurements}.values()
        return [TrialMeasurement.typical([each for each in measurements if each.load == load]) for load in loads]


class Device(Struct, frozen=True):
    """Main memory or a GPU, with its capacity."""

    name: str
    memory_bytes: int
    uuid: str = ""  # empty for main memory


class AnalysisResults(Struct, kw_only=True):
    """The whole of results.json: the setting, and every trial so far. A later run resumes from it."""

    version: int = FORMAT_VERSION
    setting: dict[str, str]  # all that the figures depend on; a run resumes only if none of it has changed
    repository: str
    models: list[str]
    limits: Limits
    rows: int = 1  # of each request
    cpus: int
    devices: list[Device]
    members: dict[str, list[str]] = {}  # for each of `models`: itself, and all that it needs
    served: dict[str, dict[str, Any]] = {}  # each member's default config, as the server completed it
    spent_seconds: float = 0.0
    searched_with: tuple[float, int] = (0.0, 0)  # the time budget and the most trials under which the search ended
    trials: list[ConfigTrial] = []
    published: dict[str, str] = {}  # by model: the SHA-256 of the config that was written for it

    def served_configs(self) -> dict[str, ModelConfig]:
        return {name: ModelConfig.from_json(json) for name, json in self.served.items()}

    def members_of(self, models: Iterable[str]) -> list[str]:
        """Returns these models and all that they need, each once."""
        return list(dict.fromkeys(name for model in models for name in self.members[model]))

    def trials_for(self, *purposes: Purpose) -> list[ConfigTrial]:
        return [trial for trial in self.trials if trial.purpose in purposes]

    def trials_of(self, changes: Changes) -> list[ConfigTrial]:
        """Returns the trials of one config with all models loaded."""
        return [trial for trial in self.trials if trial.changes == changes and not trial.alone]

    def changes_for(self, model: str, changes: Changes) -> Changes:
        """Returns the part of `changes` that concerns a model and all that it needs."""
        return {name: knobs for name, knobs in changes.items() if name in self.members[model]}
