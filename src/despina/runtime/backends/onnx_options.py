"""ONNX Runtime's options, from a model's config and from --backend-config."""

from typing import Any

from despina.core.errors import invalid, quote, suggestion
from despina.core.log import logger
from despina.runtime.backend import ModelSource, parameters_of

_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_SWITCHES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_KNOWN = (
    "intra_op_thread_count",
    "inter_op_thread_count",
    "execution_mode",
    "enable_mem_arena",
    "enable_mem_pattern",
    _ARENA_SHRINKAGE,
)
_FATAL_ONLY = 4


def make_options(ort: Any, source: ModelSource) -> tuple[Any, Any]:
    """The session's options, and those of each run."""
    parameters = parameters_of(source.config)
    values = {**source.settings, **parameters}
    session, run = ort.SessionOptions(), ort.RunOptions()

    # The instances share the session's pool, and each one's own thread works beside it.
    default_threads = max(1, source.cpus - source.instance_count + 1)
    session.intra_op_num_threads = _number(values, "intra_op_thread_count") or default_threads
    if _number(values, "execution_mode", highest=1):
        session.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        session.inter_op_num_threads = _number(values, "inter_op_thread_count") or default_threads
    session.enable_cpu_mem_arena = _switch(values, "enable_mem_arena")
    session.enable_mem_pattern = _switch(values, "enable_mem_pattern")
    level = source.config.get("optimization", {}).get("graph", {}).get("level", 0)
    session.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL"))

    # Threads that spin between runs would take the CPU from the server, and from other models.
    entries = {"session.force_spinning_stop": "1"}
    entries |= {key: value for key, value in values.items() if key.startswith("session.")}
    for key, value in entries.items():
        session.add_session_config_entry(key, value)
    for library in source.config.get("model_operations", {}).get("op_library_filename", []):
        try:
            session.register_custom_ops_library(library)
        except Exception as error:
            raise invalid(f"model_operations: cannot load {quote(library)}: {error}") from None

    run.log_severity_level = _FATAL_ONLY  # a failed run's error goes to its client
    if _ARENA_SHRINKAGE in values:
        run.add_run_config_entry(_ARENA_SHRINKAGE, values[_ARENA_SHRINKAGE])
    for key in parameters:
        if key not in _KNOWN and key not in entries:
            logger.warning("the parameter %s has no effect on ONNX Runtime here%s", quote(key), suggestion(key, _KNOWN))
    return session, run


def _number(values: dict[str, str], key: str, highest: int = 4096) -> int:
    text = values.get(key, "0").strip()
    if not (text.isascii() and text.isdigit() and int(text) <= highest):
        raise invalid(f"the parameter '{key}' must be a whole number from 0 to {highest}, got {quote(text)}")
    return int(text)


def _switch(values: dict[str, str], key: str) -> bool:
    text = values.get(key, "1").strip().lower()
    if text not in _SWITCHES:
        raise invalid(f"the parameter '{key}' must be 1 or 0, got {quote(text)}")
    return _SWITCHES[text]
