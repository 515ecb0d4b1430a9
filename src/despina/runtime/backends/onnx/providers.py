"""Chooses ONNX Runtime's execution providers for a model, opens its session, and checks that they have started.

The CUDA and TensorRT providers have not run on a GPU: they are tested against a stand-in.
"""

import contextlib
import importlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from despina.backend import BackendError, Model
from despina.core.config import ExecutionAccelerators, Optimization
from despina.core.errors import listing, quote, suggestion
from despina.core.log import logger
from despina.core.parameters import SWITCHES
from despina.core.spelling import spelling_hint

Providers = dict[str, dict[str, str]]  # each with its options; the first has first pick of the operators

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_OPENVINO = "OpenVINOExecutionProvider"

_PACKAGES = {_CUDA: "despina[onnx-gpu]", _TENSORRT: "despina[onnx-gpu,tensorrt]", _OPENVINO: "onnxruntime-openvino"}
# The packages that one pattern matches unpack into the same folder, and pip overwrites files without a warning.
_CLASHING_PACKAGES = (
    r"onnxruntime(_gpu|_openvino|_directml|_migraphx|_rocm|_qnn|_training|_webgpu)?",
    r"nvidia_cudnn_cu[0-9]+",
    r"tensorrt_cu[0-9]+_libs",
)
_START_FIXES = {
    _CUDA: "it needs the libraries of onnxruntime-gpu[cuda,cudnn], as in despina[onnx-gpu], and a driver new enough",
    _TENSORRT: "install the version of TensorRT that this build links: pip install 'despina[tensorrt]'",
    _OPENVINO: "check the accelerator's device_type, and that onnxruntime-openvino is the only build installed",
}
# Errors that last until something is installed: a driver that is a stub (34), old (35) or mismatched (803, 804),
# a build with no code for this GPU (209, 222), or a missing library. The others may pass: cuBLAS and cuDNN
# report a full GPU as ALLOC_FAILED, but also as NOT_INITIALIZED or INTERNAL_ERROR.
_CUDA_UNUSABLE = re.compile(r"CUDA failure (34|35|209|222|803|804):|Failed to load (shared )?library")

# CUDA options that may also be model parameters, where a choice goes by its number.
CUDA_PARAMETERS = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
    "do_copy_in_default_stream": {},
    "gpu_mem_limit": {},
}

_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_PRECISIONS = {"FP32": {}, "FP16": {"trt_fp16_enable": "True"}, "INT8": {"trt_int8_enable": "True"}}
# Triton takes 1 and 0 for these, and for all that end in _enable. ONNX Runtime's Python API takes only True and False.
_TENSORRT_SWITCHES = (
    "trt_detailed_build_log",
    "trt_dump_ep_context_model",
    "trt_dump_subgraphs",
    "trt_engine_hw_compatible",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_int8_use_native_calibration_table",
    "trt_layer_norm_fp32_fallback",
)

_FIXED_ADDRESSES = "a CUDA graph needs the same addresses and shapes in every run"
_OWN_STREAM = "ONNX Runtime makes its own streams"
_NO_EFFECT = {
    "device_id": "instance_group chooses the GPU",
    "enable_cuda_graph": _FIXED_ADDRESSES,
    "trt_cuda_graph_enable": _FIXED_ADDRESSES,
    "has_user_compute_stream": _OWN_STREAM,
    "user_compute_stream": _OWN_STREAM,
}


class CudaUnavailable(BackendError):
    """The CUDA provider cannot start here, whatever the model."""


def open_session(ort: Any, model: Model, session_options: Any) -> Any:
    """Opens a session with every provider that the config asks for. If one cannot start, it raises an error."""
    providers = choose_providers(model)
    available = ort.get_available_providers()
    if clash := _describe_package_clash(ort):
        logger.warning("%s", clash)

    def failure(provider: str, problem: str, fix: str) -> BackendError:
        return (CudaUnavailable if provider == _CUDA else BackendError)(f"{problem}; {clash or fix}")

    for name in reversed(providers):
        if name not in available:
            problem = f"this build of ONNX Runtime has no {name}, only {listing(available)}"
            raise failure(name, problem, f"uninstall it, and install {_PACKAGES[name]} in its place")
    _preload_libraries(ort, providers)
    try:
        # By default it tries again on the CPU, both here and when a run fails. Old versions ignore the keyword.
        session = ort.InferenceSession(model.path, session_options, list(providers.items()), enable_fallback=0)
    except Exception as error:
        if _CUDA in providers and _CUDA_UNUSABLE.search(str(error)):
            problem = f"ONNX Runtime {ort.__version__} could not start {_CUDA}: {str(error).strip()}"
            raise failure(_CUDA, problem, _START_FIXES[_CUDA]) from None
        using = "" if _CPU in providers else f" with {listing(providers)}"
        raise BackendError(f"ONNX Runtime cannot load {model.path}{using}: {error}") from None
    session.disable_fallback()
    # A provider whose libraries are missing is left out without an exception.
    for name in reversed(providers):
        if name not in session.get_providers():
            problem = f"ONNX Runtime {ort.__version__} could not start {name}, and has printed why"
            raise failure(name, problem, _START_FIXES[name])
    return session


def _describe_package_clash(ort: Any) -> str:
    """Returns a message and a fix if two builds of ONNX Runtime, or of its libraries, are installed; else empty."""
    installed = [each.name.partition("-")[0] for each in Path(ort.__file__).parents[1].glob("*.dist-info")]
    for pattern in _CLASHING_PACKAGES:
        names = sorted({name.replace("_", "-") for name in installed if re.fullmatch(pattern, name)})
        if len(names) > 1:
            return (
                f"{' and '.join(names)} are installed together, and have overwritten each other's files: "
                f"run `pip uninstall {' '.join(names)}`, and then install only one"
            )
    return ""


def choose_providers(model: Model) -> Providers:
    """Returns the providers and their options, from the instance's device and the config's execution accelerators."""
    on_gpu = model.gpu is not None
    here, other = ("gpu", "cpu") if on_gpu else ("cpu", "gpu")
    accelerators = (model.typed_config.optimization or Optimization()).execution_accelerators or ExecutionAccelerators()
    listed = {"gpu": accelerators.gpu_execution_accelerator, "cpu": accelerators.cpu_execution_accelerator}
    for entry in listed[other]:
        place = f"instances on the {here.upper()}"
        logger.warning("%s_execution_accelerator %s has no effect on %s", other, quote(entry.name), place)
    known = ("tensorrt", "cuda") if on_gpu else ("openvino",)
    asked = {}
    for entry in listed[here]:
        if entry.name not in known:
            problem = f"there is no {here}_execution_accelerator {quote(entry.name)}"
            raise BackendError(f"{problem}; choose from {listing(known)}{suggestion(entry.name, known)}")
        asked[entry.name] = _drop_ineffective_options(entry.parameters)
    if not on_gpu:
        return {_OPENVINO: {"device_type": "CPU", **asked["openvino"]}} if asked else {_CPU: {}}
    device = {"device_id": str(model.gpu)}
    providers = {_TENSORRT: _tensorrt_options(asked["tensorrt"]) | device} if "tensorrt" in asked else {}
    return providers | {_CUDA: _cuda_options(model, asked.get("cuda", {})) | device}


def _drop_ineffective_options(options: Mapping[str, str]) -> dict[str, str]:
    for key in options:
        if key in _NO_EFFECT:
            logger.warning("the accelerator's parameter %s has no effect here: %s", quote(key), _NO_EFFECT[key])
    return {key: value for key, value in options.items() if key not in _NO_EFFECT}


def _cuda_options(model: Model, given: dict[str, str]) -> dict[str, str]:
    """Merges the model's CUDA parameters with the accelerator's, and turns numbered choices into their names."""
    values = {**model.settings, **model.parameters}
    options = {key: values[key].strip() for key in CUDA_PARAMETERS if key in values} | given
    return {key: CUDA_PARAMETERS.get(key, {}).get(value, value) for key, value in options.items()}


def _tensorrt_options(given: dict[str, str]) -> dict[str, str]:
    """Translates the parameters of Triton's `tensorrt` accelerator into the TensorRT provider's options."""
    options = {"trt_max_workspace_size": str(1 << 30)}  # Triton's default; ONNX Runtime's is all of the GPU
    for key, value in given.items():
        name = _TENSORRT_NAMES.get(key, key)
        subject = f"the tensorrt accelerator's parameter {quote(key)}"
        if key == "precision_mode":
            if value.upper() not in _PRECISIONS:
                raise BackendError(f"{subject} is {quote(value)}; choose from {listing(_PRECISIONS)}")
            options |= _PRECISIONS[value.upper()]
        elif not name.startswith("trt_"):
            known = ("precision_mode", *_TENSORRT_NAMES)
            fix = f"choose from {listing(known)} and ONNX Runtime's trt_ options{spelling_hint(key, known)}"
            raise BackendError(f"{subject} is unknown; {fix}")
        elif name.endswith("_enable") or name in _TENSORRT_SWITCHES:
            if value.lower() not in SWITCHES:
                raise BackendError(f"{subject} must be 1 or 0, got {quote(value)}")
            options[name] = str(SWITCHES[value.lower()])
        else:
            options[name] = value
    return options


def _preload_libraries(ort: Any, providers: Providers) -> None:
    """Loads the CUDA and TensorRT libraries, which NVIDIA's pip packages keep where the linker does not look."""
    if _CUDA in providers:
        ort.preload_dlls()
    if _TENSORRT in providers:
        with contextlib.suppress(ImportError, OSError):  # the system may have them
            importlib.import_module("tensorrt_libs")
