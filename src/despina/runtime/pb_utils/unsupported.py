"""Triton's names for features that Despina lacks. A model that uses one is told so, rather than of a missing name."""

from typing import ClassVar, NoReturn

from despina.runtime.pb_utils.errors import unsupported


class MetricFamily:
    COUNTER: ClassVar[int] = 0
    GAUGE: ClassVar[int] = 1
    HISTOGRAM: ClassVar[int] = 2

    def __init__(self, name: str, description: str, kind: int) -> None:
        raise unsupported("a custom metric (MetricFamily)")


def load_model(model_name: str, config: str = "", files: object = None) -> NoReturn:
    raise unsupported("load_model")


def unload_model(model_name: str, unload_dependents: bool = False) -> NoReturn:
    raise unsupported("unload_model")
