"""Recognises an array that lies in the arena, so that passing it on takes no copy."""

import weakref

import numpy as np

from despina.core.arena import is_in_arena
from despina.core.buffers import LARGE_BYTES
from despina.core.tensors import Array

_exported: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()  # by address


def arena_view(array: Array) -> memoryview | None:
    """The array's bytes where they are, if that is in the arena and they are in order."""
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if not (isinstance(base, memoryview) and is_in_arena(base) and array.flags.c_contiguous):
        return None
    if len(base) == array.nbytes:
        return base
    start = array.ctypes.data - np.frombuffer(base, np.uint8).ctypes.data
    return base[start : start + array.nbytes]


def remember_export(array: Array) -> None:
    """DLPack hides where an array came from, so one that comes back is known by its address."""
    if array.nbytes >= LARGE_BYTES and arena_view(array) is not None:
        _exported[array.ctypes.data] = array


def original_of(array: Array) -> Array:
    """The same values, through the array that was exported if they are just its own."""
    original = _exported.get(array.ctypes.data) if array.nbytes >= LARGE_BYTES else None
    if original is None or original.nbytes != array.nbytes or not array.flags.c_contiguous:
        return array
    return original.reshape(-1).view(array.dtype).reshape(array.shape)
