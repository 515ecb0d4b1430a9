"""Moves memory that is already in use to huge pages.

A language model reads all its weights at each step. With small pages, looking up their addresses takes a tenth of that.
"""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25  # Linux 6.1; an older one refuses it
_PRIVATE_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) rw-p 0+ 00:00 0 *(?:\[heap\])?$", re.MULTILINE)


def use_huge_pages() -> None:
    """Collapses each of this process's huge-page ranges that is wholly resident, so its memory does not grow."""
    with contextlib.suppress(OSError):
        if "[never]" in (_SETTINGS / "enabled").read_text():
            return
        libc, size = ctypes.CDLL(None), int((_SETTINGS / "hpage_pmd_size").read_text())
        resident = ctypes.create_string_buffer(size // mmap.PAGESIZE)
        for start, end in _PRIVATE_MAPPING.findall(Path("/proc/self/maps").read_text(errors="replace")):
            for address in range(-(-int(start, 16) // size) * size, int(end, 16) - size + 1, size):
                span = ctypes.c_void_p(address), ctypes.c_size_t(size)
                if not libc.mincore(*span, resident) and 0 not in resident.raw:
                    libc.madvise(*span, _MADV_COLLAPSE)
