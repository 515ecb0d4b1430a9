"""Which settings may be varied for a model, and over which values."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from despina.core.config import ModelConfig
from despina.repository.backends.known import LLM, OPENVINO, PYTORCH, TENSORFLOW, THREAD_PARAMETERS
from despina.tools.analyze.records import Changes
from despina.tools.analyze.search.padding import AS_WRITTEN, OFF, padding_of

BATCH, DELAY, INSTANCES, THREADS, PADDING = "batch_size", "queue_delay_us", "instances", "threads", "padding"

LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

Point = tuple[int, ...]  # a value for each knob

_DELAYS = (0, 100, 500, 2000, 8000)
_LARGEST_BATCH = 128
_MOST_ON_A_GPU = 4
_LEAST_ON_CPUS = 8  # a model that waits for I/O, or for other models, gains from more instances than CPUs


@dataclass(frozen=True)
class Knob:
    """One setting that the search may vary, and its possible values."""

    models: tuple[str, ...]  # several for the instances of a worker group
    name: str
    values: tuple[int, ...]
    default: int

    def position(self, value: int) -> float:
        """Maps a value to a scale where a step of 1 tends to matter about as much for every knob."""
        if self.name == PADDING:  # whether it pads matters more than to which sizes
            return 0.0 if value == OFF else 0.75 + value / 4
        if self.name == DELAY:
            return math.log2(1 + value / 200) / 5
        return math.log2(value) / (3 if self.name == BATCH else 1.5)


@dataclass(frozen=True)
class SearchSpace:
    """All knobs of an analysis. A config is a `Point` in it, or the `Changes` from its default."""

    knobs: tuple[Knob, ...]
    cpus: int = 1
    notes: tuple[str, ...] = ()  # what is not varied, and why
    rows: int = 1  # of a request
    pad_values: Mapping[str, str] = field(default_factory=dict)  # pad_inputs, of the models with a padding knob

    @property
    def default(self) -> Point:
        return tuple(knob.default for knob in self.knobs)

    @property
    def size(self) -> int:
        """The number of configs in the full grid."""
        return math.prod(len(knob.values) for knob in self.knobs)

    def to_changes(self, point: Point) -> Changes:
        changes: Changes = {}
        for knob, value in zip(self.knobs, point, strict=True):
            for model in knob.models if value != knob.default else ():
                changes.setdefault(model, {})[knob.name] = value
        return changes

    def to_point(self, changes: Changes) -> Point:
        return tuple(changes.get(knob.models[0], {}).get(knob.name, knob.default) for knob in self.knobs)

    def values_for(self, point: Point, model: str) -> dict[str, int]:
        return {knob.name: value for knob, value in zip(self.knobs, point, strict=True) if model in knob.models}

    def with_values(self, point: Point, model: str, wanted: Mapping[str, int]) -> Point:
        """Returns `point` with the model's knobs set to the values nearest to those `wanted`."""
        values = (
            min(knob.values, key=lambda value: abs(value - wanted[knob.name]))
            if model in knob.models and knob.name in wanted
            else value
            for knob, value in zip(self.knobs, point, strict=True)
        )
        return self.normalize(tuple(values))

    def normalize(self, point: Point) -> Point:
        """Resets the queue delay and any new padding of each model whose batch size is 1, where they gain nothing."""
        for batch, index in self._indexes_needing_batches:
            if point[batch] == 1:
                point = (*point[:index], self.knobs[index].default, *point[index + 1 :])
        return point

    @functools.cached_property
    def _indexes_needing_batches(self) -> list[tuple[int, int]]:
        unpadded = [pair for pair in self.index_pairs(BATCH, PADDING) if self.knobs[pair[1]].default == OFF]
        return self.index_pairs(BATCH, DELAY) + unpadded

    def index_pairs(self, first: str, second: str) -> list[tuple[int, int]]:
        """Returns the indexes of the knobs with these two names, for each model that has both."""
        at = {(model, knob.name): index for index, knob in enumerate(self.knobs) for model in knob.models}
        return [(at[model, first], at[model, name]) for model, name in at if name == second and (model, first) in at]

    def is_distinguishable_by(self, point: Point, clients: int) -> bool:
        """Whether so many clients could tell each changed batch size from the default, and from the next smaller."""
        most = clients * self.rows
        return not any(
            knob.name == BATCH and value != knob.default and (min(value, knob.default) >= most or value >= 2 * most)
            for knob, value in zip(self.knobs, point, strict=True)
        )

    def neighbours(self, point: Point) -> Iterator[Point]:
        """Yields the configs one knob away. Counts rise two steps at most, as an instance may cost much memory."""
        for index, knob in enumerate(self.knobs):
            here = knob.values.index(point[index])
            for there, value in enumerate(knob.values):
                if there != here and (knob.name in (BATCH, DELAY, PADDING) or there <= here + 2):
                    yield self.normalize((*point[:index], value, *point[index + 1 :]))

    def saturating_clients(self, point: Point) -> int:
        """Returns how many requests of one row give every instance of any model a full batch."""
        settings = [self.values_for(point, knob.models[0]) for knob in self.knobs]
        return max((each.get(BATCH, 1) * each.get(INSTANCES, 1) for each in settings), default=1)


def build_space(
    configs: Mapping[str, ModelConfig],
    idle: Sequence[str],
    cpus: int,
    rows: int,
    pad_values: Mapping[str, str] | None = None,
    padding_notes: Sequence[str] = (),
) -> SearchSpace:
    """Builds the knobs for the served configs. `idle` models got no request, and `rows` are those of one request.

    `pad_values` has pad_inputs for the models whose padding is to be searched.
    """
    knobs: list[Knob] = []
    notes, pad_values = list(padding_notes), pad_values or {}
    groups: dict[str, list[str]] = {}
    for name, config in configs.items():
        if config.is_ensemble:
            notes.append(f"{name} is an ensemble, so its steps are tuned in its place.")
        elif name in idle:
            notes.append(f"{name} was loaded, but no request reached it, so it is left as it is.")
        elif config.backend == LLM:
            notes.append(f"{name} is on the llm backend, which batches by itself; see its model.yaml for settings.")
        else:
            knobs += [*_batching_knobs(name, config, rows, notes), *_thread_knobs(name, config, cpus, notes)]
            knobs += [_make_knob([name], PADDING, range(AS_WRITTEN), padding_of(config))] * (name in pad_values)
            groups.setdefault(config.worker_group or f"/{name}", []).append(name)
    for members in groups.values():
        knobs += _instance_knobs(members, [configs[member] for member in members], cpus, notes)
    order, names = list(configs), (BATCH, DELAY, PADDING, INSTANCES, THREADS)
    knobs.sort(key=lambda knob: (order.index(knob.models[0]), names.index(knob.name)))
    return SearchSpace(tuple(knob for knob in knobs if len(knob.values) > 1), cpus, tuple(notes), rows, pad_values)


def batch_limit(config: ModelConfig) -> int:
    """Returns the largest batch that the server aims to gather."""
    if not config.dynamic_batching:
        return 1
    return max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size)


def thread_count(config: ModelConfig, cpus: int) -> int:
    """Returns the threads of one instance: what the config sets, or else the backend's default."""
    parameters, backend, instances = config.parameters, config.backend, _instance_counts(config)
    text = next((parameters[key].strip() for key in THREAD_PARAMETERS[backend] if key in parameters), "")
    if text.isdecimal() and int(text):
        return int(text)
    defaults = {OPENVINO: cpus, TENSORFLOW: cpus, PYTORCH: cpus // sum(instances)}
    return max(1, defaults.get(backend, cpus - sum(instances) + 1))


def _make_knob(models: Sequence[str], name: str, values: Sequence[int], default: int) -> Knob:
    return Knob(tuple(models), name, tuple(sorted({*values, default})), default)


def _instance_counts(config: ModelConfig) -> list[int]:
    return [group.count for group in config.instance_group if not group.passive] or [1]


def _is_on_gpu(config: ModelConfig) -> bool:
    return any(group.kind == "KIND_GPU" for group in config.instance_group)


def _batching_knobs(name: str, config: ModelConfig, rows: int, notes: list[str]) -> list[Knob]:
    if config.has_sequences:
        notes.append(f"{name} has sequences, whose slots follow max_batch_size, so its batching is left as it is.")
        return []
    if not config.max_batch_size:
        notes.append(f"{name} has max_batch_size 0: its tensors have no batch dimension, so batching is not tried.")
        return []
    largest = max(_LARGEST_BATCH, 4 * config.max_batch_size)
    sizes = [2**power for power in range(largest.bit_length()) if 2**power > rows]
    delay = config.dynamic_batching.max_queue_delay_microseconds if config.dynamic_batching else 0
    return [
        _make_knob([name], BATCH, [1, *sizes, config.max_batch_size], batch_limit(config)),
        _make_knob([name], DELAY, _DELAYS, delay),
    ]


def _thread_knobs(name: str, config: ModelConfig, cpus: int, notes: list[str]) -> list[Knob]:
    if config.backend not in THREAD_PARAMETERS:
        notes.append(f"{name} runs on the {config.backend} backend, which has no parameter for threads.")
        return []
    if _is_on_gpu(config) or config.parameters.get("TARGET_DEVICE", "CPU") != "CPU":
        notes.append(f"{name} does not compute on the CPU, so its threads are left as they are.")
        return []
    counts = [cpus, *(count for count in LEVELS if count <= cpus)]
    return [_make_knob([name], THREADS, counts, thread_count(config, cpus))]


def _instance_knobs(names: Sequence[str], configs: Sequence[ModelConfig], cpus: int, notes: list[str]) -> list[Knob]:
    default = max(count for config in configs for count in _instance_counts(config))
    most = _MOST_ON_A_GPU if any(map(_is_on_gpu, configs)) else max(cpus, _LEAST_ON_CPUS)
    least = 1
    if any(config.has_sequences for config in configs):
        least = default
        notes.append(f"{', '.join(names)} gets no fewer instances than it has, since they hold its sequences' slots.")
    if len(names) > 1:
        notes.append(f"{', '.join(names)} share a worker group, so their instance counts move together.")
    counts = [count for count in LEVELS if least <= count <= max(most, 2 * default)]
    return [_make_knob(names, INSTANCES, counts, default)]
