"""The models under load: their files, the inputs they are sent, and the answers that are expected."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.errors import BenchError

Array = NDArray[Any]
Tensors = Mapping[str, Array]
DrawInputs = Callable[[np.random.Generator], Tensors]

WORKLOADS = Path(__file__).parent / "workloads"
INPUT_NAME = "X"
OUTPUT_NAME = "Y"
WORKER_GROUP = 'parameters { key: "worker_group" value { string_value: "bench" } }\n'


@dataclass(frozen=True, eq=False)
class ModelFolder:
    """What `lay_out_repository` needs to write one model of a repository."""

    name: str
    write_weights: Callable[[Path], None] | None = field(default=None, kw_only=True)
    config: str = field(default="", kw_only=True)  # only for a model that has no folder among the workloads
    load_timeout_s: int = field(default=3, kw_only=True)  # what it adds to the time that a server may take to start


@dataclass(frozen=True, eq=False)
class BenchModel(ModelFolder):
    """A model folder, with a way to make inputs for it and to check its answers."""

    backend: str
    draw_inputs: DrawInputs
    compute: Callable[[Tensors], Array]  # the expected output for some inputs
    output_name: str = OUTPUT_NAME
    tolerance: float = 0.0
    distinct_requests: int = 50_000  # prepared for a load, which then starts over; fewer where they are long

    @cached_property
    def example(self) -> Tensors:
        """The inputs for whatever sends only one request, or the same one each time."""
        return self.draw_inputs(np.random.default_rng(0))

    @property
    def input(self) -> Array:
        """The example's only tensor."""
        (array,) = self.example.values()
        return array

    @cached_property
    def expected(self) -> Array:
        return self.compute(self.example)

    def check_answer(self, answer: Array | None, inputs: Tensors | None = None) -> None:
        """Raises BenchError unless `answer` is the output for `inputs`, which are by default the example."""
        expected = self.expected if inputs is None else self.compute(inputs)
        if (
            answer is None
            or (answer.dtype, answer.shape) != (expected.dtype, expected.shape)
            or not self._are_equal(answer, expected)
        ):
            raise BenchError(f"wrong answer from {self.name}: expected {expected!r}, got {answer!r}")

    def _are_equal(self, answer: Array, expected: Array) -> bool:
        if self.tolerance:
            return np.allclose(answer, expected, rtol=0, atol=self.tolerance)
        return np.array_equal(answer, expected)


def lay_out_repository(models: Iterable[ModelFolder], repository: Path, worker_group: bool) -> None:
    """Writes the models into `repository`, all in one worker group if `worker_group` is set."""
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
_WORDS = "the a quick model serves every request within its deadline and nothing is lost".split()  # noqa: SIM905


def _random_floats(count: int) -> DrawInputs:
    return lambda random: {INPUT_NAME: random.standard_normal((1, count), np.float32)}


def _random_pixels(random: np.random.Generator) -> Tensors:
    return {INPUT_NAME: random.integers(0, 256, (3, 512, 512), np.uint8)}


def _random_sentence(random: np.random.Generator) -> Tensors:
    words = random.integers(len(_WORDS), size=random.integers(3, 60)).tolist()
    return {"TEXT": np.array([[" ".join(_WORDS[index] for index in words)]], object)}


def _random_features(random: np.random.Generator) -> Tensors:
    rows = int(random.integers(1, 33))
    columns = {f"F{index}": random.random((rows, 4), np.float32) for index in range(7)}
    return {**columns, "ID": random.integers(0, 10**9, (rows, 1))}


def _random_token_ids(random: np.random.Generator) -> Tensors:
    return {"IDS": random.integers(0, 50_000, (1, random.integers(1, 513)))}


def _multiply_by(factor: int) -> Callable[[Tensors], Array]:
    return lambda inputs: inputs[INPUT_NAME] * np.float32(factor)


def _last_bytes(inputs: Tensors) -> Array:
    return inputs[INPUT_NAME].ravel()[-16:]


def _word_lengths(inputs: Tensors) -> Array:
    return np.array([[len(word) for word in inputs["TEXT"].item().split()]], np.int64)


def _scores(inputs: Tensors) -> Array:
    scores: Array = inputs["F0"][:, :1] + inputs["F6"][:, :1]
    return scores


def _token_texts(inputs: Tensors) -> Array:
    return np.array([f"token {index}" for index in range(inputs["count"].item())])


def write_mlp(version_folder: Path, hidden: Array = _hidden_weights, output: Array = _output_weights) -> None:
    import onnx  # not at the top, since the GPU benchmark runs without it
    from onnx import helper, numpy_helper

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
        initializer=[numpy_helper.from_array(hidden, "w1"), numpy_helper.from_array(output, "w2")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, version_folder / "model.onnx")


TINY = BenchModel("tiny", "python", _random_floats(16), _multiply_by(2))
WIDE = BenchModel("wide", "python", _random_floats(1024), _multiply_by(2), distinct_requests=10_000)
TEXT = BenchModel("text", "python", _random_sentence, _word_lengths, "IDS")
FEATURES = BenchModel("features", "python", _random_features, _scores, "SCORE", distinct_requests=20_000)
TOKEN_IDS = BenchModel(
    "token_ids",
    "python",
    _random_token_ids,
    lambda inputs: inputs["IDS"].sum(1, keepdims=True),
    "SUM",
    distinct_requests=20_000,
)
IMAGE = BenchModel("image", "python", _random_pixels, _last_bytes)
SLOW = BenchModel("slow", "python", _random_pixels, _last_bytes)
UNEVEN = BenchModel("uneven", "python", lambda _: {"X": np.array([[0.04]], np.float32)}, lambda inputs: inputs["X"])
CHAIN = BenchModel("chain", "ensemble", _random_floats(16), _multiply_by(2**3))
# These two are too slow to use up more distinct requests in one load.
HOPS = BenchModel("hops", "python", _random_floats(16), _multiply_by(2**20), distinct_requests=20_000)
TOKENS = BenchModel(
    "tokens",
    "python",
    lambda _: {"count": np.array([256], np.int32)},
    _token_texts,
    "text_output",
    distinct_requests=20_000,
)
MLP = BenchModel(
    "mlp",
    "onnxruntime",
    _random_floats(16),
    lambda inputs: np.maximum(inputs[INPUT_NAME] @ _hidden_weights, 0) @ _output_weights,
    tolerance=1e-3,
    write_weights=write_mlp,
)
