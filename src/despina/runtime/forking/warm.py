"""Prepares the template of one or more backends. It never sees a model, so it has nothing of one to pass on."""

import contextlib
import gc
from collections.abc import Sequence

from despina.core.system.machine import return_free_memory
from despina.runtime.backends import preload_backend
from despina.runtime.forking.safety import find_obstacle


def warm_up(implementations: Sequence[str]) -> bool:
    """Imports all that workers of these backends need. Returns whether this process may then be forked."""
    for implementation in implementations:
        with contextlib.suppress(Exception):  # a worker will meet the same error, and report it
            preload_backend(implementation)
    gc.collect()
    gc.freeze()  # or each worker's collector would write to every page, and so copy it
    return_free_memory()
    return not find_obstacle()
