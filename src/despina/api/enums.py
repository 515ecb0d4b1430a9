"""The API's enumerations, with Triton's names and numbers."""

import enum


class DataType(enum.IntEnum):
    """The type of a tensor's elements."""

    INVALID = 0
    BOOL = 1
    UINT8 = 2
    UINT16 = 3
    UINT32 = 4
    UINT64 = 5
    INT8 = 6
    INT16 = 7
    INT32 = 8
    INT64 = 9
    FP16 = 10
    FP32 = 11
    FP64 = 12
    BYTES = 13
    BF16 = 14


class MemoryType(enum.IntEnum):
    """The kind of memory that holds a tensor."""

    CPU = 0
    CPU_PINNED = 1
    GPU = 2


class DLDeviceType(enum.IntEnum):
    """A kind of device, by its number in DLPack."""

    kDLCPU = 1
    kDLCUDA = 2
    kDLCUDAHost = 3


class ModelControlMode(enum.IntEnum):
    """When models load: at the start only, whenever the repository changes, on `Server.load`, or on a request."""

    NONE = 0
    POLL = 1
    EXPLICIT = 2
    ON_DEMAND = 3


class RateLimitMode(enum.IntEnum):
    """Whether the rate limiter schedules executions by their resources and priorities."""

    OFF = 0
    EXEC_COUNT = 1


class LogFormat(enum.IntEnum):
    """The format of the log's lines."""

    DEFAULT = 0
    ISO8601 = 1
    JSON = 2


class InstanceGroupKind(enum.IntEnum):
    """The kind of device on which a model's instances run."""

    AUTO = 0
    CPU = 1
    GPU = 2
    MODEL = 3


class MetricFormat(enum.IntEnum):
    """The format that `Server.metrics` returns."""

    PROMETHEUS = 0


class MetricKind(enum.IntEnum):
    """The kind of a MetricFamily."""

    COUNTER = 0
    GAUGE = 1


class ModelBatchFlag(enum.IntEnum):
    """Whether a model's first dimension is the batch, as `Model.batch_properties` returns it."""

    UNKNOWN = 1
    FIRST_DIM = 2


class ModelTxnPropertyFlag(enum.IntEnum):
    """Whether a model sends one response for each request, as `Model.transaction_properties` returns it."""

    ONE_TO_ONE = 1
    DECOUPLED = 2


class RequestFlag(enum.IntFlag):
    """The flags by which a request starts or ends a sequence."""

    SEQUENCE_START = 1
    SEQUENCE_END = 2
