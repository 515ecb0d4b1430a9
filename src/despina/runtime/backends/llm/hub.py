"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import contextlib
import fnmatch
import functools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import filter_repo_objects
from tqdm import tqdm

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.limits import MIB
from despina.core.log import logger
from despina.core.system import text
from despina.runtime.backends.llm.options import LlmOptions, local_folder

T = TypeVar("T")

_CONFIGS = ["config.json", "modules.json", "config_sentence_transformers.json"]
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken"]
# The first kind that is there. Many models have their weights in several formats.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ROUTE_FOLDERS = "*_[0-9]_*"  # of a Router module, such as query_0_Transformer
_REPORT_EVERY_SECONDS = 2.0
_UNREACHABLE = (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled)


def locate_model(name: str, options: LlmOptions, folder: Path, with_weights: bool) -> Path:
    """Returns the folder of a model or tokenizer: a local one, or the cache's after a download from the Hub."""
    if found := local_folder(name, folder):
        return found
    revision = options.revision if name == options.model else None
    revision = revision if with_weights else options.tokenizer_revision or revision
    with _explaining_errors(name):
        return _download_or_use_cache(name, revision, options, with_weights)


def locate_with_modules(options: LlmOptions, folder: Path) -> Path:
    """Returns a model's folder as `locate_model` does, with the subfolders of its sentence-transformers modules."""
    name, source = options.model, locate_configs(options, folder)
    if local_folder(name, folder):
        return source
    modules = read_json(source / "modules.json", list)
    paths = {str(module.get("path")) for module in modules if isinstance(module, dict)}
    if (source / "config.json").is_file() and (not modules or paths & {"", "."}):
        source = locate_model(name, options, folder, with_weights=True)
    files = list_files(options, folder) if modules else []
    download = functools.partial(hf_hub_download, name, revision=options.revision, cache_dir=options.download_dir)
    with _explaining_errors(name):
        for file in _files_of_modules(files, paths, options.trust_remote_code):
            path = source / file
            if not path.is_file() and Path(download(file, tqdm_class=_logging_progress_bar(name))) != path:
                raise _changed_during_download(name)
    return source


def _files_of_modules(files: Sequence[str], paths: Set[str], with_code: bool) -> Iterator[str]:
    """Yields the small files at the top and in the modules' `paths`, and each module's weights in one format."""
    by_folder = defaultdict(list)
    for file in map(PurePosixPath, files):
        by_folder[file.parent].append(file.name)
    for folder, names in by_folder.items():
        is_top = not folder.parts
        if is_top or str(folder) in paths or folder.match(_ROUTE_FOLDERS):
            has_module = not is_top or paths & {"", "."}
            weights = [kind for kind in _WEIGHTS if has_module and fnmatch.filter(names, kind)][:1]
            wanted = filter_repo_objects(names, allow_patterns=[*_SMALL_FILES, *["*.py"] * with_code, *weights])
            yield from (str(folder / name) for name in wanted)


def locate_configs(options: LlmOptions, folder: Path) -> Path:
    """Returns a folder with those of a model's files that tell its task. It may not exist if the model has none."""
    name, revision, cache = options.model, options.revision, options.download_dir
    if found := local_folder(name, folder):
        return found
    with _explaining_errors(name):
        try:
            found = _download_snapshot(name, _CONFIGS, revision, cache)
            return found or _download_file_by_file(name, _CONFIGS, revision, cache) or Path(os.devnull)
        except _UNREACHABLE:
            if not (found := _cached_folder(name, revision, cache)):
                raise
            return found


def list_files(options: LlmOptions, folder: Path) -> list[str]:
    """Returns the paths of a model's files: in its folder, on the Hub or, if that does not answer, in the cache."""
    name, revision = options.model, options.revision
    if found := local_folder(name, folder):
        return _files_in(found)
    with _explaining_errors(name):
        try:
            return list(list_repo_files(name, revision=revision))
        except Exception:  # it lets the HTTP library's own errors through
            if found := _cached_folder(name, revision, options.download_dir):
                return _files_in(found)
            raise


def _files_in(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for pattern in ("*", "*/*") for file in folder.glob(pattern)]


def locate_file(options: LlmOptions, folder: Path, file: str) -> Path:
    """Returns one of a model's files: in its folder, or in the cache after a download from the Hub."""
    name = options.model
    if found := local_folder(name, folder):
        return found / file
    arguments: dict[str, Any] = {"revision": options.revision, "cache_dir": options.download_dir}
    with _explaining_errors(name):
        return Path(hf_hub_download(name, file, tqdm_class=_logging_progress_bar(name), **arguments))


def read_json(file: Path, kind: type[T]) -> T:
    """Returns the dict or list in one of a model's JSON files, or an empty one if there is no such file."""
    try:
        content = json.loads(text.decode(file.read_bytes())) if file.is_file() else kind()
    except (OSError, ValueError, text.NotText) as error:
        raise BackendError(f"cannot read {file}: {error}; save or download the model again") from None
    if not isinstance(content, kind):
        raise BackendError(f"{file} must hold a JSON {'list' if kind is list else 'object'}, got {quote(content)}")
    return content


def _cached_folder(name: str, revision: str | None, cache: str | None) -> Path | None:
    """Returns the cache's folder for a revision of a model, whatever files it has."""
    root = Path(cache or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    reference = root / "refs" / (revision or "main")
    found = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else reference.name)
    return found if found.is_dir() else None


@contextlib.contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turns the errors of a download into a BackendError with advice."""
    try:
        yield
    except errors.GatedRepoError:
        fix = "accept its terms on the Hugging Face Hub, and set HF_TOKEN"
        raise BackendError(f"{quote(name)} is gated; {fix}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "correct the name, or set HF_TOKEN if it is private"
        raise BackendError(f"{quote(name)} is neither a folder nor a model on the Hugging Face Hub; {fix}") from None
    except (OSError, errors.HfHubHTTPError) as error:
        fix = "check the name and the network, or give the path of a folder"
        raise BackendError(f"cannot download {quote(name)}: {' '.join(str(error).split())}; {fix}") from None


def _download_or_use_cache(name: str, revision: str | None, options: LlmOptions, with_weights: bool) -> Path:
    """Downloads a model. If the Hub does not give it, takes what is in the cache, as `from_pretrained` does."""
    try:
        return _download(name, revision, options, with_weights)
    except _UNREACHABLE:
        # Our patterns also match files that `from_pretrained` never fetches, such as LICENSE.txt.
        marks = ["config.json"] if with_weights else ["tokenizer_config.json", "tokenizer.json", "config.json"]
        found = (try_to_load_from_cache(name, file, options.download_dir, revision) for file in marks)
        folder = next((Path(file).parent for file in found if isinstance(file, str)), None)
        if not folder or (with_weights and not _has_all_weights(folder)):
            raise
    logger.warning("cannot get %s from the Hub, so the files in %s are used", quote(name), folder)
    return folder


def _has_all_weights(folder: Path) -> bool:
    """Returns whether a folder has the weights in some format: one file, or every shard that its index names."""
    for weights in (folder / pattern.replace("*", "") for pattern in _WEIGHTS):
        index = Path(f"{weights}.index.json")
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else [weights.name]
        if weights.is_file() or all((folder / shard).is_file() for shard in set(shards)):
            return True
    return False


def _download(name: str, revision: str | None, options: LlmOptions, with_weights: bool) -> Path:
    """Downloads the config and tokenizer files and, if `with_weights`, the weights in the first format that exists."""
    small = [*_SMALL_FILES, *["*.py"] * options.trust_remote_code]
    for fetch in (_download_snapshot, _download_file_by_file):
        for weights in _WEIGHTS if with_weights else (None,):
            folder = fetch(name, [*small, weights] if weights else small, revision, options.download_dir)
            if folder and any(folder.glob(weights or "*")):
                return folder
    missing = f"weights for transformers: no {' or '.join(_WEIGHTS)}" if with_weights else "tokenizer"
    raise BackendError(f"{quote(name)} has no {missing}")


def _download_snapshot(name: str, wanted: list[str], revision: str | None, cache: str | None) -> Path | None:
    """Downloads the `wanted` files of one commit. Returns None if the Hub answers, but with an error."""
    arguments: dict[str, Any] = {"revision": revision, "cache_dir": cache, "tqdm_class": _logging_progress_bar(name)}
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*", **arguments))
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            return None
        raise


def _download_file_by_file(name: str, wanted: list[str], revision: str | None, cache: str | None) -> Path | None:
    """Downloads the `wanted` files one at a time, for a mirror that serves a branch's files but lists no commit."""
    files = filter_repo_objects(list_repo_files(name, revision=revision), allow_patterns=wanted, ignore_patterns="*/*")
    download = functools.partial(hf_hub_download, name, revision=revision, cache_dir=cache)
    folders = {Path(download(file, tqdm_class=_logging_progress_bar(name))).parent for file in files}
    if len(folders) > 1:
        raise _changed_during_download(name)
    return folders.pop() if folders else None


def _changed_during_download(name: str) -> BackendError:
    return BackendError(f"{quote(name)} changed during its download; load it again, or set `revision`")


def _logging_progress_bar(name: str) -> type[Any]:
    """Returns a tqdm class that writes a download's progress as log lines, since a log cannot redraw one."""
    last = {"at": 0.0, "bytes": 0.0}

    class LoggedProgress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords.pop("name", None)
            super().__init__(*arguments, **{**keywords, "disable": False, "leave": False})

        def display(self, *arguments: Any, **keywords: Any) -> None:
            is_due = time.monotonic() - last["at"] > _REPORT_EVERY_SECONDS or self.n == self.total
            if self.unit == "B" and self.total and self.n > last["bytes"] + MIB and is_due:
                last.update(at=time.monotonic(), bytes=self.n)
                logger.info("downloading %s: %.0f of %.0f MiB", name, self.n / MIB, self.total / MIB)

    return LoggedProgress
