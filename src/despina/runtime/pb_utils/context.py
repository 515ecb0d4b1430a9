"""What `pb_utils` knows about the model that is calling it, and about its server."""

import base64
from collections.abc import Mapping
from numbers import Integral

from despina.core.errors import ServingError
from despina.runtime import scope
from despina.runtime.backend import ModelSource
from despina.runtime.bls.calls import ServerLink
from despina.runtime.pb_utils.arguments import Text, to_text
from despina.runtime.pb_utils.errors import TritonModelException

link: ServerLink | None = None  # in a worker that has the process to itself


class LinkedWorkerModel(scope.WorkerModel):
    """A WorkerModel with its worker's ServerLink, which is found through it where several workers share a process."""

    def __init__(self, source: ModelSource, number: int, link: ServerLink) -> None:
        super().__init__(source, number)
        self.link = link
        link.worker_models.append(self)


def find_link() -> ServerLink | None:
    """Returns the ServerLink of the calling model's worker, or None outside a served model."""
    return link or (model.link if isinstance(model := scope.current_model_or_none(), LinkedWorkerModel) else None)


def require_link(what: str) -> ServerLink:
    if (found := find_link()) is None:
        raise TritonModelException(f"{what} works only in a served model; in a unit test, patch it")
    return found


def get_model_dir() -> str:
    """Returns the folder of the model version that is being served."""
    require_link("get_model_dir()")
    source = scope.current_model().source
    return str(source.directory / str(source.version))


def is_model_ready(model_name: Text, model_version: Text | int = "") -> bool:
    """Returns whether a model of this server is ready for requests."""
    version = str(model_version) if isinstance(model_version, Integral) else to_text("model_version", model_version)
    return bool(_ask_server("is_model_ready", [to_text("model_name", model_name), version]))


def load_model(model_name: Text, config: Text = "", files: Mapping[str, Text] | None = None) -> None:
    """Loads or reloads a model, and returns once it serves. `config` is JSON; `files` are by "file:VERSION/NAME"."""
    require_link("load_model()")
    name, config = to_text("model_name", model_name), to_text("config", config)
    if not (files is None or isinstance(files, Mapping)):
        raise TritonModelException(f"files must be a dict of each file's content, got {type(files).__name__}")
    encoded = {}
    for key, content in (files or {}).items():
        if not (isinstance(key, Text) and isinstance(content, Text)):
            raise TypeError(f"files must map strings to bytes, got {type(content).__name__} for {key!r}")
        data = content.encode() if isinstance(content, str) else content
        encoded[to_text("a file's key", key)] = base64.b64encode(data).decode()
    _ask_server("load_model", [scope.current_model().number, name, config, encoded])


def unload_model(model_name: Text, unload_dependents: bool = False) -> None:
    """Unloads a model. With `unload_dependents`, the steps of an ensemble are unloaded too."""
    require_link("unload_model()")
    name = to_text("model_name", model_name)
    _ask_server("unload_model", [scope.current_model().number, name, bool(unload_dependents)])


def _ask_server(topic: str, payload: object) -> object:
    try:
        return require_link(f"{topic}()").ask(topic, payload)
    except ServingError as error:
        raise TritonModelException(error.message) from None
