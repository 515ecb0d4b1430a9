"""PyTorch's settings, from a model's parameters and from --backend-config."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from despina.backend import BackendError, Model
from despina.core.errors import quote
from despina.core.log import logger
from despina.runtime.backends.parameters import read_switch, read_thread_count, warn_of_unknown_parameter
from despina.runtime.backends.pytorch.program import CPU, summarize_error

COMPILE = "TORCH_COMPILE_OPTIONAL_PARAMETERS"

_SHARING = "ENABLE_WEIGHT_SHARING"
_INTRA_OP = ("INTRA_OP_THREAD_COUNT", "NUM_THREADS")
_INTER_OP = ("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS")
_JIT_SETTERS = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}
_DETERMINISTIC = "ENABLE_DETERMINISTIC_ALGORITHMS"
_FOR_ALL = ("INFERENCE_MODE", _DETERMINISTIC, _SHARING, *_INTRA_OP, *_INTER_OP)
_FOR_SCRIPTS = ("DISABLE_OPTIMIZED_EXECUTION", *_JIT_SETTERS)
_FOR_GPUS = ("DISABLE_CUDNN", "ENABLE_CACHE_CLEANING")
_KNOWN = (*_FOR_ALL, *_FOR_SCRIPTS, *_FOR_GPUS, COMPILE)


class PyTorchOptions:
    """A model's checked settings. The constructor also applies those that PyTorch has only for the whole process."""

    def __init__(self, model: Model) -> None:
        values = {**model.settings, **model.parameters}
        for key, setter in _JIT_SETTERS.items():
            if key in values:
                getattr(torch._C, setter)(read_switch(values, key))
        if read_switch(values, "DISABLE_CUDNN"):
            torch.backends.cudnn.enabled = False
        if read_switch(values, _DETERMINISTIC):
            torch.use_deterministic_algorithms(True)
        _set_inter_op_threads(_read_first_thread_count(values, _INTER_OP), model.cpus)
        self.device = _choose_device(model)  # None if the model places itself
        # For each instance, whose thread has its own OpenMP thread pool.
        self.threads = _read_first_thread_count(values, _INTRA_OP) or max(1, model.cpus // model.instance_count)
        self.inference_mode = read_switch(values, "INFERENCE_MODE", True)
        self.optimized = not read_switch(values, "DISABLE_OPTIMIZED_EXECUTION")
        self.cleans_cache = read_switch(values, "ENABLE_CACHE_CLEANING") and model.kind != "CPU"
        self.share_weights = read_switch(values, _SHARING) if _SHARING in values else None  # None: where it is safe
        self.compile_arguments = _parse_compile_arguments(values.get(COMPILE, "{}"))


def warn_of_ineffective_parameters(model: Model, *, is_script: bool, is_source: bool) -> None:
    for key in model.parameters:
        if key in _FOR_SCRIPTS and not is_script:
            logger.warning("the parameter %s has no effect: it is for TorchScript", quote(key))
        elif key in _FOR_GPUS and model.kind == "CPU":
            logger.warning("the parameter %s has no effect on the CPU", quote(key))
        elif key == COMPILE and not is_source:
            logger.warning("the parameter %s has no effect: only the class in a model.py is compiled", quote(key))
        elif key not in _KNOWN:
            warn_of_unknown_parameter(key, _KNOWN, "PyTorch here")


def _choose_device(model: Model) -> torch.device | None:
    """Returns the instance's device, after checking that a GPU works, or None for KIND_MODEL."""
    if model.gpu is None:
        return CPU if model.kind == "CPU" else None
    device = torch.device("cuda", model.gpu)
    try:
        torch.empty(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise BackendError(
            f"PyTorch {torch.__version__} cannot use the GPU: {summarize_error(error)}; "
            "install a CUDA build that suits the driver, or write kind: KIND_CPU"
        ) from None
    return device


def _set_inter_op_threads(asked: int, default: int) -> None:
    try:
        torch.set_num_interop_threads(asked or default)
    except RuntimeError:  # it can be set once in a process
        if asked not in (0, present := torch.get_num_interop_threads()):
            logger.warning("%s has no effect: another model in this worker has made it %d", _INTER_OP[0], present)


def _read_first_thread_count(values: Mapping[str, str], keys: tuple[str, ...]) -> int:
    return read_thread_count(values, next((key for key in keys if key in values), keys[0]))


def _parse_compile_arguments(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    example = '{"dynamic": true}'
    raise BackendError(f"the parameter '{COMPILE}' must be a JSON object, such as {example}; got {quote(text)}")
