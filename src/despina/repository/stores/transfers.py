"""Calls to a store: several at once, and none that keeps a stopping server waiting."""

import contextlib
import functools
import gzip
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from despina.core.errors import shutting_down
from despina.core.limits import MIB
from despina.core.log import logger
from despina.repository.stores.store import ObjectStore, StoredObject

T = TypeVar("T")

GZIP_MAGIC = b"\x1f\x8b"

_PART_BYTES = 8 * MIB
_PARTS_AT_ONCE = 8
_REPORT_SECONDS = 2.0
_STOP_CHECK_SECONDS = 0.1


class StoreTransfers:
    """Runs a store's calls in daemon threads, which `stop` abandons, since a call into an SDK cannot be interrupted."""

    def __init__(self) -> None:
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` in a thread and returns its result. Raises ServingError at once if the server stops."""
        results: list[T] = []
        self._run_jobs([lambda: results.append(function())], lambda: None)
        return results[0]

    def download(self, store: ObjectStore, files: Mapping[Path, StoredObject], subject: str) -> None:
        """Downloads objects to their files, several parts at once, and logs progress. Raises what fails a part."""
        total, arrived = sum(stored.size for stored in files.values()), [0]
        began = reported_at = time.monotonic()

        def fetch(file: Path, stored: StoredObject, start: int) -> None:
            part = _read_part(store, stored, start)
            with file.open("r+b") as opened:
                opened.seek(start)
                opened.write(part)
            arrived.append(len(part))

        def report() -> None:
            nonlocal reported_at
            if time.monotonic() - reported_at >= _REPORT_SECONDS:
                reported_at, done = time.monotonic(), sum(arrived)
                logger.info("downloading %s: %d%% of %.1f MiB", subject, 100 * done // total, total / MIB)

        for file in files:
            file.touch()
        logger.info("downloading %s: %d files, %.1f MiB", subject, len(files), total / MIB)
        parts = [(file, stored, at) for file, stored in files.items() for at in range(0, stored.size, _PART_BYTES)]
        self._run_jobs([functools.partial(fetch, *part) for part in parts], report)
        self._run_jobs([functools.partial(_decode_in_place, store, *each) for each in files.items()], lambda: None)
        logger.info("downloaded %s in %.1f s", subject, time.monotonic() - began)

    def _run_jobs(self, jobs: Sequence[Callable[[], None]], on_wait: Callable[[], None]) -> None:
        """Runs the jobs on up to eight threads, calling `on_wait` meanwhile. The first error ends it, and is raised."""
        pending = iter(jobs)  # shared by the threads
        errors: list[Exception] = []

        def work() -> None:
            while not (errors or self._stopped.is_set()) and (job := next(pending, None)):
                try:
                    job()
                except Exception as error:
                    errors.append(error)

        threads = [threading.Thread(target=work, name="store", daemon=True) for _ in jobs[:_PARTS_AT_ONCE]]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not self._stopped.is_set():
                thread.join(_STOP_CHECK_SECONDS)
                on_wait()
        if self._stopped.is_set():
            raise shutting_down()
        if errors:
            raise errors[0]


def _read_part(store: ObjectStore, stored: StoredObject, start: int) -> bytes:
    """Reads the part of an object that begins at `start`, with one retry."""
    length = min(_PART_BYTES, stored.size - start)

    def read() -> bytes:
        part = store.read(stored, start, length)
        if len(part) != length:
            raise OSError(f"{len(part)} bytes of {stored.key} came where {length} were asked for")
        return part

    with contextlib.suppress(Exception):  # not every SDK tries again when a body breaks off
        return read()
    return read()


def _decode_in_place(store: ObjectStore, file: Path, stored: StoredObject) -> None:
    """Unpacks a downloaded file whose Content-Encoding is gzip, unless that only describes a file such as a .tar.gz."""
    with file.open("rb") as packed:
        if packed.read(2) != GZIP_MAGIC or "gzip" not in store.content_encoding(stored).lower():
            return
    unpacked = file.with_suffix(".unpacked")
    with gzip.open(file) as source:
        # Some tools set the header from the name, and others compress such a file once more.
        if stored.key.lower().endswith((".gz", ".tgz")) and source.read(2) != GZIP_MAGIC:
            return
        source.rewind()
        with unpacked.open("wb") as target:
            shutil.copyfileobj(source, target)
    os.replace(unpacked, file)
