"""The built-in backends, a subpackage each. One is imported only by a worker that needs it.

Start at `open_backend`. `python` runs a model.py, and `hub` with `llm` is such a model. `compiled` runs a
libtriton_NAME.so. The others implement the public `despina.backend` interface, which `native` adapts to the worker.
"""

import importlib
import os
import sys
from types import ModuleType

from despina.backend import Backend as PublicBackend
from despina.backend import BackendError
from despina.core.errors import quote, suggestion
from despina.core.parameters import EXECUTION_ENV_PATH
from despina.runtime import scope
from despina.runtime.backend import ModelSource, RuntimeBackend

ENTRY_POINTS = "despina.backends"
PLUG_IN = "plug-in"  # as an implementation: the entry point that has the backend's name
COMPILED = "compiled"  # likewise: the libtriton_NAME.so that is the source's file


def open_backend(source: ModelSource) -> RuntimeBackend:
    """Imports the backend that `source.implementation` names, and loads the model with it."""
    _disable_telemetry()
    if source.implementation.partition(":")[0] == "python":
        from despina.runtime.backends.python.backend import PythonBackend

        return PythonBackend(source)
    if source.implementation == COMPILED:
        from despina.runtime.backends.compiled.backend import CompiledBackend

        return CompiledBackend(source)
    from despina.runtime.backends.native import NativeBackend

    if source.implementation == PLUG_IN:
        return NativeBackend(source, _import_plug_in(source.config.backend))
    module, _, name = source.implementation.partition(":")
    return NativeBackend(source, getattr(importlib.import_module(module), name))


def preload_backend(implementation: str) -> None:
    """Imports a built-in backend in a template, and runs its module's `preload`, if it has one."""
    _disable_telemetry()
    if implementation.partition(":")[0] == "python":
        importlib.import_module(f"{__name__}.python.backend")
    elif implementation not in (COMPILED, PLUG_IN):
        importlib.import_module(f"{__name__}.native")
        getattr(importlib.import_module(implementation.partition(":")[0]), "preload", lambda: None)()


def _disable_telemetry() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to Microsoft, whoever imports ONNX Runtime


def _import_plug_in(name: str) -> type[PublicBackend]:
    from importlib.metadata import entry_points  # slow, and most workers never need it

    points = entry_points(group=ENTRY_POINTS)
    if name not in points.names:
        problem = f"there is no backend {quote(name)} in the model's environment{suggestion(name, points.names)}"
        raise BackendError(f"{problem}; correct the name, or install the package that has it there ({sys.prefix})")
    found = points[name].load()
    if not (isinstance(found, type) and issubclass(found, PublicBackend)):
        raise BackendError(f"the entry point {points[name].value} must name a subclass of despina.backend.Backend")
    return found


def import_framework(module: str, extra: str) -> ModuleType:
    """Imports an ML framework. If it is missing, the error says how to install it, as with the pip `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        fix = f"pip install 'despina[{extra}]'"
        if scope.worker_models and scope.current_model().source.config.parameters.get(EXECUTION_ENV_PATH):
            fix = f"add it to the environment that {EXECUTION_ENV_PATH} names"
        raise BackendError(f"this model needs {module}, which is not installed: {fix}") from None
