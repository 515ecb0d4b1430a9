"""Reads the kinds of config parameter that several backends have."""

import re
from collections.abc import Iterable, Mapping

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.log import logger
from despina.core.parameters import SERVER_PARAMETERS, SWITCHES
from despina.core.spelling import meant_name, spelling_hint

MAX_THREADS = 4096

# Parameters that Triton's backends read, or once did, and that have no counterpart here.
_TRITON_TUNING = (
    *("algo", "blocks_per_sm", "chunk_size", "layout", "storage_type", "threads_per_tree"),  # FIL
    *("transfer_threshold", "use_experimental_optimizations"),  # FIL
    "ENABLE_NVFUSER",  # PyTorch
    *("CPU_BIND_THREAD", "SKIP_DYNAMIC_BATCHSIZE", "SKIP_OV_DYNAMIC_BATCHSIZE"),  # OpenVINO
)
# Those of its OpenVINO backend that have a new name.
_RENAMED = {
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "ENFORCE_BF16": "HINT_BF16",
}


def read_thread_count(values: Mapping[str, str], key: str) -> int:
    """Returns a number of threads, or 0 where the default is wanted."""
    text = values.get(key, "0").strip()
    if not (re.fullmatch(r"[-+]?[0-9]{1,9}", text) and int(text) <= MAX_THREADS):
        raise BackendError(f"the parameter '{key}' must be a whole number up to {MAX_THREADS}, got {quote(text)}")
    return max(int(text), 0)


def read_switch(values: Mapping[str, str], key: str, default: bool = False, spelling: str = "true or false") -> bool:
    """Returns whether a parameter is on. `spelling` is what an error suggests."""
    if (text := values.get(key, str(default)).strip()).lower() not in SWITCHES:
        raise BackendError(f"the parameter '{key}' must be {spelling}, got {quote(text)}")
    return SWITCHES[text.lower()]


def warn_of_unknown_parameter(key: str, known: Iterable[str], where: str) -> None:
    """Logs a parameter that a backend does not read: as a warning only if it seems to be meant for the backend.

    Any other may be for whoever reads the model's config, as `metadata` is for Ultralytics' client.
    """
    known, problem = list(known), f"the parameter {quote(key)} has no effect on {where}"
    if _RENAMED.get(key) in known:
        logger.warning("%s; write %s, which is its name in Triton now", problem, quote(_RENAMED[key]))
    elif key in _TRITON_TUNING:
        logger.warning("%s: it tunes Triton's backend, and changes no result", problem)
    elif hint := spelling_hint(key, known):
        logger.warning("%s%s", problem, hint)
    elif not meant_name(key, SERVER_PARAMETERS):  # the server warns of those
        logger.info("%s; it stays in the model's config, where clients can read it", problem)
