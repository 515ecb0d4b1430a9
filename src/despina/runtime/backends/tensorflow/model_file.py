"""Reads a SavedModel or a GraphDef: its graph, its signature, and what a new session has to run first."""

import contextlib
import importlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from despina.backend import BackendError, Model
from despina.core.errors import ServingError, listing, quote, suggestion
from despina.core.log import logger
from despina.core.system.paths import join_inside
from despina.runtime.backends.tensorflow.options import INIT_OPS_FILE, SIGNATURE, TAG, TensorFlowOptions

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
EXPORT_KERAS = "make a SavedModel of it with keras.models.load_model(FILE).export('model.savedmodel')"

_DEFAULT_SIGNATURE = "serving_default"
_INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")  # where TensorFlow 1 names that operation
_KERAS_STARTS = (b"PK\x03\x04", b"\x89HDF")


@dataclass
class ModelFile:
    """What a model's file holds, as TensorFlow's protobuf messages."""

    graph_def: Any
    signature: Any = None  # a GraphDef has none
    setup: list[tuple[str, dict[str, bytes]]] = field(default_factory=list)  # operations, each with its feeds


def read_model_file(tf: Any, model: Model, options: TensorFlowOptions) -> ModelFile:
    """Reads the model's file or folder, whose content tells its format. Raises BackendError."""
    path = model.path.parent if model.path.name in SAVED_MODEL_FILES else model.path
    if path.is_dir():
        file = _read_saved_model(tf, path, options)
    else:
        file = ModelFile(_read_graph_def(tf, path))
        for key in (SIGNATURE, TAG):
            options.warn_if_set(key, "a GraphDef has no signatures or tags")
    if options.init_ops_file:
        file.setup += [(name, {}) for name in _read_init_ops(model, options.init_ops_file, file.graph_def)]
    if model.kind != "MODEL":
        _clear_devices(file.graph_def)
    return file


def _read_graph_def(tf: Any, path: Path) -> Any:
    data = path.read_bytes()
    if data.startswith(_KERAS_STARTS):
        raise BackendError(f"{path} looks like a Keras file, which is not served; {EXPORT_KERAS}")
    text_format = importlib.import_module("google.protobuf.text_format")  # it comes with TensorFlow
    with contextlib.suppress(Exception):  # each parser has errors of its own
        if (graph_def := tf.compat.v1.GraphDef.FromString(data)).node:
            return graph_def
    with contextlib.suppress(Exception):
        if (graph_def := text_format.Parse(data, tf.compat.v1.GraphDef())).node:
            return graph_def
    fix = "copy or export it again. A SavedModel is a folder, with saved_model.pb and variables in it"
    raise BackendError(f"{path} is no GraphDef, in binary or as text; {fix}")


def _read_saved_model(tf: Any, folder: Path, options: TensorFlowOptions) -> ModelFile:
    if not any((folder / name).is_file() for name in SAVED_MODEL_FILES):
        inner = min(folder.glob("*/saved_model.pb"), default=None)
        fix = f"move the contents of {inner.parent} up into it" if inner else "export the model into that folder"
        raise BackendError(f"{folder} has no saved_model.pb; {fix}")
    try:
        saved_model = tf.__internal__.saved_model.parse_saved_model(str(folder))
    except OSError as error:
        raise BackendError(f"TensorFlow cannot read {folder} ({error}); copy or export it again") from None
    meta_graph = _choose_meta_graph(saved_model.meta_graphs, options.tags or {"serve"})
    file = ModelFile(meta_graph.graph_def, _choose_signature(meta_graph.signature_def, options.signature))
    assets = {each.tensor_info.name: os.fsencode(folder / "assets" / each.filename) for each in _assets(meta_graph)}
    saver, checkpoint = meta_graph.saver_def, folder / "variables" / "variables"
    if checkpoint.with_suffix(".index").exists() and saver.restore_op_name:
        file.setup.append((saver.restore_op_name, assets | {saver.filename_tensor_name: os.fsencode(checkpoint)}))
    elif saver.restore_op_name and any(node.op in ("VarHandleOp", "VariableV2") for node in file.graph_def.node):
        raise BackendError(f"the model's weights are not in {checkpoint.parent}; copy the whole SavedModel")
    file.setup += [(name, assets) for name in _init_ops(meta_graph)[:1]]
    return file


def _choose_meta_graph(meta_graphs: Any, tags: set[str]) -> Any:
    if not meta_graphs:
        raise BackendError("saved_model.pb holds no graph; export it again, or if it is a GraphDef, name it so")
    for each in meta_graphs:
        if set(each.meta_info_def.tags) == tags:
            return each
    found = listing(",".join(each.meta_info_def.tags) for each in meta_graphs)
    problem = f"the SavedModel has no graph with the tags {quote(','.join(sorted(tags)))}"
    raise BackendError(f"{problem}; set the parameter '{TAG}' to one of {found}")


def _choose_signature(signatures: Any, wanted: str) -> Any:
    """Returns the wanted signature. Like Triton, it takes another if that is missing, but only a sole one."""
    names = sorted(set(signatures) - {_INIT_SIGNATURE, _TRAIN_SIGNATURE})
    wanted = wanted or _DEFAULT_SIGNATURE
    if wanted in names:
        return signatures[wanted]
    if not names:
        raise BackendError("the SavedModel has no signature; save it again with tf.saved_model.save(signatures=...)")
    problem = f"the SavedModel has no signature {quote(wanted)}"
    if len(names) > 1:
        fix = f"set the parameter '{SIGNATURE}' to one of {listing(names)}{suggestion(wanted, names)}"
        raise BackendError(f"{problem}; {fix}")
    logger.warning("%s, so its only one is served; set the parameter '%s' to %s", problem, SIGNATURE, quote(names[0]))
    return signatures[names[0]]


def _assets(meta_graph: Any) -> list[Any]:
    """Returns the AssetFileDefs, which older versions of TensorFlow keep in a collection."""
    if not meta_graph.asset_file_def:
        for packed in meta_graph.collection_def["saved_model_assets"].any_list.value:
            packed.Unpack(meta_graph.asset_file_def.add())
    return list(meta_graph.asset_file_def)


def _init_ops(meta_graph: Any) -> list[str]:
    """Returns the operations that fill the lookup tables, of which the first counts."""
    names = [each.name for each in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    return names + [name for key in _INIT_COLLECTIONS for name in meta_graph.collection_def[key].node_list.value]


def _read_init_ops(model: Model, name: str, graph_def: Any) -> list[str]:
    """Returns the operations in TF_INIT_OPS_FILE, which lies in the version's folder or else in the model's."""
    subject = f"the parameter '{INIT_OPS_FILE}' names {quote(name)}"
    try:
        places = [join_inside(folder, name) for folder in (model.directory / str(model.version), model.directory)]
        names = json.loads(next(filter(Path.is_file, places)).read_bytes())["init_ops"]
    except (ServingError, StopIteration):
        raise BackendError(f"{subject}, which is not there; put it in the version's folder or the model's") from None
    except (ValueError, LookupError, TypeError):
        names = None
    if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
        raise BackendError(f'{subject}, which is no list of operations; write {{"init_ops": ["NAME"]}} in it')
    known = {node.name for node in graph_def.node}
    for each in names:
        if each.partition(":")[0] not in known:
            raise BackendError(
                f"{subject}, whose {quote(each)} is not in the graph; correct it{suggestion(each, known)}"
            )
    return names


def _clear_devices(graph_def: Any) -> None:
    """Removes the devices of the machine that saved the graph. What it kept on the CPU stays there."""
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in nodes:
            if node.device:
                node.device = "/device:CPU:0" if "CPU:" in node.device.upper() else ""
