"""Real models on each framework: how they are served, what they are sent, and the same call with no server."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime

from bench.errors import BenchError
from bench.models import Array, ModelFolder

Inputs = dict[str, Array]
Forward = Callable[[Inputs], Array]

CONVERT_TIMEOUT_S = 900
# For each instance, and for the bare framework. It leaves a second core for the server's own process and the client.
THREADS = 1


@dataclass(frozen=True)
class Framework:
    """An ML framework: the backend that serves it, its model files, and how to load them with no server."""

    label: str
    backend: str
    package: str
    files: tuple[str, ...]
    thread_parameter: str
    load: Callable[[Path], Forward]
    more_config: str = ""


@dataclass(frozen=True, eq=False)
class FrameworkModel:
    """A real model on one framework, with its inputs and the parts of its config."""

    name: str
    label: str
    framework: Framework
    folder: Callable[[], Path]
    inputs: Callable[[int], Inputs]  # makes that many rows, no two alike
    declared_inputs: str
    output: str
    output_dims: list[int]
    batch_size: int

    def load_bare(self) -> Forward:
        return self.framework.load(self.folder() / self.framework.files[0])

    def as_model_folder(self, instances: int, batch_size: int) -> ModelFolder:
        """Returns the model as a server loads it, with a queue delay long enough for every batch to fill."""
        config = f"""
            backend: "{self.framework.backend}"
            max_batch_size: {batch_size}
            {self.declared_inputs}
            output {{ name: "{self.output}" data_type: TYPE_FP32 dims: {self.output_dims} }}
            dynamic_batching {{ max_queue_delay_microseconds: 10000000 }}
            instance_group {{ kind: KIND_CPU count: {instances} }}
            parameters {{ key: "{self.framework.thread_parameter}" value {{ string_value: "{THREADS * instances}" }} }}
            {self.framework.more_config}
        """

        def link_files(version_folder: Path) -> None:
            for file in self.framework.files:
                (version_folder / file).symlink_to(self.folder() / file)

        return ModelFolder(self.name, config=config, write_weights=link_files)


def load_onnx(file: Path) -> Forward:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _load_torchscript(file: Path) -> Forward:
    import torch  # takes seconds

    torch.set_num_threads(THREADS)
    module = torch.jit.load(file).eval()  # type: ignore[no-untyped-call, unused-ignore]

    def forward(inputs: Inputs) -> Array:
        with torch.inference_mode():
            return np.asarray(module(*map(torch.from_numpy, inputs.values())).numpy())

    return forward


def _load_openvino(file: Path) -> Forward:
    from despina.runtime.backends.openvino.backend import import_openvino

    properties = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = import_openvino().Core().compile_model(file, "CPU", properties).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)[0]


def _load_saved_model(folder: Path) -> Forward:
    from despina.runtime.backends.tensorflow.backend import import_tensorflow

    tf = import_tensorflow()
    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    tf.config.threading.set_inter_op_parallelism_threads(THREADS)
    model = tf.saved_model.load(str(folder))
    return lambda inputs: np.asarray(model.serve(*inputs.values()))


@cache
def _resnet_folder(script: str) -> Path:
    command = [sys.executable, str(Path(__file__).with_name(script))]
    try:
        return Path(subprocess.check_output(command, text=True, timeout=CONVERT_TIMEOUT_S).strip())
    except subprocess.SubprocessError as error:
        raise BenchError(f"ResNet could not be converted; `--only` selects rows that don't need it. {error}") from None


@cache
def minilm_folder() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).parent
    except OSError as error:
        raise BenchError(f"MiniLM could not be downloaded; `--only` selects rows that don't need it. {error}") from None


def _resnet_model(
    name: str,
    framework: Framework,
    input_name: str = "IMAGE",
    output: str = "PROBABILITIES",
    script: str = "convert_resnet.py",
) -> FrameworkModel:
    def images(rows: int) -> Inputs:
        # Blocks of colour: on noise, ResNet gives nearly the same answer for every image.
        blocks = np.random.default_rng(0).integers(0, 256, (rows, 4, 4, 3), np.uint8)
        return {input_name: blocks.repeat(56, axis=1).repeat(56, axis=2)}

    declared = f'input {{ name: "{input_name}" data_type: TYPE_UINT8 dims: [224, 224, 3] }}'
    folder = partial(_resnet_folder, script)
    return FrameworkModel(f"resnet-{name}", "ResNet-50", framework, folder, images, declared, output, [1000], 4)


def _minilm_model(name: str, framework: Framework) -> FrameworkModel:
    def sentences(rows: int) -> Inputs:
        tokens = np.random.default_rng(0).integers(1000, 30000, (rows, 128))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}

    declared = " ".join(f'input {{ name: "{each}" data_type: TYPE_INT64 dims: [-1] }}' for each in sentences(0))
    label, output = "MiniLM (128 tokens)", "last_hidden_state"
    return FrameworkModel(f"minilm-{name}", label, framework, minilm_folder, sentences, declared, output, [-1, 384], 8)


_ONNX = Framework("ONNX Runtime", "onnxruntime", "onnxruntime", ("model.onnx",), "intra_op_thread_count", load_onnx)
_PYTORCH = Framework("PyTorch", "pytorch", "torch", ("model.pt",), "INTRA_OP_THREAD_COUNT", _load_torchscript)
_OPENVINO = Framework(
    "OpenVINO", "openvino", "openvino", ("model.xml", "model.bin"), "INFERENCE_NUM_THREADS", _load_openvino
)
_TENSORFLOW = Framework(
    "TensorFlow",
    "tensorflow",
    "tensorflow",
    ("model.savedmodel",),
    "TF_NUM_INTRA_THREADS",
    _load_saved_model,
    f'parameters {{ key: "TF_NUM_INTER_THREADS" value {{ string_value: "{THREADS}" }} }}',
)

FRAMEWORK_MODELS = (
    _resnet_model("onnx", _ONNX),
    _resnet_model("pytorch", _PYTORCH, "INPUT__0", "OUTPUT__0"),
    _resnet_model("openvino", _OPENVINO),
    _resnet_model("tensorflow", _TENSORFLOW, output="output_0", script="export_keras_resnet.py"),
    _minilm_model("onnx", _ONNX),
)
