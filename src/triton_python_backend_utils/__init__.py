"""The utilities that a model.py imports. They need no server, so a model can be unit-tested with them."""

import json
import struct
import sys as _sys

import numpy as np

if "c_python_backend_utils" in _sys.builtin_module_names:
    # This is Triton's own stub, which needs the module of this name in its folder. It puts that last on the path.
    from importlib import machinery as _machinery
    from importlib import util as _util

    _specs = (_machinery.PathFinder.find_spec(__name__, [folder]) for folder in reversed(_sys.path))
    _spec = next(spec for spec in _specs if spec and spec.loader and spec.origin != __file__)
    assert _spec.loader
    _sys.modules[__name__] = _util.module_from_spec(_spec)
    _spec.loader.exec_module(_sys.modules[__name__])
else:
    from despina.core import requests as _requests
    from despina.runtime.pb_utils import memory as _memory
    from despina.runtime.pb_utils import request as _request
    from despina.runtime.pb_utils.context import get_model_dir, is_model_ready, load_model, unload_model
    from despina.runtime.pb_utils.conversions import (
        TRITON_STRING_TO_NUMPY,
        deserialize_bytes_tensor,
        numpy_to_triton_type,
        serialize_byte_tensor,
        triton_string_to_numpy,
        triton_to_numpy_type,
    )
    from despina.runtime.pb_utils.errors import TritonError, TritonModelException
    from despina.runtime.pb_utils.logger import Logger
    from despina.runtime.pb_utils.memory import PreferredMemory
    from despina.runtime.pb_utils.metrics import MetricFamily
    from despina.runtime.pb_utils.model_config import (
        ModelConfig,
        get_input_config_by_name,
        get_output_config_by_name,
        using_decoupled_model_transaction_policy,
    )
    from despina.runtime.pb_utils.request import InferenceRequest, get_input_tensor_by_name
    from despina.runtime.pb_utils.response import InferenceResponse, get_output_tensor_by_name
    from despina.runtime.pb_utils.streams import InferenceResponseSender, ResponseIterator
    from despina.runtime.pb_utils.tensor import Tensor

    TRITONSERVER_MEMORY_CPU = _memory.MemoryType.TRITONSERVER_MEMORY_CPU
    TRITONSERVER_MEMORY_GPU = _memory.MemoryType.TRITONSERVER_MEMORY_GPU
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = _requests.SEQUENCE_START
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = _requests.SEQUENCE_END
    TRITONSERVER_REQUEST_RELEASE_ALL = 1
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = _request.RELEASE_RESCHEDULE
    TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

__all__ = [
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "Logger",
    "MetricFamily",
    "ModelConfig",
    "PreferredMemory",
    "ResponseIterator",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "deserialize_bytes_tensor",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "is_model_ready",
    "json",
    "load_model",
    "np",
    "numpy_to_triton_type",
    "serialize_byte_tensor",
    "struct",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
    "unload_model",
    "using_decoupled_model_transaction_policy",
]
