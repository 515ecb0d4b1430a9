"""The models under load: their files, the input they are sent, and the answer they owe."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from bench.errors import BenchError

Array = NDArray[Any]

WORKLOADS = Path(__file__).parent / "workloads"
INPUT_NAME = "X"
OUTPUT_NAME = "Y"
WORKER_GROUP = 'parameters { key: "worker_group" value { string_value: "bench" } }\n'


@dataclass(frozen=True, eq=False)
class ModelFolder:
    name: str
    write_weights: Callable[[Path], None] | None = field(default=None, kw_only=True)
    config: str = field(default="", kw_only=True)
    """For a model that has no folder among the workloads."""


@dataclass(frozen=True, eq=False)
class Model(ModelFolder):
    backend: str
    input: Array
    expected: Array
    tolerance: float = 0.0

    def check_answer(self, answer: Array | None) -> None:
        expected = self.expected
        if (
            answer is None
            or (answer.dtype, answer.shape) != (expected.dtype, expected.shape)
            or not self._has_expected_values(answer)
        ):
            raise BenchError(f"wrong answer from {self.name}: expected {expected!r}, got {answer!r}")

    def _has_expected_values(self, answer: Array) -> bool:
        if self.tolerance:
            return np.allclose(answer, self.expected, rtol=0, atol=self.tolerance)
        return np.array_equal(answer, self.expected)


def lay_out_repository(models: Iterable[ModelFolder], repository: Path, worker_group: bool) -> None:
    for model in models:
        if model.config:
            (repository / model.name).mkdir(parents=True)
            (repository / model.name / "config.pbtxt").write_text(model.config)
        else:
            shutil.copytree(WORKLOADS / model.name, repository / model.name)
        version_folder = repository / model.name / "1"
        version_folder.mkdir(exist_ok=True)
        if model.write_weights:
            model.write_weights(version_folder)
        if worker_group:
            config = repository / model.name / "config.pbtxt"
            config.write_text(config.read_text() + WORKER_GROUP)


_random = np.random.default_rng(0)
_hidden_weights = _random.standard_normal((16, 256), np.float32)
_output_weights = _random.standard_normal((256, 16), np.float32)
_floats = _random.standard_normal((1, 16), np.float32)
_pixels = _random.integers(0, 256, (3, 512, 512), np.uint8)
_many_floats = _random.standard_normal((1, 1024), np.float32)


def _write_mlp(version_folder: Path) -> None:
    nodes = [
        helper.make_node("MatMul", [INPUT_NAME, "w1"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["activated"]),
        helper.make_node("MatMul", ["activated", "w2"], [OUTPUT_NAME]),
    ]
    graph = helper.make_graph(
        nodes,
        "mlp",
        inputs=[helper.make_tensor_value_info(INPUT_NAME, onnx.TensorProto.FLOAT, ["batch", 16])],
        outputs=[helper.make_tensor_value_info(OUTPUT_NAME, onnx.TensorProto.FLOAT, ["batch", 16])],
        initializer=[numpy_helper.from_array(_hidden_weights, "w1"), numpy_helper.from_array(_output_weights, "w2")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, version_folder / "model.onnx")


TINY = Model("tiny", "python", _floats, expected=_floats * 2)
WIDE = Model("wide", "python", _many_floats, expected=_many_floats * 2)
IMAGE = Model("image", "python", _pixels, expected=_pixels.ravel()[-16:])
SLOW = Model("slow", "python", _pixels, expected=_pixels.ravel()[-16:])
HOPS = Model("hops", "python", _floats, expected=_floats * np.float32(2**20))
CHAIN = Model("chain", "ensemble", _floats, expected=_floats * 2**3)
TOKENS = Model("tokens", "python", np.array([256], np.int32), expected=np.array([f"token {i}" for i in range(256)]))
MLP = Model(
    "mlp",
    "onnxruntime",
    _floats,
    expected=np.maximum(_floats @ _hidden_weights, 0) @ _output_weights,
    tolerance=1e-3,
    write_weights=_write_mlp,
)
