"""What kind of model the user has given, and which files it consists of."""

import importlib.util
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from despina.backend import BackendError
from despina.core.errors import invalid, listing, quote, suggestion
from despina.repository.backends.known import (
    FIL,
    FOREST_FILES,
    LLM,
    ONNX,
    OPENVINO,
    PYTHON,
    PYTORCH,
    TENSORFLOW,
    TENSORRT,
)
from despina.repository.layout import list_folder
from despina.runtime.backends.onnx.external_weights import find_external_weights
from despina.runtime.backends.tensorflow.model_file import EXPORT_KERAS, KERAS_SUFFIXES, SAVED_MODEL_FILES
from despina.tools.check.model_files import is_lfs_pointer
from despina.tools.check.python.files import PythonFiles

TEMPLATE = "python"
HUB_PREFIX = "hf:"

_BY_SUFFIX = {
    ".onnx": (ONNX, "model.onnx"),
    ".xml": (OPENVINO, "model.xml"),
    **dict.fromkeys((".pt", ".pth", ".ts", ".torchscript"), (PYTORCH, "model.pt")),
    ".pt2": (PYTORCH, "model.pt2"),
    **dict.fromkeys((".plan", ".engine", ".trt"), (TENSORRT, "model.plan")),
    **dict.fromkeys((".pb", ".graphdef"), (TENSORFLOW, "model.graphdef")),
    ".py": (PYTHON, "model.py"),
}
_FORESTS = {
    ".json": "xgboost_json",
    ".ubj": "xgboost_ubj",
    **dict.fromkeys((".model", ".bst", ".xgb"), "xgboost"),
    **dict.fromkeys((".txt", ".lgb"), "lightgbm"),
    ".tl": "treelite_checkpoint",
}
_WRAP = f"or load it in the model.py of `despina init {TEMPLATE} REPO`"
_FIXES_BY_SUFFIX = {
    **dict.fromkeys(
        (".pkl", ".pickle", ".joblib"),
        f"write a scikit-learn forest with despina.forests.save_sklearn(estimator, 'model.tl'), {_WRAP}",
    ),
    **dict.fromkeys(KERAS_SUFFIXES, f"{EXPORT_KERAS}, and give that folder"),
    ".tflite": f"export the model to ONNX, {_WRAP}",
    ".safetensors": f"for a Hugging Face model, give the folder with its config.json; else export it to ONNX, {_WRAP}",
    ".bin": "for OpenVINO, give the .xml file beside it",
}
# Files with these names say nothing about their model, so it is named after its folder.
_GENERIC_STEMS = ("model", "checkpoint", "xgboost", "openvino_model", "saved_model", "frozen_graph")


@dataclass(frozen=True)
class ModelFileSet:
    """What the user gave to make a model from: its backend, and the files to copy or write."""

    backend: str
    name: str  # for the model, unless the user gives one
    copies: Mapping[str, Path] = field(default_factory=dict)  # by their place in the version's folder; the model first
    texts: Mapping[str, str] = field(default_factory=dict)  # files to write there
    parameters: Mapping[str, str] = field(default_factory=dict)
    task: str = ""  # of a Hugging Face model

    @property
    def is_template(self) -> bool:
        return self.backend == PYTHON and not self.copies


def identify(given: str) -> ModelFileSet:
    """Works out the model's kind and files from the command's argument. Raises ServingError or OSError."""
    if given == TEMPLATE:
        return ModelFileSet(PYTHON, "my_model")
    if given.startswith(HUB_PREFIX):
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name := given.removeprefix(HUB_PREFIX)):
            raise invalid(f"{quote(name)} is no name on the Hugging Face Hub; write {HUB_PREFIX}ORGANISATION/NAME")
        return _hub_model_source(name)
    path = Path(os.path.abspath(given))
    if path.is_dir():
        return _identify_folder(path)
    if not path.is_file():
        close = suggestion(path.name, [each.name for each in list_folder(path.parent)])
        others = f"write {TEMPLATE} for a template, or {HUB_PREFIX}NAME for a model on the Hugging Face Hub"
        raise invalid(f"there is no file {quote(given)}{close}; check the path, or {others}")
    if not path.stat().st_size:
        raise invalid(f"{given} is empty; copy or export it again")
    if is_lfs_pointer(path):
        raise invalid(f"{given} is only a pointer of Git LFS; run git lfs pull")
    return _identify_file(path)


def _identify_file(path: Path) -> ModelFileSet:
    suffix, name = path.suffix.lower(), _default_model_name(path)
    if path.name in SAVED_MODEL_FILES:
        return _saved_model_source(path)
    if kind := _FORESTS.get(suffix):
        return ModelFileSet(FIL, name, {FOREST_FILES[kind]: path}, parameters={"model_type": kind})
    if suffix not in _BY_SUFFIX:
        fix = _FIXES_BY_SUFFIX.get(suffix, f"give a file that ends in one of {' '.join([*_BY_SUFFIX, *_FORESTS])}")
        raise invalid(f"no backend reads {quote(path.name)}; {fix}")
    backend, file = _BY_SUFFIX[suffix]
    find_companions = {ONNX: _onnx_external_data, OPENVINO: _openvino_weights, PYTHON: _imported_files}.get(backend)
    companions = find_companions(path) if find_companions else {}
    if file in companions:
        raise invalid(f"{path.name} has to become {file}, but needs another file of that name; rename that one")
    return ModelFileSet(backend, name, {file: path, **companions})


def _identify_folder(path: Path) -> ModelFileSet:
    if (path / "config.json").is_file() or (path / "modules.json").is_file():
        return _hub_model_source(str(path))
    if graph := next(filter(Path.is_file, (path / name for name in SAVED_MODEL_FILES)), None):
        return _saved_model_source(graph)
    found = [each.name for each in list_folder(path) if each.suffix.lower() in _BY_SUFFIX]
    fix = f"give one of its files: {listing(found)}" if found else "give a model's file"
    raise invalid(f"{path} is a folder, and has no language model's config.json; {fix}")


def _saved_model_source(graph: Path) -> ModelFileSet:
    folder = graph.parent
    files = [graph, *(file for part in ("variables", "assets") for file in sorted((folder / part).rglob("*")))]
    copies = {f"model.savedmodel/{file.relative_to(folder)}": file for file in files if file.is_file()}
    return ModelFileSet(TENSORFLOW, _default_model_name(graph if folder.name.isdigit() else folder), copies)


def _hub_model_source(name: str) -> ModelFileSet:
    """Returns a model.yaml for a Hub name or a folder. Only a folder's task is known; others are taken to generate."""
    task = "generate"
    if os.path.isabs(name) and all(map(importlib.util.find_spec, ("torch", "transformers"))):
        from despina.runtime.backends.hub.detection import detect_task
        from despina.runtime.backends.llm.options import LlmOptions

        try:
            task = detect_task(LlmOptions(name), Path())
        except BackendError as error:
            raise invalid(str(error)) from None
    text = f"model: {json.dumps(name, ensure_ascii=False)}\n"
    return ModelFileSet(LLM, Path(name).name, texts={"model.yaml": text}, task=task)


def _default_model_name(path: Path) -> str:
    folders = [folder.name for folder in path.parents if not folder.name.isdigit()]  # a version's is no name either
    name = folders[0] if path.stem.lower() in _GENERIC_STEMS and folders[0] else path.stem
    return re.sub(r"[^\w.-]+", "_", name).strip("._-") or "model"


def _onnx_external_data(path: Path) -> dict[str, Path]:
    try:
        return {str(file.relative_to(path.parent)): file for file in find_external_weights(path).values()}
    except BackendError as error:
        raise invalid(str(error)) from None


def _openvino_weights(path: Path) -> dict[str, Path]:
    if (weights := path.with_suffix(".bin")).is_file():
        return {"model.bin": weights}
    try:
        has_weights = any(layer.get("type") == "Const" for layer in ElementTree.parse(path).iter("layer"))
    except ElementTree.ParseError as error:
        raise invalid(f"{path.name} is not whole XML ({error}); copy or export it again") from None
    if has_weights:
        raise invalid(f"{path.name} keeps its weights in {weights}, which is not there; put it there")
    return {}


def _imported_files(path: Path) -> dict[str, Path]:
    files = PythonFiles(path, [path.parent]).imported[1:]
    return {str(file.relative_to(path.parent)): file for file in files if file.is_relative_to(path.parent)}


def uncopied_files(source: ModelFileSet) -> list[str]:
    """Returns the files beside a Python model that its code names but does not import, and so are not copied."""
    model, code = source.copies["model.py"], b"".join(file.read_bytes() for file in source.copies.values())
    taken = {file.relative_to(model.parent).parts[0] for file in source.copies.values()}
    others = [entry.name for entry in list_folder(model.parent) if entry.name not in taken]
    return [name for name in others if re.search(rb"""["'/]%b["'/]""" % re.escape(os.fsencode(name)), code)]
