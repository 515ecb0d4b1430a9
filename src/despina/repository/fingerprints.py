"""What a model's files look like at one moment, to tell later whether they have changed."""

import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from stat import S_ISDIR

from despina.repository.layout import CONFIG_FILE, is_version_name, list_folder

FileStamp = tuple[int, int, int, int]  # from `stamp_of`; zeros for a folder
FolderSnapshot = dict[tuple[str, ...], FileStamp]  # by path within the model's folder


def take_snapshot(model: Path, leave_out: Container[Path] = ()) -> FolderSnapshot:
    """Returns the stamp of each file of a model. Follows links, and skips hidden files, such as those of an `rsync`."""
    return dict(_walk_stamps(model, (), frozenset(), leave_out))


def stamp_of(status: os.stat_result) -> FileStamp:
    """Returns a file's size, time and inode, and the time of the inode's last change, which no program can set back."""
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def files_of_version(snapshot: FolderSnapshot, version: int) -> FolderSnapshot:
    """Returns the part of a snapshot that could affect a version: all but the configs and the other versions."""
    return {
        path: state
        for path, state in snapshot.items()
        if path[0] == str(version) or not (is_version_name(path[0]) or _is_config(path[0]))
    }


def _is_config(name: str) -> bool:
    """Returns whether an entry of a model's folder is a config, or an editor's backup of one."""
    return name == "configs" or name.removeprefix("#").startswith(CONFIG_FILE)


def is_model_source(name: tuple[str, ...]) -> bool:
    """Returns whether a file is surely one that the model is made from, and not one that it writes."""
    return name[-1].endswith(".py") or (name[-1].startswith("model.") and not name[-1].endswith((".log", ".lock")))


def file_being_written(model: Path, now: FolderSnapshot, before: FolderSnapshot) -> Path | None:
    """Returns a changed file that a process of this machine has open for writing, as far as that can be told."""
    changed = (model.joinpath(*path) for path, state in now.items() if any(state) and before.get(path) != state)
    return next(filter(is_open_for_writing, changed), None)


def _walk_stamps(
    folder: Path, path: tuple[str, ...], above: frozenset[tuple[int, int]], leave_out: Container[Path]
) -> Iterator[tuple[tuple[str, ...], FileStamp]]:
    """Yields the path and stamp of everything below `folder`. `above` has the folders that lead to it."""
    for entry in list_folder(folder):
        if entry in leave_out:
            continue
        try:
            status = entry.stat()
        except OSError:  # a broken link, or it has just gone
            continue
        if not S_ISDIR(status.st_mode):
            yield (*path, entry.name), stamp_of(status)
        elif (identity := (status.st_dev, status.st_ino)) not in above:  # a link may lead back up
            yield (*path, entry.name), (0, 0, 0, 0)
            yield from _walk_stamps(entry, (*path, entry.name), above | {identity}, leave_out)


def is_open_for_writing(file: Path) -> bool:
    """Returns whether Linux refuses a read lease, as it does while a file has a writer. Needs the owner or root."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError):
        fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes now would else end us with SIGIO
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        finally:
            os.close(fd)
    return False
