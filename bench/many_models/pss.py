"""The PSS that a process tree would have with the machine to itself.

The kernel divides a library's page among all who map it, so the benchmark's own NumPy and ONNX Runtime would lower
the server's figure. Here each page of a file that the tree maps counts once, in full.
"""

import mmap
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

_ANONYMOUS = re.compile(r"^Pss_Anon:\s+(\d+) kB", re.MULTILINE)
_FILE_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ (\w+) (\S+ [1-9]\d*)", re.MULTILINE)  # the last is device and inode
_ENTRY_BYTES = 8
_PRESENT_FILE_PAGE = np.uint64(1 << 63 | 1 << 61)  # see proc_pid_pagemap(5)
_NOT_RESIDENT = "Rss:                   0 kB"


def isolated_pss_bytes(pids: Sequence[int]) -> int:
    anonymous = 0
    pages: dict[str, set[int]] = defaultdict(set)
    for pid in pids:
        anonymous += sum(int(kib) << 10 for kib in _ANONYMOUS.findall(Path(f"/proc/{pid}/smaps_rollup").read_text()))
        for file, numbers in _resident_file_pages(pid):
            pages[file].update(numbers)
    return anonymous + sum(map(len, pages.values())) * mmap.PAGESIZE


def _resident_file_pages(pid: int) -> Iterator[tuple[str, list[int]]]:
    """Yields each mapping's file, and the numbers of the file's pages that are resident in it."""
    smaps = Path(f"/proc/{pid}/smaps").read_text(errors="replace")
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for mapping in _FILE_MAPPING.finditer(smaps):
            if smaps.startswith(_NOT_RESIDENT, smaps.index("\nRss:", mapping.end()) + 1):
                continue
            start, end, offset = (int(text, 16) // mmap.PAGESIZE for text in mapping.groups()[:3])
            pagemap.seek(start * _ENTRY_BYTES)
            entries = np.frombuffer(pagemap.read((end - start) * _ENTRY_BYTES), np.uint64)
            yield mapping[4], (offset + np.flatnonzero(entries & _PRESENT_FILE_PAGE == _PRESENT_FILE_PAGE)).tolist()
