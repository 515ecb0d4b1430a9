"""TensorFlow's options, from a model's config and from --backend-config."""

import contextlib
import re
from typing import Any

from despina.backend import BackendError, Model
from despina.core.errors import quote
from despina.core.log import logger
from despina.runtime.backends.parameters import read_switch, read_thread_count, warn_of_unknown_parameter

SIGNATURE, TAG, INIT_OPS_FILE = "TF_SIGNATURE_DEF", "TF_GRAPH_TAG", "TF_INIT_OPS_FILE"
SHARE_COUNT = "MAX_SESSION_SHARE_COUNT"
_INTRA, _INTER, _PER_SESSION = "TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS", "TF_USE_PER_SESSION_THREADS"
_SOFT_PLACEMENT, _MEMORY_FRACTION = "allow-soft-placement", "gpu-memory-fraction"
KEYS = (SIGNATURE, TAG, INIT_OPS_FILE, SHARE_COUNT, _INTRA, _INTER, _PER_SESSION, _SOFT_PLACEMENT, _MEMORY_FRACTION)

_IGNORED_ACCELERATORS = {
    "tensorrt": "TensorFlow no longer includes TensorRT, so the graph keeps its own precision",
    "gpu_io": "inputs and outputs pass through the host",
}


class TensorFlowOptions:
    """A model's checked parameters. The constructor warns of those that have no effect."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._values = values = {key: value.strip() for key, value in {**model.settings, **model.parameters}.items()}
        self.signature = values.get(SIGNATURE, "")
        self.tags = set(re.findall(r"[^,\s]+", values.get(TAG, "")))
        self.init_ops_file = values.get(INIT_OPS_FILE, "")
        if not re.fullmatch(r"\+?0*[1-9][0-9]{0,8}", text := values.get(SHARE_COUNT, "1")):
            raise BackendError(f"the parameter '{SHARE_COUNT}' must be a whole number above 0, got {quote(text)}")
        self.share_count = int(text)
        # If the instances can keep every CPU busy, handing operations to other threads only costs time.
        spare_cpus = model.cpus > model.instance_count
        self.inter_threads = read_thread_count(values, _INTER) or (model.cpus if spare_cpus else 1)
        for key in model.parameters:
            if key not in KEYS:
                warn_of_unknown_parameter(key, KEYS, "TensorFlow here")

    def warn_if_set(self, key: str, reason: str) -> None:
        if key in self._model.parameters:
            logger.warning("the parameter %s has no effect: %s", quote(key), reason)

    def make_session_config(self, tf: Any) -> Any:
        """Returns the ConfigProto for the model's sessions. Its part for a GPU has not run on one."""
        model, values = self._model, self._values
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=read_thread_count(values, _INTRA) or model.cpus,
            inter_op_parallelism_threads=self.inter_threads,
            use_per_session_threads=read_switch(values, _PER_SESSION, True),
            allow_soft_placement=read_switch(values, _SOFT_PLACEMENT, True),
        )
        fraction = self._read_memory_fraction()
        if model.kind == "CPU":
            config.device_count["GPU"] = 0
        else:
            config.gpu_options.per_process_gpu_memory_fraction = fraction
            config.gpu_options.allow_growth = not fraction  # or TensorFlow takes the whole GPU at once
            config.gpu_options.visible_device_list = "" if model.gpu is None else str(model.gpu)
        if optimization := model.typed_config.optimization:
            self._apply_optimization(optimization, config.graph_options)
        return config

    def _read_memory_fraction(self) -> float:
        text = self._values.get(_MEMORY_FRACTION, "0")
        with contextlib.suppress(ValueError):
            if 0 <= float(text) <= 1:
                return float(text)
        raise BackendError(f"'{_MEMORY_FRACTION}' must be a number from 0 to 1, got {quote(text)}")

    def _apply_optimization(self, optimization: Any, graph_options: Any) -> None:
        on_cpu = self._model.kind == "CPU"
        level = optimization.graph.level if optimization.graph else 0
        # XLA's levels have the same numbers: -1 is off, and 0 is TensorFlow's default.
        graph_options.optimizer_options.global_jit_level = min(level, 2) if level >= -1 else 0
        if level > 0 and on_cpu:
            logger.warning("optimization.graph has no effect on the CPU: TensorFlow turns on XLA only for a GPU")
        if not (accelerators := optimization.execution_accelerators):
            return
        for each in accelerators.cpu_execution_accelerator:
            logger.warning("cpu_execution_accelerator %s has no effect: TensorFlow has none", quote(each.name))
        for each in accelerators.gpu_execution_accelerator:
            subject = f"gpu_execution_accelerator {quote(each.name)}"
            if on_cpu:
                logger.warning("%s has no effect on instances on the CPU", subject)
            elif each.name == "auto_mixed_precision":
                graph_options.rewrite_options.auto_mixed_precision = graph_options.rewrite_options.ON
            elif reason := _IGNORED_ACCELERATORS.get(each.name):
                logger.warning("%s has no effect: %s", subject, reason)
            else:
                raise BackendError(f"TensorFlow has no {subject}; remove it, or write auto_mixed_precision")
