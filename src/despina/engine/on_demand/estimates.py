"""How much memory a model version will take, before it is loaded."""

import collections
import statistics
import weakref
from typing import NamedTuple

from despina.core.limits import MIB
from despina.engine.lifecycle.registry import ModelRecord
from despina.engine.lifecycle.snapshot import ModelSnapshot
from despina.repository.definition import ModelDraft
from despina.repository.fingerprints import FolderSnapshot, files_of_version

_FIRST_OVERHEAD = 64 * MIB  # until a model of the backend has been measured
_OVERHEADS_KEPT = 9


class _Sizes(NamedTuple):
    """The bytes of one version, when it was last loaded."""

    files: int
    least: int  # so that one which has once grown too large can load again
    last: int


class SizeEstimates:
    """Remembers the size that each version had last time, and what each backend's workers take beyond the files."""

    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[ModelRecord, dict[int, _Sizes]] = weakref.WeakKeyDictionary()
        self._overheads: dict[str, collections.deque[int]] = {}

    def estimate(self, record: ModelRecord, snapshot: ModelSnapshot, version: int) -> tuple[int, int]:
        """Returns the least that the version will take, and what it is likely to."""
        files = _file_bytes(snapshot, version)
        known = self._sizes.get(record, {}).get(version)
        if known and known.files == files and not snapshot.override:
            return known.least, known.last
        overheads = self._overheads.get(snapshot.draft.config.backend) or [_FIRST_OVERHEAD]
        return files, files + statistics.median_high(overheads)

    def note(self, record: ModelRecord, snapshot: ModelSnapshot, version: int, first: int, size: int) -> None:
        """Remembers a version's size, and the one that it had `first`, right after its load."""
        files = _file_bytes(snapshot, version)
        if not snapshot.override:
            self._sizes.setdefault(record, {})[version] = _Sizes(files, min(first, size), size)
        backend = snapshot.draft.config.backend
        self._overheads.setdefault(backend, collections.deque(maxlen=_OVERHEADS_KEPT)).append(max(size - files, 0))

    def forget(self, record: ModelRecord) -> None:
        self._sizes.pop(record, None)


def _file_bytes(snapshot: ModelSnapshot, version: int) -> int:
    return version_bytes(snapshot.draft, snapshot.files, version)


def version_bytes(draft: ModelDraft, all_files: FolderSnapshot, version: int) -> int:
    """Returns the size of the version's files, without those of the model's own environment, which stay on disk."""
    environment, folder = draft.environment, draft.path
    inside = environment.path.relative_to(folder).parts if environment and folder in environment.path.parents else None
    files = files_of_version(all_files, version)
    return sum(stamp[0] for path, stamp in files.items() if not inside or path[: len(inside)] != inside)
