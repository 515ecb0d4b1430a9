"""The settings of an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from despina.core.log import LogSettings
from despina.engine.tracing.options import TraceOptions
from despina.repository.definition import ConfigOptions
from despina.repository.repositories import RepositoryLocation
from despina.scheduling.rate_limiter import ResourceKey
from despina.workers.gpus.usable import usable_gpus


@dataclass(frozen=True)
class LocalCacheOptions:
    """The settings of --cache-config=local."""

    size: int  # bytes


@dataclass(frozen=True)
class RedisOptions:
    """The settings of --cache-config=redis, under the same names. Times are in milliseconds."""

    host: str
    port: int
    user: str = ""
    password: str = field(default="", repr=False)
    db: int = 0
    connect_timeout: int = 1000
    socket_timeout: int = 500
    wait_timeout: int = 100
    pool_size: int = 4
    tls_enabled: bool = False
    cert: str = ""
    key: str = ""
    cacert: str = ""
    cacert_dir: str = ""


@dataclass(frozen=True)
class MetricsOptions:
    """The settings of the metrics. The first four are named as those of --metrics-config are."""

    counter_latencies: bool = True
    summary_latencies: bool = False
    histogram_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
    cpu: bool = True
    gpu: bool = True
    interval_seconds: float = 2.0  # the least between two readings of the machine


@dataclass(frozen=True)
class ChatOptions:
    """The settings of chats and completions. An empty one leaves the choice to each model."""

    tokenizer: str = ""  # a folder, or a name on the Hugging Face Hub
    template: str = ""  # its text
    default_max_tokens: int = 0
    lora_separator: str = ""


@dataclass(frozen=True)
class EngineOptions:
    """Everything that flags or an embedding program can set for an engine."""

    repositories: tuple[RepositoryLocation, ...]
    hub_models: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by name, each one's model.yaml
    server_id: str = "triton"
    control_mode: str = "none"  # or "poll", "explicit" or "on-demand"
    model_memory_limit: int = 0  # bytes, in on-demand mode; 0 for a share of the memory
    model_idle_seconds: float = 0.0  # in on-demand mode; 0 for never
    poll_seconds: int = 15
    namespacing: bool = False
    allow_model_upload: bool = False
    allow_client_shm: bool = False
    cpus: int = 0  # that thread pools are sized for; 0 for all that the process may use
    busy_poll_us: int = 0
    isolation: str = "process"  # or "thread"
    gpu_isolation: bool = True
    max_queue_seconds: float = 0.0
    max_pending_bytes: int = 0  # 0 for a share of the memory
    exit_timeout_seconds: int = 30
    startup_models: frozenset[str] | None = None  # None for all
    optional_models: frozenset[str] = frozenset()  # those of them that the server does without if they fail
    strict_readiness: bool = True
    parallel_loads: int = 4
    load_retries: int = 0
    load_timeout_seconds: int = 3600  # for each step of a load or a restart; 0 for none
    cache: LocalCacheOptions | RedisOptions | None = None
    rate_limit: bool = False
    rate_limit_resources: Mapping[ResourceKey, int] = field(default_factory=dict)
    config: ConfigOptions = field(default_factory=ConfigOptions)
    chat: ChatOptions = field(default_factory=ChatOptions)
    metrics: MetricsOptions = field(default_factory=MetricsOptions)
    trace: TraceOptions = field(default_factory=TraceOptions)
    log: LogSettings = field(default_factory=LogSettings)

    @property
    def takes_load_calls(self) -> bool:
        """Whether the API may load and unload models."""
        return self.control_mode in ("explicit", "on-demand")

    def with_visible_gpus(self) -> "EngineOptions":
        """Returns a copy that lists the GPUs which this process can use, or why it can use none."""
        gpus, fault = usable_gpus()
        return replace(self, config=replace(self.config, gpus=gpus, gpu_fault=fault))
