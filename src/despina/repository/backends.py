"""Which backend runs a model, and from which file."""

import os
from pathlib import Path
from typing import Any

from despina.core.errors import ServingError, listing, quote, suggestion
from despina.core.paths import join_inside
from despina.repository import support
from despina.repository.faults import Report
from despina.repository.fields import FieldPath
from despina.repository.layout import ModelDirectory, entries, versions_in

PYTHON = "python"
ONNX = "onnxruntime"

_DEFAULT_FILES = {ONNX: "model.onnx", PYTHON: "model.py"}
_ONNX_PLATFORM = "onnxruntime_onnx"
_BY_PLATFORM = {
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    "tensorrt_plan": "tensorrt",
    _ONNX_PLATFORM: ONNX,
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
}
# In Triton's order: of several files in a version folder, the first one here decides.
_BY_FILE = {
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.plan": "tensorrt",
    "model.onnx": ONNX,
    "model.xml": "openvino",
    "model.pt": "pytorch",
    "model.pt2": "pytorch",
    "model.py": PYTHON,
}
_BY_SUFFIX = {Path(file).suffix: backend for file, backend in _BY_FILE.items()}
_CHOICE = 'backend: "onnxruntime" or backend: "python"'


def resolve_backend(config: Any, model: ModelDirectory, backend_directory: Path | None, report: Report) -> bool:
    """Fills in backend, platform and default_model_filename. False, with a fault, if no backend of ours applies."""
    backend, path = _deduce(config, model)
    if backend not in _DEFAULT_FILES:
        if backend:
            _refuse(backend, path, config, model, backend_directory, report)
        elif path or versions_in(model.path):  # otherwise the missing version is the fault to report
            report.fault(path, _why_unknown(config, model))
        return False
    if config.runtime.endswith(".py"):
        report.fault(("runtime",), f"the {backend} backend has no runtime {quote(config.runtime)}; remove runtime")
    elif config.runtime not in ("", f"libtriton_{backend}.so"):
        support.refuse_backend("compiled backend", config.runtime, ("runtime",), report)
    if backend == ONNX and config.platform not in ("", _ONNX_PLATFORM):
        problem = f"platform {quote(config.platform)} does not go with backend {quote(backend)}"
        report.fault(("platform",), f'{problem}; remove it, or write "{_ONNX_PLATFORM}"')
    elif backend == ONNX:
        config.platform = _ONNX_PLATFORM
    config.backend = backend
    config.default_model_filename = config.default_model_filename or _DEFAULT_FILES[backend]
    return True


def find_model_file(config: Any, model: Path, version: int, report: Report) -> Path | None:
    """None, with a fault, if the version has no such file."""
    path = ("default_model_filename",)
    try:
        file = join_inside(model / str(version), config.default_model_filename)
    except ServingError as error:
        report.fault(path, f"default_model_filename {error.message}; move the file there, or link to it")
        return None
    if config.backend == ONNX and os.path.isdir(file):  # a graph beside its external weights
        file /= _DEFAULT_FILES[ONNX]
    if os.path.isfile(file):
        return file
    others = [other for other in entries(file.parent) if other.suffix == file.suffix and other != file]
    if len(others) == 1:
        name = others[0].relative_to(model / str(version)).as_posix()
        fix = f'rename {others[0].name}, or set default_model_filename: "{name}"'
    else:
        fix = f"put it there (the folder holds {listing(other.name for other in entries(file.parent))})"
    report.fault(path, f"version {version} has no model file {file}; {fix}")
    return None


def _deduce(config: Any, model: ModelDirectory) -> tuple[str, FieldPath]:
    """The backend, or "" if there is no telling, and the field that decided."""
    if config.backend:
        return config.backend, ("backend",)
    by_filename = _BY_SUFFIX.get(Path(config.default_model_filename).suffix, "")
    if config.platform in _BY_PLATFORM or (config.platform and not by_filename):
        return _BY_PLATFORM.get(config.platform, ""), ("platform",)
    if config.default_model_filename:
        return by_filename, ("default_model_filename",)
    for version in sorted(map(str, versions_in(model.path))):  # Triton looks at the first in the order of text
        for file, backend in _BY_FILE.items():
            if os.path.exists(model.path / version / file):
                return backend, ()
    suffix = model.name.partition(".")[2]  # a folder may be named MODEL.BACKEND
    return (suffix if suffix in _DEFAULT_FILES or f"backend {suffix}" in support.REFUSED else ""), ()


def _refuse(
    backend: str, path: FieldPath, config: Any, model: ModelDirectory, backend_directory: Path | None, report: Report
) -> None:
    folders = [model.path, *(model.path / str(version) for version in versions_in(model.path))]
    installed = [folder for folder in entries(backend_directory) if folder.name == backend] if backend_directory else []
    library = f"libtriton_{backend}.so"
    meant = [name for name in _DEFAULT_FILES if name.startswith(backend.lower()) or backend.lower().startswith(name)]
    if f"backend {backend}" in support.REFUSED:
        support.refuse_backend("backend", backend, path, report)
    elif any(file.name == library for folder in folders + installed for file in entries(folder)):
        support.refuse_backend("compiled backend", library, path, report)
    elif config.runtime.endswith(".py") or any(os.path.isfile(folder / "model.py") for folder in installed):
        support.refuse_backend("Python-based backend", backend, path, report)
    elif close := suggestion(meant[0] if meant else backend, _DEFAULT_FILES):
        report.fault(path, f"there is no backend {quote(backend)}; correct the name{close}")
    else:
        support.refuse_backend("compiled backend", library, path, report)


def _why_unknown(config: Any, model: ModelDirectory) -> str:
    if config.platform:
        return f"there is no platform {quote(config.platform)}; write {_CHOICE} in its place"
    if config.default_model_filename:
        return f"the backend cannot be told from {quote(config.default_model_filename)}; add {_CHOICE}"
    newest = model.path / str(versions_in(model.path)[-1])
    found = listing(file.name for file in entries(newest))
    fix = f"name the file model.onnx or model.py, or set default_model_filename and {_CHOICE}"
    return f"no backend is named, and none can be told from the files in {newest} ({found}); {fix}"
