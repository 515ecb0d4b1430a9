"""Tells from an error's text whether the machine has run out of something: memory, disk, threads or descriptors."""

import re

_PHRASES = (
    # Memory, in the words of Python, the C library, allocators and frameworks.
    r"out.?of.?memory|MemoryError|(?-i:(?<![A-Z])OOM(?![A-Z]{2}))|bad.alloc|ResourceExhaustedError",
    r"(failed to|cannot|can't|unable to|could not) allocate|memory allocation (of \d+ bytes |still )?failed",
    r"(not enough|insufficient) (\w+ )?memory|Available memory of \d+ is smaller|failed to map segment",
    # A GPU's memory. CUDA's libraries fail to initialize when it is full.
    r"ALLOC_FAILED|CU(DNN|BLAS|SOLVER|SPARSE)_STATUS_NOT_INITIALIZED|(Dst|Src) tensor is not initialized",
    # Our own reports of a killed worker, and of a language model's cache.
    r"memory runs out|the GPU has memory left for",
    # Disk, descriptors, threads and processes.
    r"No space left on device|Disk quota exceeded|Too many open files|No buffer space available",
    r"Resource temporarily unavailable|can't start new thread|thread creation failed|pthread_create(\(\))? failed",
)
_SHORTAGE = re.compile("|".join(_PHRASES), re.IGNORECASE)
_STRING = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# Names, values and paths, which a client may have chosen. Not an exception's repr, as of OSError(12, '...'), nor the
# reason that `shutil.copytree` quotes after a source and a target, which is the group.
_QUOTED = re.compile(
    rf"""Error: \[\({_STRING}, {_STRING}, ['"](\[Errno \d+\] [\w ]+)"""
    rf"|(?<![\w(\\])(?<!Error\(\d\d, )(?<!Error\(\d\d\d, )b?{_STRING}|/\S+"
)


def reports_shortage(message: str) -> bool:
    """Returns whether an error's message says that a resource ran out. Quoted text and paths do not count."""
    return bool(_SHORTAGE.search(_QUOTED.sub(r"\1", message)))
