"""Gives a forked worker what a new process would have had of its own: its name in `ps`, and its random seeds."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

_ARGUMENTS_FIELDS = slice(45, 47)  # arg_start and arg_end in /proc/PID/stat, counted from the field after the name


def assume_identity(title: str) -> None:
    """Renames this process, and reseeds the global generators that it has inherited. `random` does so by itself."""
    with contextlib.suppress(OSError, ValueError):
        _set_command_line(f"despina-worker {title}".encode(errors="replace"))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.set_seed(int.from_bytes(os.urandom(4), "little"))


def _set_command_line(text: bytes) -> None:
    """Overwrites the process's arguments, as far as they have room. Python keeps a copy of its own."""
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARGUMENTS_FIELDS])
    if (size := end - start) > 2:
        # A last byte that is not zero tells Linux to show the text up to its first zero, and not all the padding.
        ctypes.memmove(start, text[: size - 2].ljust(size - 1, b"\0") + b" ", size)
