"""Finds an ONNX model's external weights, and makes those that are links to other folders loadable.

Whoever placed a link in the version's folder chose its target. The model's file must not choose one by itself.
"""

import shutil
from pathlib import Path

from despina.backend import BackendError
from despina.core.errors import ServingError
from despina.core.log import logger
from despina.core.system.paths import join_inside
from despina.core.system.scratch import ScratchFolder
from despina.runtime.backends.onnx.nodes import read_weight_locations


def find_external_weights(path: Path) -> dict[str, Path]:
    """Returns the model's weight files, by their paths within its folder. Refuses a location that leaves the folder."""
    try:
        files = [join_inside(path.parent, location) for location in read_weight_locations(path)]
    except ServingError as error:
        raise BackendError(f"the weights of {path.name}: {error.message}; export the model again") from None
    for file in files:
        if not file.is_file():
            raise BackendError(f"{path.name} keeps its weights in {file}, which is not there; put it there")
    return {str(file.relative_to(path.parent)): file for file in files}


def is_refused_link(file: Path, folder: Path, error: BackendError) -> bool:
    """Returns whether a load's error names a file of weights that is reached by a symbolic or a hard link."""
    # Which links ONNX Runtime refuses, and in what words, depends on its version and on where the tensor is.
    is_link = file.resolve() != folder.resolve() / file.relative_to(folder) or file.stat().st_nlink > 1
    return is_link and file.name in str(error)


def copy_with_weights(path: Path, weights: dict[str, Path]) -> ScratchFolder:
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
