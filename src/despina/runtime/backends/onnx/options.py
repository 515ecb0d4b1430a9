"""ONNX Runtime's options, from a model's config and from --backend-config."""

import logging
import re
from typing import Any

from despina.backend import BackendError, Model
from despina.core.errors import quote
from despina.core.log import logger
from despina.core.system.thread_pools import ONNX_SPIN_LIMITS
from despina.runtime.backends.onnx.providers import CUDA_PARAMETERS
from despina.runtime.backends.parameters import read_switch, read_thread_count, warn_of_unknown_parameter

_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_THREADS = ("intra_op_thread_count", "inter_op_thread_count")
_KNOWN = (*_THREADS, "execution_mode", "enable_mem_arena", "enable_mem_pattern", _ARENA_SHRINKAGE)
_WARNINGS, _FATAL_ONLY = 2, 4


def is_known_option(key: str) -> bool:
    return key in _KNOWN or key in CUDA_PARAMETERS or key.startswith("session.")


def make_options(ort: Any, model: Model) -> tuple[Any, Any]:
    """Returns the SessionOptions and the RunOptions for a model, and warns of parameters that have no effect."""
    parameters = model.parameters
    values = {**model.settings, **parameters}
    session, run = ort.SessionOptions(), ort.RunOptions()

    # ONNX Runtime writes its advice to standard error, past the log's flags. Its errors come as exceptions.
    session.log_severity_level = _WARNINGS if logger.isEnabledFor(logging.DEBUG) else _FATAL_ONLY

    # The instances share the session's pool, and each one's own thread works beside it.
    default_threads = max(1, model.cpus - model.instance_count + 1)
    session.intra_op_num_threads = read_thread_count(values, "intra_op_thread_count") or default_threads
    if read_switch(values, "execution_mode", False, "1 or 0"):
        session.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        session.inter_op_num_threads = read_thread_count(values, "inter_op_thread_count") or default_threads
    session.enable_cpu_mem_arena = read_switch(values, "enable_mem_arena", True, "1 or 0")
    session.enable_mem_pattern = read_switch(values, "enable_mem_pattern", True, "1 or 0")
    optimization, operations = model.typed_config.optimization, model.typed_config.model_operations
    level = optimization.graph.level if optimization and optimization.graph else 0
    session.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL"))

    entries = ONNX_SPIN_LIMITS | {key: value for key, value in values.items() if key.startswith("session.")}
    for key, value in entries.items():
        session.add_session_config_entry(key, value)
    for library in operations.op_library_filename if operations else ():
        try:
            session.register_custom_ops_library(library)
        except Exception as error:
            raise BackendError(f"model_operations: cannot load {quote(library)}: {error}") from None

    run.log_severity_level = _FATAL_ONLY  # a failed run's error goes to its client
    arenas = set()
    for arena in filter(None, map(str.strip, values.get(_ARENA_SHRINKAGE, "").split(";"))):
        if arena in ("cpu", "cpu:0") and session.enable_cpu_mem_arena:
            arenas.add("cpu:0")
        elif re.fullmatch("gpu(:[0-9]+)?", arena) and model.gpu is not None:
            arenas.add(f"gpu:{model.gpu}")  # the session has one GPU, which may have another number in this process
        else:  # it would fail every run
            logger.warning("%s: the model has no arena %s to shrink", _ARENA_SHRINKAGE, quote(arena))
    if arenas:
        run.add_run_config_entry(_ARENA_SHRINKAGE, ";".join(sorted(arenas)))
    for key in parameters:
        if key in CUDA_PARAMETERS and model.gpu is None:
            logger.warning("the parameter %s has no effect on instances on the CPU", quote(key))
        elif not is_known_option(key):
            warn_of_unknown_parameter(key, (*_KNOWN, *CUDA_PARAMETERS), "ONNX Runtime here")
    return session, run
