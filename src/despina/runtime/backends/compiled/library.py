"""Loads a backend's library, with ours standing in for Triton's core library."""

import ctypes
import mmap
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

from despina.backend import BackendError
from despina.core.errors import Code, ServingError
from despina.runtime.backends.compiled.build import PLACEHOLDER_NAME, find_or_build

EXECUTE = "TRITONBACKEND_ModelInstanceExecute"

_CORE_NAME = "libtritonserver.so"
_MISSING_FUNCTION = re.compile(r"undefined symbol: (TRITON\w+)")
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<4xI16xQQI20x")  # its type, offset, size, and the section that it links to
_SHT_DYNAMIC = 6
_DT_NEEDED = 1


class BackendLibrary:
    """A loaded libtriton_NAME.so. `api` is our library as a module, whose functions sdk/c/backend/module.c lists."""

    def __init__(self, file: Path) -> None:
        """Loads our API library, and then the backend's. Raises BackendError."""
        self.name = file.name
        self.api = _load_api([name for name in _needed_libraries(file) if name.startswith("libtritonserver")])
        try:
            self._library = ctypes.CDLL(str(file), os.RTLD_NOW | os.RTLD_LOCAL)
        except OSError as error:
            if missing := _MISSING_FUNCTION.search(str(error)):
                problem = f"{file} needs {missing[1]}, which is not in Despina's Backend API {self.api.api_version}"
                raise BackendError(f"{problem}; use a build of the backend for an older Triton") from None
            fix = "build it for this machine, and put the libraries that it needs on LD_LIBRARY_PATH"
            raise BackendError(f"{file} does not load ({error}); {fix}") from None
        if not self.has(EXECUTE):
            raise BackendError(f'{file} does not export {EXECUTE}; define it, in C++ as extern "C"')

    def has(self, function: str) -> bool:
        return hasattr(self._library, function)

    def address_of(self, function: str) -> int | None:
        return ctypes.cast(self._library[function], ctypes.c_void_p).value

    def call(self, function: str, *addresses: int) -> None:
        """Calls one of the backend's optional functions, if it has it. Raises the ServingError that it returns."""
        if self.has(function):
            entry = self._library[function]
            entry.restype = ctypes.c_void_p
            if error := entry(*map(ctypes.c_void_p, addresses)):
                cause = to_error(*self.api.take_error(error))
                version = f" (Despina has Backend API {self.api.api_version})" * ("version" in cause.message.lower())
                raise ServingError(cause.code, f"{function} of {self.name} failed: {cause.message}{version}")


def to_error(code: int, message: bytes) -> ServingError:
    """Returns a backend's error, whose code and text may be anything."""
    return ServingError(Code(code) if 0 <= code <= Code.CANCELLED else Code.UNKNOWN, message.decode(errors="replace"))


def _load_api(core_names: list[str]) -> Any:
    """Loads our library under each name of Triton's core library, so that the dynamic linker looks for no other.

    The first copy provides the functions, also to a backend that links to nothing. A wheel renames the libraries that
    it bundles, so the name is written into a copy in memory.
    """
    if sys.platform != "linux":
        raise BackendError("compiled backends run only on Linux")
    try:
        content = find_or_build().read_bytes()
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error if isinstance(error, OSError) else "the log has the compiler's output"
        fix = "install a C compiler and Python's headers, and then Despina again"
        raise BackendError(
            f"Despina was installed without its Backend API, and cannot build it ({reason}); {fix}"
        ) from None
    copies = []
    for name in dict.fromkeys([_CORE_NAME, *core_names]):
        # It stays open: the linker would take a later copy with the same path for this one.
        fd = os.memfd_create(name)
        padded = struct.pack(f"{len(PLACEHOLDER_NAME)}s", os.fsencode(name))
        os.write(fd, content.replace(PLACEHOLDER_NAME.encode(), padded))
        copies.append(ctypes.PyDLL(f"/proc/self/fd/{fd}", os.RTLD_NOW | os.RTLD_GLOBAL))
    copies[0].DESPINA_MakeModule.restype = ctypes.py_object
    return copies[0].DESPINA_MakeModule()


def _needed_libraries(file: Path) -> list[str]:
    """Returns the names of the libraries that an ELF file links to, or none for any other file."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:6] != _ELF_64_LITTLE_ENDIAN:
                return []
            table, count = struct.unpack_from("<40xQ12xH", data)
            sections = [_SECTION.unpack_from(data, table + number * _SECTION.size) for number in range(count)]
            starts = [
                sections[strings][1] + value
                for kind, offset, size, strings in sections
                if kind == _SHT_DYNAMIC
                for tag, value in struct.iter_unpack("<qQ", data[offset : offset + size])
                if tag == _DT_NEEDED
            ]
            return [os.fsdecode(data[start : data.find(b"\0", start)]) for start in starts]
    except (OSError, ValueError, IndexError, struct.error) as error:  # the linker would crash on a truncated file
        raise BackendError(f"{file} is not a whole library ({error}); copy it again") from None
