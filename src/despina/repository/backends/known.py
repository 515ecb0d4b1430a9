"""What the server knows about each backend without importing it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from despina.runtime.backends import COMPILED, ENTRY_POINTS, PLUG_IN

PYTHON = "python"
ONNX = "onnxruntime"
PYTORCH = "pytorch"
OPENVINO = "openvino"
FIL = "fil"
LLM = "llm"
TENSORRT = "tensorrt"
TENSORFLOW = "tensorflow"

SAVED_MODEL, GRAPH_DEF = "tensorflow_savedmodel", "tensorflow_graphdef"

FOREST_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}

# The config parameter that sizes each backend's thread pool. Of several spellings, the first wins.
THREAD_PARAMETERS = {
    ONNX: ("intra_op_thread_count",),
    PYTORCH: ("INTRA_OP_THREAD_COUNT", "NUM_THREADS"),
    OPENVINO: ("INFERENCE_NUM_THREADS",),
    TENSORFLOW: ("TF_NUM_INTRA_THREADS",),
    FIL: ("cpu_nthread",),
}

_BUILT_IN = "despina.runtime.backends"


@dataclass(frozen=True)
class KnownBackend:
    """A backend's entry point, default file names and devices."""

    implementation: str  # "python", python:MODULE, MODULE:CLASS, PLUG_IN or COMPILED
    files: tuple[str, ...] = ()  # the first that is there is the model's; with none, the version's folder is
    platforms: tuple[str, ...] = ()  # for each of `files`
    file_noun: str = "the model's file"
    cpu_instances: int = 1
    runs_on_cpu: bool = True
    runs_on_gpu: bool = True
    moves_to_cpu: bool = False  # Triton runs its KIND_GPU instances, so they load here too, on the CPU
    # If the installed build of its framework cannot use a GPU: what to do about that. Otherwise empty.
    why_no_gpu: Callable[[], str] = lambda: ""

    @property
    def is_python(self) -> bool:
        """Whether its models are written against `pb_utils`."""
        return self.implementation.partition(":")[0] == PYTHON

    @property
    def completes_config(self) -> bool:
        """Whether the model's or the backend's own code completes the config, rather than a description of a file."""
        return self.is_python or self.implementation == COMPILED


def _gpu_build_check(package: str, pattern: str, fix: str) -> Callable[[], str]:
    """Makes a `why_no_gpu` that returns `fix` if the installed `package` has no file that matches `pattern`."""

    def obstacle() -> str:
        spec = importlib.util.find_spec(package)
        # A package that is missing altogether is the worker's to report.
        return fix if spec and spec.origin and not any(Path(spec.origin).parent.glob(pattern)) else ""

    return obstacle


_WHY_NO_ONNX_GPU = _gpu_build_check(ONNX, "capi/*providers_cuda*", "install onnxruntime-gpu in place of onnxruntime")
_WHY_NO_TORCH_GPU = _gpu_build_check("torch", "lib/*torch_cuda*", "install a CUDA build of PyTorch")


def _why_no_tensorflow_gpu() -> str:
    spec = importlib.util.find_spec(TENSORFLOW)
    records = Path(spec.origin).parent.glob("python/platform/build_info.py") if spec and spec.origin else ()
    is_cpu_build = any("'is_cuda_build', False" in record.read_text() for record in records)
    return "install tensorflow[and-cuda] in place of this build" if is_cpu_build else ""


BUILT_IN = {
    ONNX: KnownBackend(
        f"{_BUILT_IN}.onnx.backend:OnnxBackend",
        ("model.onnx",),
        ("onnxruntime_onnx",),
        "the ONNX file",
        cpu_instances=2,
        why_no_gpu=_WHY_NO_ONNX_GPU,
    ),
    PYTHON: KnownBackend(PYTHON, ("model.py",)),
    PYTORCH: KnownBackend(
        f"{_BUILT_IN}.pytorch.backend:PyTorchBackend",
        ("model.pt", "model.pt2"),
        ("pytorch_libtorch", "torch_aoti"),
        "the PyTorch file",
        why_no_gpu=_WHY_NO_TORCH_GPU,
    ),
    LLM: KnownBackend(
        f"{PYTHON}:{_BUILT_IN}.hub.model", ("model.yaml", "model.yml", "model.json"), why_no_gpu=_WHY_NO_TORCH_GPU
    ),
    OPENVINO: KnownBackend(
        f"{_BUILT_IN}.openvino.backend:OpenVinoBackend",
        ("model.xml",),
        file_noun="the OpenVINO model",
        runs_on_gpu=False,
    ),
    TENSORFLOW: KnownBackend(
        f"{_BUILT_IN}.tensorflow.backend:TensorFlowBackend",
        ("model.savedmodel", "model.graphdef", "saved_model.pb"),  # the last is TensorFlow Serving's layout
        (SAVED_MODEL, GRAPH_DEF),
        "the TensorFlow model",
        cpu_instances=2,
        why_no_gpu=_why_no_tensorflow_gpu,
    ),
    FIL: KnownBackend(
        f"{_BUILT_IN}.forest.backend:ForestBackend",
        ("xgboost.model",),
        file_noun="the forest",
        runs_on_gpu=False,
        moves_to_cpu=True,
    ),
    TENSORRT: KnownBackend(
        f"{_BUILT_IN}.tensorrt.backend:TensorRtBackend",
        ("model.plan",),
        ("tensorrt_plan",),
        "the plan",
        runs_on_cpu=False,
    ),
}


# The worker looks it up, since only the model's own environment may have it.
ANY_PLUG_IN = KnownBackend(PLUG_IN)
ANY_COMPILED = KnownBackend(COMPILED)


def is_compiled(runtime: str) -> bool:
    """Returns whether a resolved config's `runtime` is a compiled backend's library."""
    return bool(runtime) and not runtime.endswith(".py")


def is_python_based(backend: str, runtime: str) -> bool:
    """Returns whether a config's `runtime` is a Python-based backend's file, and not a PyTorch model in Python."""
    return runtime.endswith(".py") and backend != PYTORCH


def known_backend(name: str) -> KnownBackend | None:
    """Returns the built-in or installed backend of that name, if there is one."""
    return BUILT_IN.get(name) or (ANY_PLUG_IN if name in installed_backends() else None)


def installed_backends() -> list[str]:
    """Returns the names of the backends that other packages provide, including any installed while the server runs."""
    from importlib.metadata import entry_points  # slow, and most servers never need it

    return sorted(entry_points(group=ENTRY_POINTS).names)
