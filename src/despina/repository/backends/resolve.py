"""Which backend runs a model, and from which file."""

import os
from pathlib import Path

from despina.core.config import ModelConfig
from despina.core.errors import listing, quote, suggestion
from despina.repository.backends import compiled, known
from despina.repository.backends.known import (
    BUILT_IN,
    LLM,
    ONNX,
    OPENVINO,
    PYTHON,
    PYTORCH,
    TENSORFLOW,
    TENSORRT,
    KnownBackend,
)
from despina.repository.config.checks import support
from despina.repository.config.checks.parameters import environment_path
from despina.repository.config.faults import Report
from despina.repository.config.fields import FieldPath
from despina.repository.layout import ModelDirectory, list_folder, versions_in
from despina.runtime.backends.tensorflow.model_file import EXPORT_KERAS, KERAS_SUFFIXES, SAVED_MODEL_FILES
from despina.schema import ConfigMessage

RUNTIME = "model.py"  # of a Python-based backend, or of a PyTorch model that is written in Python

_VLLM = "vllm"
_BY_PLATFORM = {platform: name for name, backend in BUILT_IN.items() for platform in backend.platforms}
# In Triton's order: of several files in a version folder, the first one here decides.
_BY_FILE = {"model.savedmodel": TENSORFLOW, "model.graphdef": TENSORFLOW}
_BY_FILE |= {file: name for name in (TENSORRT, ONNX, OPENVINO, PYTORCH, PYTHON, LLM) for file in BUILT_IN[name].files}
_BY_FILE["saved_model.pb"] = TENSORFLOW  # last, since a model.py may have one beside it
_BY_SUFFIX = {Path(file).suffix: backend for file, backend in _BY_FILE.items() if file != "model.json"}
_CHOICE = f"backend, one of {listing(BUILT_IN)}"


def backend_of(config: ModelConfig) -> KnownBackend:
    """Returns the backend that runs a model whose config has been resolved. A Python-based one counts as Python."""
    if known.is_compiled(config.runtime):
        return known.ANY_COMPILED
    name = PYTHON if known.is_python_based(config.backend, config.runtime) else config.backend
    return BUILT_IN.get(name, known.ANY_PLUG_IN)


def resolve_backend(
    config: ConfigMessage, model: ModelDirectory, backend_directory: Path | None, report: Report
) -> KnownBackend | None:
    """Chooses the backend, or reports a fault. Fills in backend, platform, runtime and default_model_filename."""
    name, path = _deduce_backend(config, model, backend_directory)
    backend = known.known_backend(name) if name else None
    if name and compiled.resolve_library(name, config, model.path, backend_directory, report):
        config.backend = name
        if backend and backend.files:  # Triton fills these in for the backends that it knows, which rely on that
            config.default_model_filename = config.default_model_filename or _default_filename(
                config, backend, model.path, report
            )
            _resolve_platform(config, backend, model.path, report)
        return known.ANY_COMPILED
    in_python = config.runtime.endswith(".py")
    may_be_python_based = name and name not in BUILT_IN and (in_python or not backend)
    if may_be_python_based and _find_python_based_backend(name, config, model.path, backend_directory):
        config.backend, config.runtime = name, config.runtime or RUNTIME
        return BUILT_IN[PYTHON]
    if name == _VLLM and not (backend or in_python):
        fix = f"for vLLM itself, name with --backend-directory the folder that has {_VLLM}/{RUNTIME}"
        report.warn(path, f"the {LLM} backend runs this model, on transformers; {fix}")
        name, backend = LLM, BUILT_IN[LLM]
    if name and not (backend or in_python) and environment_path(config) and f"backend {name}" not in support.REFUSED:
        backend = known.ANY_PLUG_IN
    if backend is None:
        if name and in_python:
            places = f"a version's folder, the model's folder, or the folder {quote(name)} in --backend-directory"
            report.fault(("runtime",), f"the runtime {quote(config.runtime)} is not there; put it in {places}")
        elif name:
            _report_unavailable_backend(name, path, report)
        elif path or versions_in(model.path):  # otherwise the missing version is the fault to report
            report.fault(path, _explain_undeduced_backend(config, model))
        return None
    config.backend = name
    if in_python and (name, config.runtime) != (PYTORCH, RUNTIME):
        report.fault(("runtime",), f"the {name} backend has no runtime {quote(config.runtime)}; remove runtime")
        config.runtime = ""
    if not config.default_model_filename:
        config.default_model_filename = _default_filename(config, backend, model.path, report)
    _resolve_platform(config, backend, model.path, report)
    return backend


def find_model_file(
    config: ConfigMessage,
    model: Path,
    version: int,
    backend_directory: Path | None,
    report: Report,
    compute_capability: str = "",
) -> Path | None:
    """Returns the file or folder that a version's backend opens, or reports a fault if it is missing."""
    if known.is_compiled(config.runtime):
        return compiled.find_library(config, model, version, backend_directory, report)
    if known.is_python_based(config.backend, config.runtime):
        if file := _find_python_based_backend(config.backend, config, model, backend_directory, [version]):
            return file
        report.fault(("runtime",), f"version {version} has no {config.runtime}, and neither has --backend-directory")
        return None
    by_gpu = config.cc_model_filenames.get(compute_capability)
    path = ("cc_model_filenames" if by_gpu else "default_model_filename",)
    if not (name := by_gpu or config.default_model_filename):
        return model / str(version)
    if not (file := report.file_inside(model / str(version), name, path)):
        return None
    if config.backend == ONNX and os.path.isdir(file):  # a graph beside its external weights
        file /= BUILT_IN[ONNX].files[0]
    takes_folder = config.backend in (OPENVINO, TENSORFLOW) or config.backend not in BUILT_IN
    if os.path.isfile(file) or (takes_folder and os.path.isdir(file)):
        return file
    others = [other for other in list_folder(file.parent) if other.suffix == file.suffix and other != file]
    if config.backend == TENSORFLOW and not others:
        others = [each for each in list_folder(file.parent) if each.suffix == ".pb" or _is_saved_model(each)]
    if len(others) == 1:
        name = others[0].relative_to(model / str(version)).as_posix()
        fix = f'rename {others[0].name}, or set default_model_filename: "{name}"'
    elif config.backend == TENSORFLOW and (advice := _advise_on_keras_file(file.parent)):
        fix = advice
    else:
        fix = f"put it there (the folder holds {listing(other.name for other in list_folder(file.parent))})"
    report.fault(path, f"version {version} has no model file {file}; {fix}")
    return None


def _resolve_platform(config: ConfigMessage, backend: KnownBackend, model: Path, report: Report) -> None:
    """Checks the platform against the backend, or fills it in."""
    if backend.platforms and config.platform not in ("", *backend.platforms):
        problem = f"platform {quote(config.platform)} does not go with backend {quote(config.backend)}"
        report.fault(("platform",), f'{problem}; remove it, or write "{backend.platforms[0]}"')
    elif backend.platforms and not (config.platform or config.runtime.endswith(".py")):
        config.platform = _default_platform(config, backend, model)


def _is_saved_model(path: Path) -> bool:
    return path.name in SAVED_MODEL_FILES or any(os.path.isfile(path / name) for name in SAVED_MODEL_FILES)


def _advise_on_keras_file(folder: Path) -> str:
    files = [file.name for file in list_folder(folder) if file.suffix in KERAS_SUFFIXES]
    return f"{files[0]} is a Keras file, so {EXPORT_KERAS}" if files else ""


def _default_platform(config: ConfigMessage, backend: KnownBackend, model: Path) -> str:
    """Returns `platform` for a config without one, by the kind of its model's file."""
    name = config.default_model_filename
    if config.backend == TENSORFLOW:
        files = (model / str(version) / name for version in versions_in(model))
        return known.SAVED_MODEL if any(map(_is_saved_model, files)) else known.GRAPH_DEF
    return backend.platforms[-1 if name.endswith(".pt2") else 0]


def _default_filename(config: ConfigMessage, backend: KnownBackend, model: Path, report: Report) -> str:
    """Returns default_model_filename for a config without one: by model_type, by platform, or by what is on disk."""
    if config.backend == known.FIL:
        kind = config.parameters["model_type"].string_value if "model_type" in config.parameters else "xgboost"
        if kind not in known.FOREST_FILES:
            fix = f"choose from {listing(known.FOREST_FILES)}"
            report.fault(("parameters",), f"there is no model_type {quote(kind)}; {fix}")
        return known.FOREST_FILES.get(kind, "")
    if config.platform in backend.platforms[1:]:
        return backend.files[backend.platforms.index(config.platform)]
    files = (RUNTIME, *backend.files) if config.runtime == RUNTIME else backend.files
    newest = model / str(max(versions_in(model), default=0))
    return next((file for file in files if os.path.exists(newest / file)), files[0] if files else "")


def _find_python_based_backend(
    name: str, config: ConfigMessage, model: Path, backend_directory: Path | None, versions: list[int] | None = None
) -> Path | None:
    """Returns a Python-based backend's file. As in Triton, --backend-directory wins over the model's own folders."""
    folders = compiled.installed_folders(name, backend_directory)
    folders += [*(model / str(version) for version in versions or versions_in(model)), model] if config.runtime else []
    files = (file for folder in folders for file in list_folder(folder) if file.name == (config.runtime or RUNTIME))
    return next(filter(Path.is_file, files), None)


def _deduce_backend(
    config: ConfigMessage, model: ModelDirectory, backend_directory: Path | None
) -> tuple[str, FieldPath]:
    """Returns the backend's name, or "" if nothing shows it, and the field that decided."""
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
    is_known = suffix in BUILT_IN or f"backend {suffix}" in support.REFUSED
    return (suffix if is_known or compiled.has_library(suffix, model.path, backend_directory) else ""), ()


def _report_unavailable_backend(backend: str, path: FieldPath, report: Report) -> None:
    """Reports a backend that is named but cannot be used: not built in, misspelt or not installed."""
    names = [*BUILT_IN, *known.installed_backends()]
    meant = [name for name in names if name.startswith(backend.lower()) or name == _BY_PLATFORM.get(backend)]
    library = f"{backend}/{compiled.library_name(backend)}"
    if fix := support.REFUSED.get(f"backend {backend}"):
        alternative = f"name with --backend-directory the folder that has {library}"
        report.fault(path, f"the backend {quote(backend)} is not built in; {fix}, or {alternative}")
    elif close := suggestion(meant[0] if meant else backend, names, 0.85):
        report.fault(path, f"there is no backend {quote(backend)}; correct the name{close}")
    else:
        alternative = f"name with --backend-directory the folder that has {library} or {backend}/{RUNTIME}"
        report.fault(path, f"there is no backend {quote(backend)}; install the package that has it, or {alternative}")


def _explain_undeduced_backend(config: ConfigMessage, model: ModelDirectory) -> str:
    if config.platform:
        choice = f'backend: "{config.platform}"' if config.platform in BUILT_IN else _CHOICE
        return f"there is no platform {quote(config.platform)}; in its place write {choice}"
    if Path(config.default_model_filename).suffix in KERAS_SUFFIXES:
        return f"{quote(config.default_model_filename)} is a Keras file, which is not served; {EXPORT_KERAS}"
    if config.default_model_filename:
        return f"the backend cannot be told from {quote(config.default_model_filename)}; add {_CHOICE}"
    newest = model.path / str(versions_in(model.path)[-1])
    found = listing(file.name for file in list_folder(newest))
    fix = f"name the file as Triton does, such as model.onnx or model.py, or set default_model_filename and {_CHOICE}"
    fix = _advise_on_keras_file(newest) or fix
    return f"no backend is named, and none can be told from the files in {newest} ({found}); {fix}"
