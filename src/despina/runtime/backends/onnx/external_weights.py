"""Finds an ONNX model's external weights, and opens its session even if they are links to other folders.

Whoever placed a link in the version's folder chose its target. The model's file must not choose one by itself.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.backend import BackendError, Model
from despina.core.errors import ServingError
from despina.core.limits import MIB
from despina.core.log import logger
from despina.core.system.paths import join_inside
from despina.core.system.scratch import ScratchFolder
from despina.runtime.backends.onnx.nodes import read_weight_locations
from despina.runtime.backends.onnx.providers import open_session

_MOST_READ = 64 * MIB  # ONNX Runtime takes several times as much while it loads weights from memory
# With one of these, the config says where the weights are or how they are held.
_OWN_SETTINGS = (
    "session.model_external_initializers_file_folder_path",
    "session.use_external_initializer_file_buffers_directly",
)


def find_external_weights(path: Path, must_exist: bool = True) -> dict[str, Path]:
    """Returns the model's weight files by their locations in it. Refuses a location that leaves the model's folder."""
    try:
        files = {location: join_inside(path.parent, location) for location in read_weight_locations(path)}
    except ServingError as error:
        raise BackendError(f"the weights of {path.name}: {error.message}; export the model again") from None
    for file in files.values():
        if must_exist and not file.is_file():
            raise BackendError(f"{path.name} keeps its weights in {file}, which is not there; put it there")
    return files


def open_with_weights(ort: Any, model: Model, options: Any) -> tuple[Any, ScratchFolder | None]:
    """Opens a session. If that took a copy of the weights, also returns its folder, which has to last as long."""
    has_own_settings = any(key in model.parameters or key in model.settings for key in _OWN_SETTINGS)
    weights = find_external_weights(model.path, must_exist=not has_own_settings)
    if has_own_settings or not weights:
        return open_session(ort, model, options), None
    # ONNX Runtime would map the files, and so serve whatever is written to them later. Old versions lack this method.
    add_from_memory = getattr(options, "add_external_initializers_from_files_in_memory", None)
    if add_from_memory and sum(file.stat().st_size for file in weights.values()) <= _MOST_READ:
        contents = [file.read_bytes() for file in weights.values()]  # borrowed until the session is open
        add_from_memory(list(weights), contents, list(map(len, contents)))
    try:
        return open_session(ort, model, options), None
    except BackendError as error:
        # Which links it refuses, and in what words, depends on its version and on where the tensor is.
        if not any(_is_link(file, model.path.parent) and file.name in str(error) for file in weights.values()):
            raise
    folder = _copy_with_weights(model.path, weights)
    return open_session(ort, replace(model, path=folder.path / model.path.name), options), folder


def _is_link(file: Path, folder: Path) -> bool:
    """Returns whether a file in `folder` is reached by a symbolic link, or has other hard links."""
    return file.resolve() != folder.resolve() / file.relative_to(folder) or file.stat().st_nlink > 1


def _copy_with_weights(path: Path, weights: dict[str, Path]) -> ScratchFolder:
    """Copies a model and its `weights` into a new temporary folder, in which none of them is a link."""
    # A hard link would change the file's ctime, which is how a change to the repository is noticed.
    try:
        folder = ScratchFolder("onnx")
        for name, file in {**weights, path.name: path}.items():
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder.path / name)
    except OSError as error:
        problem = f"the weights of {path} are links that ONNX Runtime refuses, and cannot be copied ({error})"
        raise BackendError(f"{problem}; give TMPDIR room, or put the files themselves beside the model") from None
    logger.info("the weights of %s are links that ONNX Runtime refuses, so they are loaded from a copy in TMPDIR", path)
    return folder
