"""Finds a compiled backend's library, in the places where Triton looks for it."""

import os
from pathlib import Path

from despina.core.errors import quote
from despina.core.parameters import WORKER_GROUP
from despina.repository.backends import known
from despina.repository.config.faults import Report
from despina.repository.config.fields import MapKey
from despina.repository.layout import list_folder, versions_in
from despina.schema import ConfigMessage

TRITON_BACKENDS = Path("/opt/tritonserver/backends")  # Triton's default for --backend-directory


def library_name(backend: str) -> str:
    return f"libtriton_{backend}.so"


def resolve_library(
    name: str, config: ConfigMessage, model: Path, backend_directory: Path | None, report: Report
) -> bool:
    """Returns whether a library runs the model, and leaves `runtime` naming a library exactly if so.

    A built-in or installed backend wins, unless `runtime` names a library that is there.
    """
    is_known, usual = known.known_backend(name) is not None, library_name(name)
    if config.runtime.endswith(".py") or (is_known and not config.runtime):
        return False
    library = config.runtime or usual
    if library == usual and not has_library(name, model, backend_directory):
        config.runtime = ""  # Triton writes this name into the configs that it completes, whoever is to run them
        return False
    config.runtime = library
    if WORKER_GROUP in config.parameters and config.parameters[WORKER_GROUP].string_value.strip():
        problem = "a compiled backend's model has its worker to itself"
        report.fault(("parameters", MapKey(WORKER_GROUP)), f"{problem}; remove {WORKER_GROUP}")
    return True


def has_library(backend: str, model: Path, backend_directory: Path | None) -> bool:
    """Returns whether any of a model's versions would find the backend's library under its usual name."""
    return bool(_search(library_name(backend), backend, model, versions_in(model), backend_directory))


def find_library(
    config: ConfigMessage, model: Path, version: int, backend_directory: Path | None, report: Report
) -> Path | None:
    """Returns the library that `runtime` names for one version, or reports a fault."""
    if file := _search(config.runtime, config.backend, model, [version], backend_directory):
        return file
    places = f"the version's folder, the model's folder, or the folder {quote(config.backend)} in --backend-directory"
    report.fault(("runtime",), f"version {version} has no runtime {quote(config.runtime)}; put it in {places}")
    return None


def installed_folders(backend: str, backend_directory: Path | None) -> list[Path]:
    """Returns the backend's folder in --backend-directory, if any. It is looked up, since its name may be any text."""
    return [folder for folder in list_folder(backend_directory) if folder.name == backend] if backend_directory else []


def is_in_backend_directory(backend: str, backend_directory: Path | None) -> bool:
    """Returns whether the backend's library is there for any model to use."""
    folders = installed_folders(backend, backend_directory or TRITON_BACKENDS)
    return any(os.path.isfile(folder / library_name(backend)) for folder in folders)


def _search(library: str, backend: str, model: Path, versions: list[int], directory: Path | None) -> Path | None:
    folders = [*(model / str(version) for version in versions), model]
    folders += installed_folders(backend, directory or TRITON_BACKENDS)
    files = (file for folder in folders for file in list_folder(folder) if file.name == library)
    return next((file.absolute() for file in files if file.is_file()), None)
