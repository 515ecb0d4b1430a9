"""What `pb_utils` knows about the model that is calling it."""

from despina.runtime.pb_utils.errors import TritonModelException

model_dir: str | None = None  # None outside a worker


def get_model_dir() -> str:
    """The folder of the model version that is being served."""
    if model_dir is None:
        raise TritonModelException("get_model_dir() works only in a served model; in a unit test, patch it")
    return model_dir
