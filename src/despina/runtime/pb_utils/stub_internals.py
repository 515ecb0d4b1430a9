"""What `c_python_backend_utils` exports for Triton's own use. A model can reach it all the same."""

import os
from typing import Any

from despina.runtime.failures import report_exception


class SharedMemory:
    """The memory through which tensors reach the server. It is no pool of a fixed size here, but grows as needed."""

    def free_memory(self) -> int:
        """Returns the machine's free memory in bytes, or all its memory on a system that does not tell."""
        pages = "SC_AVPHYS_PAGES" if "SC_AVPHYS_PAGES" in os.sysconf_names else "SC_PHYS_PAGES"
        return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE")


def async_event_future_done_callback(py_future: Any) -> None:
    """Logs the exception of a finished future, if it has one."""
    if not py_future.cancelled() and (error := py_future.exception()):
        report_exception(error, "a coroutine failed")
