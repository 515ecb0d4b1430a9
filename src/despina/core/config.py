"""The typed, read-only view of a model's config, which all code outside `repository` reads.

Each class is a block of config.pbtxt, with its fields' names and defaults, but only the fields that some code reads.
An enum is the name of its value. An absent block is None, and so is a member of a `oneof` that is not set.

These are NamedTuples because every worker imports them, and a dataclass takes several times as long to define.
"""

import contextlib
from collections.abc import Mapping
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from despina.core.parameters import (
    MAX_CONCURRENT_BATCHES,
    MAX_EXECUTION_SECONDS,
    MOST_CONCURRENT_BATCHES,
    SWITCHES,
    WORKER_GROUP,
    parse_count,
    parse_seconds,
)

_Block = TypeVar("_Block")


class Reshape(NamedTuple):
    """The `reshape` of a tensor: its shape as the model sees it."""

    shape: tuple[int, ...] = ()


class TensorConfig(NamedTuple):
    """An entry of `input` or `output`."""

    name: str = ""
    data_type: str = "TYPE_INVALID"
    dims: tuple[int, ...] = ()
    reshape: Reshape | None = None
    optional: bool = False  # only of an input
    allow_ragged_batch: bool = False  # only of an input

    @property
    def model_dims(self) -> tuple[int, ...]:
        """The dimensions that the model sees: those of `reshape`, if there is one."""
        return self.reshape.shape if self.reshape else self.dims


class BatchInput(NamedTuple):
    """An entry of `batch_input`: a tensor that the server computes from a batch's requests."""

    kind: str = "BATCH_ELEMENT_COUNT"
    target_name: tuple[str, ...] = ()
    data_type: str = "TYPE_INVALID"
    source_input: tuple[str, ...] = ()


class BatchOutput(NamedTuple):
    """An entry of `batch_output`: outputs that are split among requests by the shapes of an input."""

    target_name: tuple[str, ...] = ()
    source_input: tuple[str, ...] = ()


class ResourceConfig(NamedTuple):
    """An amount of a named resource that an instance needs for each run: of its device, or `global`."""

    name: str = ""
    global_: bool = False  # `global` is a keyword
    count: int = 0  # type: ignore[assignment]


class RateLimiterConfig(NamedTuple):
    """The `rate_limiter` of an instance group."""

    resources: tuple[ResourceConfig, ...] = ()
    priority: int = 0


class InstanceGroup(NamedTuple):
    """An entry of `instance_group`: how many instances of the model run, and on which devices."""

    name: str = ""
    kind: str = "KIND_AUTO"
    count: int = 0  # type: ignore[assignment]
    gpus: tuple[int, ...] = ()
    profile: tuple[str, ...] = ()
    passive: bool = False
    rate_limiter: RateLimiterConfig | None = None


class QueuePolicyConfig(NamedTuple):
    timeout_action: str = "REJECT"
    default_timeout_microseconds: int = 0
    allow_timeout_override: bool = False
    max_queue_size: int = 0


class DynamicBatching(NamedTuple):
    preferred_batch_size: tuple[int, ...] = ()
    max_queue_delay_microseconds: int = 0
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_priority_level: int = 0
    default_queue_policy: QueuePolicyConfig | None = None
    priority_queue_policy: Mapping[int, QueuePolicyConfig] = {}


class SequenceControl(NamedTuple):
    """The signal that a control input carries (start, end, ready or the sequence's id), and its values."""

    kind: str = "CONTROL_SEQUENCE_START"
    int32_false_true: tuple[int, ...] = ()
    fp32_false_true: tuple[float, ...] = ()
    bool_false_true: tuple[bool, ...] = ()
    data_type: str = "TYPE_INVALID"

    @property
    def false_true(self) -> tuple[float, ...]:
        """The values for false and true, of whichever type is given. Empty for the sequence's id."""
        return self.int32_false_true or self.fp32_false_true or self.bool_false_true


class ControlInput(NamedTuple):
    """An input that the sequence batcher fills in, and that clients do not send."""

    name: str = ""
    control: tuple[SequenceControl, ...] = ()


class InitialState(NamedTuple):
    """A state's value at the start of a sequence: a file's bytes, or zeros."""

    dims: tuple[int, ...] = ()
    data_file: str | None = None


class StateConfig(NamedTuple):
    """An entry of `sequence_batching.state`: a tensor that the server carries from one request to the next."""

    input_name: str = ""
    output_name: str = ""
    data_type: str = "TYPE_INVALID"
    dims: tuple[int, ...] = ()
    initial_state: tuple[InitialState, ...] = ()

    @property
    def output(self) -> TensorConfig:
        return TensorConfig(self.output_name, self.data_type, self.dims)


class DirectStrategy(NamedTuple):
    """Sequence batching in which each sequence keeps one row of an instance's batch."""

    max_queue_delay_microseconds: int = 0
    minimum_slot_utilization: float = 0.0


class OldestStrategy(NamedTuple):
    """Sequence batching in which an instance batches the oldest requests of the sequences that it holds."""

    max_candidate_sequences: int = 0
    preferred_batch_size: tuple[int, ...] = ()
    max_queue_delay_microseconds: int = 0
    preserve_ordering: bool = False


class SequenceBatching(NamedTuple):
    direct: DirectStrategy | None = None
    oldest: OldestStrategy | None = None
    max_sequence_idle_microseconds: int = 0
    control_input: tuple[ControlInput, ...] = ()
    state: tuple[StateConfig, ...] = ()
    iterative_sequence: bool = False


class StepConfig(NamedTuple):
    """An ensemble's step. Each map goes from the step's own tensor names to the ensemble's."""

    model_name: str = ""
    model_version: int = 0
    input_map: Mapping[str, str] = {}
    output_map: Mapping[str, str] = {}


class EnsembleScheduling(NamedTuple):
    step: tuple[StepConfig, ...] = ()
    max_inflight_requests: int = 0


class WarmupInput(NamedTuple):
    data_type: str = "TYPE_INVALID"
    dims: tuple[int, ...] = ()
    random_data: bool | None = None
    input_data_file: str | None = None


class WarmupSample(NamedTuple):
    """An entry of `model_warmup`: a request that each instance runs before it serves."""

    name: str = ""
    batch_size: int = 0
    inputs: Mapping[str, WarmupInput] = {}
    count: int = 0  # type: ignore[assignment]


class ExtensionConfig(NamedTuple):
    """An execution accelerator or a repository agent."""

    name: str = ""
    parameters: Mapping[str, str] = {}


class ExecutionAccelerators(NamedTuple):
    gpu_execution_accelerator: tuple[ExtensionConfig, ...] = ()
    cpu_execution_accelerator: tuple[ExtensionConfig, ...] = ()


class GraphOptimization(NamedTuple):
    level: int = 0


class Optimization(NamedTuple):
    graph: GraphOptimization | None = None
    execution_accelerators: ExecutionAccelerators | None = None


class ModelOperations(NamedTuple):
    op_library_filename: tuple[str, ...] = ()


class TransactionPolicy(NamedTuple):
    """The block `model_transaction_policy`."""

    decoupled: bool = False


class RepositoryAgents(NamedTuple):
    agents: tuple[ExtensionConfig, ...] = ()


class ResponseCacheConfig(NamedTuple):
    enable: bool = False


class MetricIdentifier(NamedTuple):
    """Names the histogram that an entry of `model_metrics.metric_control` is for."""

    family: str = ""


class HistogramOptions(NamedTuple):
    """The bucket bounds in an entry of `model_metrics.metric_control`."""

    buckets: tuple[float, ...] = ()


class MetricControl(NamedTuple):
    """A model's own buckets for one of the server's histograms."""

    metric_identifier: MetricIdentifier | None = None
    histogram_options: HistogramOptions | None = None


class MetricsConfig(NamedTuple):
    """The `model_metrics` block, and not the server's --metrics-config."""

    metric_control: tuple[MetricControl, ...] = ()


class ModelConfig(NamedTuple):
    """A model's whole config, with properties for what several subsystems ask of it. Make one with `from_json`."""

    name: str = ""
    platform: str = ""
    backend: str = ""
    runtime: str = ""
    default_model_filename: str = ""
    max_batch_size: int = 0
    input: tuple[TensorConfig, ...] = ()
    output: tuple[TensorConfig, ...] = ()
    batch_input: tuple[BatchInput, ...] = ()
    batch_output: tuple[BatchOutput, ...] = ()
    instance_group: tuple[InstanceGroup, ...] = ()
    dynamic_batching: DynamicBatching | None = None
    sequence_batching: SequenceBatching | None = None
    ensemble_scheduling: EnsembleScheduling | None = None
    parameters: Mapping[str, str] = {}
    metric_tags: Mapping[str, str] = {}
    model_warmup: tuple[WarmupSample, ...] = ()
    optimization: Optimization | None = None
    model_operations: ModelOperations | None = None
    model_transaction_policy: TransactionPolicy | None = None
    model_repository_agents: RepositoryAgents | None = None
    response_cache: ResponseCacheConfig | None = None
    model_metrics: MetricsConfig | None = None
    # The whole config, as GET /v2/models/NAME/config has it: to hand out, hash or compare, and not to look into.
    json: dict[str, Any] = {}  # noqa: RUF012

    @staticmethod
    def from_json(json: Mapping[str, Any]) -> "ModelConfig":
        """Builds a config from its JSON, or from another server's, which may omit defaults and quote 64-bit numbers."""
        parameters = {key: value.get("string_value", "") for key, value in (json.get("parameters") or {}).items()}
        return block_from_json(ModelConfig, {**json, "parameters": parameters, "json": None})._replace(json=dict(json))

    @property
    def is_decoupled(self) -> bool:
        return bool(self.model_transaction_policy and self.model_transaction_policy.decoupled)

    @property
    def is_cached(self) -> bool:
        return bool(self.response_cache and self.response_cache.enable)

    @property
    def is_rate_limited(self) -> bool:
        return any(group.rate_limiter for group in self.instance_group)

    @property
    def is_ensemble(self) -> bool:
        return self.ensemble_scheduling is not None

    @property
    def has_sequences(self) -> bool:
        return self.sequence_batching is not None

    @property
    def steps(self) -> tuple[StepConfig, ...]:
        """An ensemble's steps. Empty for any other model."""
        return self.ensemble_scheduling.step if self.ensemble_scheduling else ()

    @property
    def step_models(self) -> list[str]:
        return [step.model_name for step in self.steps]

    @property
    def control_inputs(self) -> tuple[ControlInput, ...]:
        return self.sequence_batching.control_input if self.sequence_batching else ()

    @property
    def states(self) -> tuple[StateConfig, ...]:
        """The tensors of a sequence's implicit state."""
        return self.sequence_batching.state if self.sequence_batching else ()

    @property
    def worker_group(self) -> str:
        """The name of the model's worker group. Empty if it has none."""
        return self.parameters.get(WORKER_GROUP, "").strip()

    @property
    def max_concurrent_batches(self) -> int:
        """How many batches an instance runs at once. A wrong value, which the config's check reports, counts as 1."""
        with contextlib.suppress(ValueError):
            return parse_count(self.parameters.get(MAX_CONCURRENT_BATCHES, "1"), MOST_CONCURRENT_BATCHES)
        return 1

    @property
    def allows_direct_calls(self) -> bool:
        """Whether others in its worker group may call it as a function, since the engine need not see its requests."""
        needs_scheduler = self.is_ensemble or self.is_decoupled or self.has_sequences
        return not (needs_scheduler or self.is_cached or self.is_rate_limited or self.seconds(MAX_EXECUTION_SECONDS))

    def seconds(self, parameter: str, default: float = 0.0) -> float:
        """Returns a parameter as a number of seconds. Raises ValueError, unless the config has been checked."""
        text = self.parameters.get(parameter)
        return default if text is None else parse_seconds(text)

    def switch(self, parameter: str, default: bool) -> bool:
        """Returns a parameter as on or off, or `default` if it is absent or says neither."""
        return SWITCHES.get(self.parameters.get(parameter, "").strip().lower(), default)


def block_from_json(block: type[_Block], json: Mapping[str, Any]) -> _Block:
    """Makes one of the classes above from its part of a config's JSON."""
    given = ((name, kind, json.get(name.removesuffix("_"))) for name, kind in block.__annotations__.items())
    return block(**{name: _convert_json_value(kind, value) for name, kind, value in given if value is not None})


def _convert_json_value(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return _convert_json_value(arguments[0], value)
    if origin is tuple:
        return tuple(_convert_json_value(arguments[0], item) for item in value)
    if origin is Mapping:
        return {arguments[0](key): _convert_json_value(arguments[1], item) for key, item in value.items()}
    return block_from_json(kind, value) if issubclass(kind, tuple) else kind(value)
