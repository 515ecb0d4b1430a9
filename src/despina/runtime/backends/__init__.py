"""The frameworks that run models. Each is imported only by a worker that needs it."""

import importlib
from types import ModuleType

from despina.core.errors import Code, ServingError
from despina.runtime.backend import Backend, ModelSource

_BACKENDS = {"python": ("python", "PythonBackend"), "onnxruntime": ("onnx", "OnnxBackend")}


def open_backend(source: ModelSource) -> Backend:
    module, class_name = _BACKENDS[source.config["backend"]]
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(source)
    return backend


def import_framework(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ServingError(
            Code.UNSUPPORTED, f"this model needs {module}, which is not installed: pip install 'despina[{extra}]'"
        ) from None
