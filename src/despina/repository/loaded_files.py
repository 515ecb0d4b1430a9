"""Keeps the files that a model version was loaded from, so that a restarted worker finds them as they were.

Small files are copied into one temporary file that has no name. Large ones are held open, which outlasts their removal
or replacement, but not a write in place. Workers use the model's own folder for as long as that is unchanged.
"""

import contextlib
import os
import resource
import stat
import tempfile
import threading
import weakref
import zlib
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from despina.core.errors import Code, ServingError
from despina.core.limits import KIB, MIB
from despina.core.log import logger
from despina.core.system.scratch import ScratchFolder
from despina.repository import fingerprints
from despina.repository.fingerprints import FileStamp, FolderSnapshot, files_of_version, is_model_source
from despina.repository.layout import is_ignored_name, versions_in

_LARGEST_COPY = 8 * MIB
_MOST_COPIED = 32 * MIB
_MOST_HELD_OPEN = 64
_RESTORE_CHUNK_BYTES = 8 * MIB
_CHECKSUM_SAMPLE_BYTES = 256 * KIB
_CHECKSUM_SAMPLES = 64

_held_open: set[int] = set()  # by all models

FileKey = tuple[str, ...]  # a path within the model's folder


@dataclass(frozen=True)
class _KeptFile:
    """An open descriptor of a loaded file, or of its copy, from which the file can be restored."""

    fd: int
    start: int  # of its content there
    status: os.stat_result  # of the original, at the load
    is_copy: bool
    checksum: int


class LoadedFiles:
    """The files of one model version as they were at its load. The supervisor asks it where a worker can read them.

    Any thread may call any method. All read the disk, so none is for the event loop.
    """

    def __init__(self, folder: Path, version: int, environment: Path | None, may_link: bool, keep: bool = True) -> None:
        """Lists and keeps the files now. Without `keep`, it does neither, and workers read the folder as it is.

        `may_link` is whether a restored file may be a link. ONNX weights that are one have to be copied to load.
        """
        self.folder = folder
        self.users: set[object] = set()  # whoever may yet start a worker on these files
        self._version = version
        self._environment = environment
        self._may_link = may_link
        self._keeps_files = keep
        self._lock = threading.Lock()
        self._is_loading = True
        self._written_by_model: set[FileKey] = set()
        self._restored: ScratchFolder | None = None
        self._kept: dict[FileKey, _KeptFile] = {}
        self._open_files = contextlib.ExitStack()
        weakref.finalize(self, self._open_files.close).atexit = False
        self._at_load = self._take_snapshot()
        self._keep_files()

    @property
    def modules(self) -> list[str]:
        """The Python files that were copied."""
        return ["/".join(name) for name, kept in self._kept.items() if kept.is_copy and name[-1].endswith(".py")]

    def note_loaded(self) -> bool:
        """Ends the load: stops tracking the data files that the model wrote as it loaded, or is likely to write later.

        Returns whether one has been rewritten meanwhile, so that its instances may have read different contents.
        """
        with self._lock:
            now, before = (files_of_version(each, self._version) for each in (self._take_snapshot(), self._at_load))
            data = [name for name in (*now, *before) if name not in before or not name[-1].endswith(".py")]
            written = {name for name in data if name not in before or (any(before[name]) and self._has_changed(name))}
            own = {name for name in data if any(now.get(name, ())) and self._looks_like_output(name, now[name][0])}
            own = {name for name in own if not is_model_source(name)}
            self._written_by_model, self._is_loading = written | own, False
            return any(name in before and not _has_grown(before[name], now.get(name)) for name in written - own)

    def are_intact_in(self, folder: Path, only_data: bool = False) -> bool:
        """Returns whether a folder that `find_or_restore` gave still has the files as they were loaded.

        With `only_data`, the `modules` do not count: a worker has read them all when it opened the model.
        """
        with self._lock:
            if folder == self.folder:
                return self._is_unchanged(set(self.modules if only_data else ()))
            links = (name for name in self._tracked_files() if folder.joinpath(*name).is_symlink())
            return not any(map(self._has_changed, links))

    def find_or_restore(self) -> Path:
        """Returns the model's folder if it is unchanged, else a restored one. Raises ServingError if that fails."""
        with self._lock:
            if not self._restored and self._is_unchanged():
                return self.folder
            try:
                return self._restore()
            except OSError as error:
                fix = "load the model again, or give TMPDIR room"
                problem = f"its files have changed, and those that were loaded cannot be restored ({error})"
                raise ServingError(Code.UNAVAILABLE, f"{problem}; {fix}") from None

    def close(self) -> None:
        with self._lock:
            self._kept = {}
            self._open_files.close()
            if self._restored:
                self._restored.remove()

    def _take_snapshot(self) -> FolderSnapshot:
        """Returns a snapshot of the folder, without the other versions and the model's environment."""
        others = {self.folder / str(version) for version in versions_in(self.folder) if version != self._version}
        if self._environment and self._environment.is_relative_to(root := self.folder.resolve()):
            others.add(self.folder / self._environment.relative_to(root))
        return fingerprints.take_snapshot(self.folder, others) if self._keeps_files else {}

    def _tracked_files(self) -> list[FileKey]:
        return [name for name, stamp in self._at_load.items() if any(stamp) and not self._is_written_by_model(name)]

    def _looks_like_output(self, name: FileKey, size: int) -> bool:
        return not size or name[-1].endswith(".log") or fingerprints.is_open_for_writing(self.folder.joinpath(*name))

    def _is_written_by_model(self, name: FileKey) -> bool:
        return any(name[:depth] in self._written_by_model for depth in range(1, len(name) + 1))

    def _is_unchanged(self, ignored: Container[str] = ()) -> bool:
        """Returns whether the folder is as it was loaded, but for `ignored` and what the model writes itself."""
        now, loaded = (files_of_version(each, self._version) for each in (self._take_snapshot(), self._at_load))
        differing = (name for name in (*now, *loaded) if now.get(name) != loaded.get(name))
        differing = (name for name in differing if "/".join(name) not in ignored)
        differing = (name for name in differing if name not in loaded or self._has_changed(name))
        if self._is_loading:  # it cannot be told yet what else the model writes itself
            return not any(name in loaded and is_model_source(name) for name in differing)
        return all(self._is_written_by_model(name) or self._is_new_output(name) for name in differing)

    def _is_new_output(self, name: FileKey) -> bool:
        """Returns whether a file is new, and more likely the model's output than a part of a new release."""
        return name not in self._at_load and name[0] != str(self._version) and not is_model_source(name)

    def _has_changed(self, name: FileKey) -> bool:
        """Returns whether a file differs from what was loaded. Compares content if only its ctime moved (`chmod`)."""
        path, loaded, kept = self.folder.joinpath(*name), self._at_load[name], self._kept.get(name)
        try:
            if (stamp := fingerprints.stamp_of(path.stat())) == loaded:
                return False
            if stamp[:3] != loaded[:3] or not kept:
                return True
            with path.open("rb") as file:
                return _checksum(file.fileno(), stamp[0]) != kept.checksum
        except OSError:
            return True

    def _keep_files(self) -> None:
        """Copies small files and holds large ones open. One past the limits must be unchanged for a restart to work."""
        names = sorted(self._tracked_files(), key=lambda name: (not is_model_source(name), self._at_load[name][0]))
        with contextlib.suppress(OSError):  # with no room for copies, all are held open
            copies = self._open_files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            for name in names:
                size, start = self._at_load[name][0], copies.tell()
                if size <= _LARGEST_COPY and start + size <= _MOST_COPIED and (opened := self._open_regular_file(name)):
                    with open(opened[0], "rb") as file:
                        if copies.write(content := file.read(opened[1].st_size)) == opened[1].st_size:
                            self._kept[name] = _KeptFile(copies.fileno(), start, opened[1], True, zlib.crc32(content))
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
        for name in [name for name in reversed(names) if name not in self._kept][:_MOST_HELD_OPEN]:
            if not 0 <= most <= len(_held_open) and (opened := self._open_regular_file(name)):
                fd, status = opened
                _held_open.add(fd)
                self._open_files.callback(os.close, fd)
                self._open_files.callback(_held_open.discard, fd)
                with contextlib.suppress(OSError):
                    self._kept[name] = _KeptFile(fd, 0, status, False, _checksum(fd, status.st_size))

    def _open_regular_file(self, name: FileKey) -> tuple[int, os.stat_result] | None:
        """Returns a file's descriptor and status, or None if it cannot be read or is no regular file."""
        with contextlib.suppress(OSError):
            if (path := self.folder.joinpath(*name)).is_file():
                fd = os.open(path, os.O_RDONLY)
                return fd, os.fstat(fd)
        return None

    def _restore(self) -> Path:
        """Rebuilds the model's folder as it was loaded, in a scratch folder, and returns its path."""
        restored = self._restored or ScratchFolder("restart")
        root = restored.path / self.folder.name
        folders = [name for name, stamp in self._at_load.items() if not (any(stamp) or self._is_written_by_model(name))]
        for name in [(), *folders]:
            root.joinpath(*name).mkdir(exist_ok=True)
            self._link_untracked(name, root)
        for name in self._tracked_files():
            self._restore_file(name, root.joinpath(*name))
        if not self._restored:
            with contextlib.suppress(OSError):  # a model may read its neighbours' files
                for other in set(os.listdir(self.folder.parent)) - {root.name}:
                    (restored.path / other).symlink_to(self.folder.parent / other)
            message = "%s has changed since it was loaded; new workers get the loaded files, in %s"
            logger.warning(message, self.folder, root)
        self._restored = restored
        return root

    def _link_untracked(self, folder: FileKey, root: Path) -> None:
        """Links what is not tracked: hidden files, the model's own, its other versions, and its environment."""
        with contextlib.suppress(OSError):
            for entry in self.folder.joinpath(*folder).iterdir():
                name = (*folder, entry.name)
                is_untracked = self._is_new_output(name) or is_ignored_name(entry.name)
                is_untracked |= entry.resolve() == self._environment or name in self._written_by_model
                if is_untracked and entry.name != "__pycache__" and not os.path.lexists(root.joinpath(*name)):
                    root.joinpath(*name).symlink_to(entry)

    def _restore_file(self, name: FileKey, target: Path) -> None:
        """Puts a file's loaded content at `target`, as a link or a copy. Raises ServingError if it is lost."""
        original, kept = self.folder.joinpath(*name), self._kept.get(name)
        if target.exists() and not target.is_symlink():
            return
        if not (self._has_changed(name) or (kept and (kept.is_copy or not self._may_link))):
            if not target.is_symlink():
                target.symlink_to(original)
            return
        if kept and not _was_overwritten(kept):
            partial = target.with_name(".restoring")
            with partial.open("wb") as file:
                for at in range(0, kept.status.st_size, _RESTORE_CHUNK_BYTES):
                    file.write(os.pread(kept.fd, min(_RESTORE_CHUNK_BYTES, kept.status.st_size - at), kept.start + at))
            partial.chmod(stat.S_IMODE(kept.status.st_mode))
            if not _was_overwritten(kept):
                partial.replace(target)
                return
        what = "was overwritten in place" if kept else "has changed, and is one of too many to keep"
        problem = f"{original} {what}, so what was loaded is lost, and the new file would not match the rest"
        fix = "load the model again or restart the server; next time, write the new file beside the old and rename it"
        raise ServingError(Code.UNAVAILABLE, f"{problem}; {fix}")


def _has_grown(before: FileStamp, now: FileStamp | None) -> bool:
    """Returns whether a file is the same one, and longer, as after something was appended."""
    return now is not None and now[2] == before[2] and now[0] > before[0]


def _checksum(fd: int, size: int) -> int:
    """Returns the CRC-32 of a whole file of up to 16 MiB, and else of 16 MiB sampled from all over it."""
    starts = [*range(0, size, max(size // _CHECKSUM_SAMPLES, _CHECKSUM_SAMPLE_BYTES))]
    if size > _CHECKSUM_SAMPLES * _CHECKSUM_SAMPLE_BYTES:
        starts.append(size - _CHECKSUM_SAMPLE_BYTES)
    checksum = 0
    for start in starts:
        checksum = zlib.crc32(os.pread(fd, _CHECKSUM_SAMPLE_BYTES, start), checksum)
    return checksum


def _was_overwritten(kept: _KeptFile) -> bool:
    """Returns whether a file that is held open has been written to in place since the load."""
    if kept.is_copy:
        return False
    old, new = kept.status, os.fstat(kept.fd)
    if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
        return True
    return new.st_ctime_ns != old.st_ctime_ns and _checksum(kept.fd, new.st_size) != kept.checksum
