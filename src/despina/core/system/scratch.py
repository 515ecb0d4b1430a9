"""Temporary folders that do not outlast their process, even if it is killed. They may hold decrypted models."""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

_TOKEN = os.urandom(6).hex()  # in the names of this process's folders
_NAME = re.compile(r"despina-[a-z0-9]+-[0-9a-f]{12}-.*")
# Waits for the end of its input, in the background, so that the server has no child to wait for.
# A server that is adopting a forked worker just then adopts it too, which does no harm: it ends after the server.
_CLEANUP_SCRIPT = """exec 3<&0
(trap '' HUP INT TERM; read -r _ <&3; set -- "$1"/despina-*-"$2"-*; chmod -R u+rwx "$@"; rm -rf "$@") &"""


class ScratchFolder:
    """A folder that only this user can read. It is removed once nothing refers to this object."""

    def __init__(self, kind: str, parent: str | None = None) -> None:
        """Makes the folder, by default in TMPDIR. Raises OSError."""
        folder = tempfile.TemporaryDirectory(prefix=f"despina-{kind}-{_TOKEN}-", dir=parent, ignore_cleanup_errors=True)
        self.path = Path(folder.name).absolute()
        lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # where there are no locks, nothing is taken for a leftover either
            fcntl.flock(lock, fcntl.LOCK_EX)
        self.remove = weakref.finalize(self, _remove, folder, lock)
        _start_cleanup_shell(self.path.parent)


def remove_leftovers(parent: str | None = None) -> None:
    """Removes the folders of processes that were killed together with their cleanup shells, as in a container."""
    with contextlib.suppress(OSError), os.scandir(parent or tempfile.gettempdir()) as entries:
        for entry in entries:
            if _NAME.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    _remove_if_unlocked(entry.path)


def _remove_if_unlocked(path: str) -> None:
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(lock).st_uid == os.getuid() and os.listdir(lock):  # an empty one may be about to be locked
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for folder, _, _ in os.walk(path):
                os.chmod(folder, 0o700)
            shutil.rmtree(path)
    finally:
        os.close(lock)


def _remove(folder: tempfile.TemporaryDirectory[str], lock: int) -> None:
    folder.cleanup()
    os.close(lock)


@functools.cache
def _start_cleanup_shell(parent: Path) -> None:
    """Starts a shell that removes this process's folders in `parent` when the process ends."""
    end, _held_until_exit = os.pipe()
    with contextlib.suppress(OSError):  # without a shell, the next server's start removes them
        command = ["/bin/sh", "-c", _CLEANUP_SCRIPT, "despina-janitor", str(parent), _TOKEN]
        quiet = subprocess.DEVNULL
        subprocess.call(command, stdin=end, stdout=quiet, stderr=quiet, cwd="/", env={}, start_new_session=True)
    os.close(end)
