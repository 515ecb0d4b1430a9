"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import time
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm import tqdm

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.limits import MIB
from despina.core.log import logger
from despina.runtime.backends.llm.options import Options, local_folder

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken"]
# The first kind that is there. Many models have their weights in several formats.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_REPORT_EVERY_SECONDS = 2.0


def locate(name: str, options: Options, folder: Path, with_weights: bool) -> Path:
    if found := local_folder(name, folder):
        return found
    try:
        return _download(name, options, with_weights)
    except errors.GatedRepoError:
        raise BackendError(
            f"{quote(name)} is gated; accept its terms on the Hugging Face Hub, and set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "correct the name, or set HF_TOKEN if it is private"
        raise BackendError(f"{quote(name)} is neither a folder nor a model on the Hugging Face Hub; {fix}") from None
    except (OSError, errors.HfHubHTTPError) as error:
        fix = "check the name and the network, or give the path of a folder"
        raise BackendError(f"cannot download {quote(name)}: {' '.join(str(error).split())}; {fix}") from None


def _download(name: str, options: Options, with_weights: bool) -> Path:
    def fetch(*patterns: str) -> Path:
        wanted = [*_SMALL_FILES, *patterns, *["*.py"] * options.trust_remote_code]
        revision = options.revision if name == options.model else None
        arguments: dict[str, Any] = {"revision": revision, "cache_dir": options.download_dir, "tqdm_class": _bar(name)}
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*", **arguments))

    if not with_weights:
        return fetch()
    for pattern in _WEIGHTS:
        if any((folder := fetch(pattern)).glob(pattern)):
            return folder
    raise BackendError(f"{quote(name)} has no weights for transformers: no {' or '.join(_WEIGHTS)}")


def _bar(name: str) -> type[Any]:
    """A progress bar that writes to the log, which takes no line that is drawn again."""
    last = {"at": 0.0, "bytes": 0.0}

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords.pop("name", None)
            super().__init__(*arguments, **{**keywords, "disable": False, "leave": False})

        def display(self, *arguments: Any, **keywords: Any) -> None:
            is_due = time.monotonic() - last["at"] > _REPORT_EVERY_SECONDS or self.n == self.total
            if self.unit == "B" and self.total and self.n > last["bytes"] + MIB and is_due:
                last.update(at=time.monotonic(), bytes=self.n)
                logger.info("downloading %s: %.0f of %.0f MiB", name, self.n / MIB, self.total / MIB)

    return Bar
