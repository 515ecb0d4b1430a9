"""What `pb_utils` knows about the model that is calling it, and about its server."""

from typing import TYPE_CHECKING

from despina.core.errors import ServingError
from despina.runtime import scope
from despina.runtime.pb_utils.errors import TritonModelException

if TYPE_CHECKING:
    from despina.runtime.calls import ServerLink

link: "ServerLink | None" = None


def server() -> "ServerLink | None":
    """None outside a worker."""
    return link


def require_server(what: str) -> "ServerLink":
    if link is None:
        raise TritonModelException(f"{what} works only in a served model; in a unit test, patch it")
    return link


def get_model_dir() -> str:
    """The folder of the model version that is being served."""
    require_server("get_model_dir()")
    source = scope.member().source
    return str(source.directory / str(source.version))


def is_model_ready(model_name: str, model_version: str | int = "") -> bool:
    try:
        return bool(require_server("is_model_ready()").ask("is_model_ready", [model_name, str(model_version)]))
    except ServingError as error:
        raise TritonModelException(error.message) from None
