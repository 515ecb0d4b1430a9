"""Triton's names for features that Despina lacks. A model that uses one is told so, rather than of a missing name."""

from typing import NoReturn

from despina.runtime.pb_utils.errors import unsupported


def load_model(model_name: str, config: str = "", files: object = None) -> NoReturn:
    raise unsupported("load_model")


def unload_model(model_name: str, unload_dependents: bool = False) -> NoReturn:
    raise unsupported("unload_model")
