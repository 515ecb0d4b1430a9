"""A model's own Prometheus metrics. Their values live in the server, so that all instances share them."""

import enum
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from despina.core import metric_registry
from despina.core.errors import ServingError, quote
from despina.core.metric_registry import KINDS, Labels, MetricRegistry
from despina.core.requests import exact_text
from despina.runtime.pb_utils import context
from despina.runtime.pb_utils.arguments import Text, to_float, to_member, to_text
from despina.runtime.pb_utils.errors import TritonModelException

_OPERATIONS = (("increment", "value"), ("increment", "set", "value"), ("observe",))  # by kind

_local_registry = MetricRegistry()
_local_lock = threading.Lock()
_collected: list[object] = []  # a finalizer may run at any point, so it only queues the release


class MetricKind(enum.IntEnum):
    """The kind of a MetricFamily."""

    COUNTER = metric_registry.COUNTER
    GAUGE = metric_registry.GAUGE
    HISTOGRAM = metric_registry.HISTOGRAM


class _RegistryClient:
    """A metric family's client of its registry: the server's, or this process's where there is no server."""

    def __init__(self) -> None:
        self._link = context.find_link()  # `context.link` comes first: a fork under share_weights has a new one
        self._holder = object()
        if self._link is None:
            weakref.finalize(self, _collected.append, self._holder)  # so that the next unit test starts from zero

    def ask(self, topic: str, *payload: Any) -> Any:
        try:
            if server := context.link or self._link:
                return server.ask(f"metric_{topic}", payload)
            with _local_lock:
                while _collected:
                    _local_registry.release(_collected.pop())
                if topic == "value":
                    return _local_registry.value(*payload)
                return getattr(_local_registry, topic)(self._holder, *payload)
        except ServingError as error:
            raise TritonModelException(error.message) from None

    def update(self, number: int, operation: str, value: float) -> None:
        if server := context.link or self._link:
            server.notify("metric_update", (number, operation, value))
        else:
            with _local_lock:
                _local_registry.update(number, operation, value)


class Metric:
    """One series of a MetricFamily, with fixed labels. Only `value` waits for the server."""

    def __init__(self, registry: _RegistryClient, name: str, kind: int, number: int) -> None:
        self._registry = registry
        self._name = name
        self._value_name = f"a value of metric {quote(name)}"
        self._kind = kind
        self._number = number

    def increment(self, value: float) -> None:
        """Adds to a counter or a gauge. Only a gauge takes a negative value."""
        amount = self._check_operation("increment", value)
        if self._kind == MetricFamily.COUNTER and not amount >= 0:
            raise TritonModelException(f"the counter {quote(self._name)} cannot grow by {amount}; use a GAUGE")
        self._registry.update(self._number, "increment", amount)

    def set(self, value: float) -> None:
        """Sets a gauge."""
        self._registry.update(self._number, "set", self._check_operation("set", value))

    def observe(self, value: float) -> None:
        """Records one value in a histogram."""
        self._registry.update(self._number, "observe", self._check_operation("observe", value))

    def value(self) -> float:
        self._check_operation("value", 0)
        return float(self._registry.ask("value", self._number))

    def _check_operation(self, operation: str, value: float) -> float:
        amount = value if type(value) is float else to_float(self._value_name, value)
        if operation not in _OPERATIONS[self._kind]:
            problem = f"the {KINDS[self._kind]} {quote(self._name)} does not support {operation}()"
            raise TritonModelException(f"{problem}; it has {', '.join(_OPERATIONS[self._kind])}")
        return amount


_Metric = Metric  # within MetricFamily, that name is the method's


class MetricFamily:
    """A Prometheus counter, gauge or histogram of the model's own. `Metric` returns its series for a set of labels."""

    COUNTER: ClassVar[MetricKind] = MetricKind.COUNTER
    GAUGE: ClassVar[MetricKind] = MetricKind.GAUGE
    HISTOGRAM: ClassVar[MetricKind] = MetricKind.HISTOGRAM

    def __init__(self, name: Text, description: Text, kind: int) -> None:
        self._name = name = to_text("a metric's name", name)
        description = to_text(f"metric {quote(name)}: description", description)
        self._kind = to_member(f"metric {quote(name)}: kind", kind, MetricKind).value
        self._metrics: dict[Labels, Metric] = {}  # models do ask for a metric anew in each request
        self._registry = _RegistryClient()
        self._registry.ask("add_family", name, description, self._kind)

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None) -> _Metric:
        """Returns the series for `labels`. A histogram needs `buckets`, its ascending bounds; the first given stay."""
        subject = f"metric {quote(self._name)}"
        labels = {} if labels is None else labels
        if not (isinstance(labels, Mapping) and all(isinstance(text, str) for text in (*labels, *labels.values()))):
            raise TritonModelException(f"{subject}: labels must be a dict of strings, got {quote(labels)}")
        if (buckets is None) == (self._kind == self.HISTOGRAM):
            raise TritonModelException(f"{subject}: a histogram needs buckets, and no other kind takes them")
        # To Prometheus, an empty label is none.
        labels = {exact_text(name): exact_text(text) for name, text in labels.items() if text}
        key = tuple(sorted(labels.items()))
        if key not in self._metrics:
            bounds = [] if buckets is None else _to_bounds(subject, buckets)
            number = self._registry.ask("add_series", self._name, labels, bounds)
            self._metrics[key] = _Metric(self._registry, self._name, self._kind, number)
        return self._metrics[key]


def _to_bounds(subject: str, buckets: Iterable[float]) -> list[float]:
    try:
        return [to_float("each", bound) for bound in buckets]
    except TypeError:
        kind = RuntimeError if isinstance(buckets, list) else TritonModelException  # as in Triton
        raise kind(f"{subject}: buckets must be a list of numbers, got {quote(buckets)}") from None
