"""Which folders of a repository are models, and which folders of a model are versions."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from despina.core.errors import Code, ServingError, invalid

CONFIG_FILE = "config.pbtxt"

# Besides hidden ones: what archivers, Python, file systems, Windows and Synology's shares leave behind.
_IGNORED_NAMES = frozenset(
    {"__MACOSX", "__pycache__", "lost+found", "@eaDir", "#recycle"}
    | {"$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini"}
)
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class ModelDirectory:
    """A model's name and folder, as a scan of the repositories finds them."""

    name: str
    path: Path  # absolute
    namespace: str = ""  # its repository, or its archive
    renamed: bool = False  # served under another name than its folder's, so its config's name is ignored
    # For a model of an archive, which is always namespaced: "entry", or "part" if only the archive's models see it.
    archive_role: str = ""
    # For a model in an object store: brings `path` up to date. Given a worker group, it refuses other models.
    fetch: Callable[[str], None] | None = field(default=None, compare=False)
    listing: int = field(default=0, compare=False)  # for such a model: a hash of its files, as they were last listed


def find_models(repositories: Iterable[Path]) -> list[ModelDirectory]:
    """Returns the models of all repositories, sorted by name. A name that is in two of them is listed twice."""
    roots = dict.fromkeys(map(absolute_root, repositories))
    models = [ModelDirectory(folder.name, folder, str(root)) for root in roots for folder in _list_model_folders(root)]
    return sorted(models, key=lambda model: model.name)


def write_hub_repository(root: Path, models: Mapping[str, Mapping[str, str]]) -> Path:
    """Makes `root` a repository of Hugging Face models, given as the options of each one's model.yaml, by name."""
    for name, options in models.items():
        (root / name / "1").mkdir(parents=True)
        (root / name / CONFIG_FILE).write_text('backend: "llm"\n')  # needed where auto-complete is off
        lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in options.items()]
        (root / name / "1" / "model.yaml").write_text("".join(lines), "utf-8")
    return root


def absolute_root(repository: Path) -> Path:
    """Returns a repository's absolute path. Links are resolved only if the path has a ".."."""
    return repository.resolve() if ".." in repository.parts else repository.absolute()


def list_folder(folder: Path) -> list[Path]:
    """Returns a folder's sorted entries, without hidden and system files. Empty if it cannot be read."""
    try:
        return _list_folder_or_raise(folder)
    except OSError:
        return []


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED_NAMES


def is_version_name(name: str) -> bool:
    return bool(_VERSION.fullmatch(name))


def versions_in(model: Path) -> list[int]:
    """Returns the numbers of a model's version folders, ascending. As in Triton, "01" is not a version."""
    return sorted(int(path.name) for path in list_folder(model) if is_version_name(path.name) and os.path.isdir(path))


def _list_folder_or_raise(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not is_ignored_name(name)]


def _list_model_folders(root: Path) -> list[Path]:
    try:
        folders = [path for path in _list_folder_or_raise(root) if os.path.isdir(path)]
    except FileNotFoundError:
        raise ServingError(Code.NOT_FOUND, f"the model repository {root} does not exist; check the path") from None
    except NotADirectoryError:
        raise invalid(f"the model repository {root} is a file; pass a folder that holds NAME/VERSION/FILE") from None
    except OSError as error:
        raise invalid(f"the model repository {root} cannot be read ({error.strerror}); check its permissions") from None
    models = (folder for folder in folders if versions_in(folder) or os.path.exists(folder / CONFIG_FILE))
    if is_model_folder(root) and not any(models):
        raise invalid(f"{root} is the folder of one model, not a repository of models; pass its parent, {root.parent}")
    return folders


def is_model_folder(folder: Path) -> bool:
    """Returns whether a folder has a version folder, and either a config or a file named model.* in a version."""
    versions = versions_in(folder)
    if versions and os.path.exists(folder / CONFIG_FILE):
        return True
    return any(path.name.startswith("model.") for version in versions for path in list_folder(folder / str(version)))
