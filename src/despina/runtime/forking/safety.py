"""Finds what makes a process unsafe to fork: threads, whose locks the fork would inherit without them, and CUDA."""

import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path

_OPENMP_LIBRARIES = ("libgomp", "libomp", "libiomp")
_OMP_PAUSE_SOFT = 1
_THREAD_EXIT_SECONDS = 0.5
_STACK_BYTES = 1024
_RUNTIME_LIBRARIES = ("libc.", "libc-", "libpthread", "libstdc++", "libgcc", "ld-")
# The threads of these, by library or by name, belong to pools that a fork replaces or does without.
_PREPARED_FOR_FORKS = ("libtorch_cpu", "tokenizers", "jemalloc_bg_thd")
_GPU_DEVICES = ("/dev/nvidia", "/dev/dxg")  # the second under WSL


def find_obstacle() -> str:
    """Stops the thread pools that start again by themselves. Returns why a fork is still unsafe, or ""."""
    if any(target.startswith(_GPU_DEVICES) for target in open_descriptors().values()):
        return "CUDA is initialised, and does not work in a forked process"
    if others := [each.name for each in threading.enumerate() if each is not threading.current_thread()]:
        return f"the thread '{others[0]}' is running, and would be missing in a forked process"
    if len(os.listdir("/proc/self/task")) > 1:
        _stop_thread_pools()
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while (threads := _native_threads()) and time.monotonic() < deadline:
        time.sleep(0.001)
    if threads:
        return f"a native thread ({threads[0]}) is running, and would be missing in a forked process"
    return ""


def open_descriptors() -> dict[int, str]:
    """Returns what each open descriptor refers to: a path, or a text such as "socket:[123]"."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def _native_threads() -> list[str]:
    """Returns this process's other threads, each by its name or else its library, but for those that do no harm."""
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            if int(task.name) != threading.get_native_id():
                name = (task / "comm").read_bytes()
                is_named = name != Path("/proc/self/comm").read_bytes()
                found.append((not is_named and _library_of(task)) or os.fsdecode(name).strip())
    return [each for each in found if not each.startswith(_PREPARED_FOR_FORKS)]


def _library_of(task: Path) -> str:
    """Returns the library in which a sleeping thread waits, from the return addresses on its stack, or ""."""
    try:
        stack_pointer = int((task / "syscall").read_text().split()[-2], 16)
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            words = memoryview(os.pread(memory.fileno(), _STACK_BYTES, stack_pointer)).cast("P")
    except (OSError, IndexError, TypeError):  # it is running, or this kernel does not tell
        return ""
    code = _code_mappings()
    names = (os.path.basename(path) for word in words for addresses, path in code if word in addresses)
    return next((name for name in names if not name.startswith(_RUNTIME_LIBRARIES)), "")


def _code_mappings() -> list[tuple[range, str]]:
    """Returns the addresses and the file of each piece of machine code in this process."""
    rows = (line.split(maxsplit=5) for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
    return [(range(*(int(end, 16) for end in row[0].split("-"))), row[5]) for row in rows if "x" in row[1] and row[5:]]


def _stop_thread_pools() -> None:
    """Stops OpenMP's threads, and with a trial fork those of the libraries that prepare for one, such as OpenBLAS."""
    for _, path in _code_mappings():
        if os.path.basename(path).startswith(_OPENMP_LIBRARIES):
            with contextlib.suppress(OSError, AttributeError):  # its file has gone, or it is older than OpenMP 5
                ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    if not (pid := ctypes.PyDLL(None).fork()):  # not os.fork, whose hooks could wait for a thread's lock
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        if pid > 0:
            os.waitpid(pid, 0)
