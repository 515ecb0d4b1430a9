"""The module in which Triton defines the classes of `triton_python_backend_utils`. Some models import from it."""

from despina.runtime.pb_utils.context import is_model_ready, load_model, unload_model
from despina.runtime.pb_utils.errors import TritonError, TritonModelException
from despina.runtime.pb_utils.logger import Logger
from despina.runtime.pb_utils.memory import MemoryType, PreferredMemory
from despina.runtime.pb_utils.metrics import Metric, MetricFamily, MetricKind
from despina.runtime.pb_utils.request import InferenceRequest, InferenceTrace
from despina.runtime.pb_utils.response import InferenceResponse
from despina.runtime.pb_utils.streams import InferenceResponseSender, ResponseIterator
from despina.runtime.pb_utils.stub_internals import SharedMemory, async_event_future_done_callback
from despina.runtime.pb_utils.tensor import Tensor

COUNTER = MetricKind.COUNTER
GAUGE = MetricKind.GAUGE
HISTOGRAM = MetricKind.HISTOGRAM
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU
TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU

shared_memory = SharedMemory()

__all__ = [
    "COUNTER",
    "GAUGE",
    "HISTOGRAM",
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Logger",
    "MemoryType",
    "Metric",
    "MetricFamily",
    "MetricKind",
    "PreferredMemory",
    "ResponseIterator",
    "SharedMemory",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "async_event_future_done_callback",
    "is_model_ready",
    "load_model",
    "shared_memory",
    "unload_model",
]
