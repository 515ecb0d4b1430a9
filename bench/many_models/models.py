"""Models that each have weights of their own, so that an answer from the wrong one is a wrong answer."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from bench.models import INPUT_NAME, MLP, WORKLOADS, Array, BenchModel, Tensors, write_mlp

_TORCH_CONFIG = """backend: "pytorch"
max_batch_size: 32
input [{ name: "X" data_type: TYPE_FP32 dims: [16] }]
output [{ name: "Y" data_type: TYPE_FP32 dims: [16] }]
dynamic_batching {}
instance_group [{ kind: KIND_CPU count: 1 }]
"""
_TABLE_CONFIG = """backend: "python"
input [{{ name: "X" data_type: TYPE_FP32 dims: [1, 16] }}]
output [{{ name: "Y" data_type: TYPE_FP32 dims: [1, 16] }}, {{ name: "PID" data_type: TYPE_INT64 dims: [1] }}]
instance_group [{{ kind: KIND_CPU count: {instances} }}]
"""
_SHARE_WEIGHTS = 'parameters { key: "share_weights" value { string_value: "true" } }\n'


def onnx_models(count: int) -> list[BenchModel]:
    config = (WORKLOADS / MLP.name / "config.pbtxt").read_text()
    return [_mlp(number, "onnxruntime", config, write_mlp) for number in range(count)]


def torchscript_models(count: int) -> list[BenchModel]:
    return [_mlp(number, "pytorch", _TORCH_CONFIG, _write_torchscript) for number in range(count)]


def large_table(megabytes: float, instances: int) -> BenchModel:
    """Returns a Python model with that many MB of weights, which it shares if it has several instances."""

    def table() -> Array:
        return np.random.default_rng(0).standard_normal((16, int(megabytes * 1e6) // 64), np.float32)

    @cache
    def factors() -> Array:
        return np.asarray(table().max(axis=1))

    def write(version_folder: Path) -> None:
        shutil.copy(WORKLOADS / "large_table" / "1" / "model.py", version_folder)
        np.save(version_folder / "table.npy", table())

    config = _TABLE_CONFIG.format(instances=instances) + _SHARE_WEIGHTS * (instances > 1)
    return BenchModel(
        "large_table",
        "python",
        MLP.draw_inputs,
        lambda inputs: inputs[INPUT_NAME] * factors(),
        config=config,
        write_weights=write,
    )


def _mlp(number: int, backend: str, config: str, write: Callable[[Path, Array, Array], None]) -> BenchModel:
    random = np.random.default_rng(number)
    hidden, output = random.standard_normal((16, 256), np.float32), random.standard_normal((256, 16), np.float32)

    def compute(inputs: Tensors) -> Array:
        return np.asarray(np.maximum(inputs[INPUT_NAME] @ hidden, 0) @ output)

    return replace(
        MLP,
        name=f"mlp_{number}",
        backend=backend,
        compute=compute,
        distinct_requests=10_000,
        config=config,
        write_weights=lambda version_folder: write(version_folder, hidden, output),
    )


def _write_torchscript(version_folder: Path, hidden: Array, output: Array) -> None:
    import torch  # not at the top, since it takes seconds and only one row needs it

    first, second = torch.nn.Linear(16, 256, bias=False), torch.nn.Linear(256, 16, bias=False)
    first.weight.data, second.weight.data = torch.tensor(hidden.T.copy()), torch.tensor(output.T.copy())
    module = torch.nn.Sequential(first, torch.nn.ReLU(), second).eval()
    torch.jit.save(torch.jit.script(module), version_folder / "model.pt")
