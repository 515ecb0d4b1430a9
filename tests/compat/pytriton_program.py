"""Binds two functions to a running server, until its standard input closes. It runs in the Triton peer's Python."""

import sys

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import RemoteTriton


@batch
def double(X):
    return {"Y": X * 2}


@batch
def count(X):
    for step in range(3):
        yield {"Y": X + step}


url, workspace = sys.argv[1:]
tensors = {
    "inputs": [Tensor(name="X", dtype=np.float32, shape=(-1,))],
    "outputs": [Tensor(name="Y", dtype=np.float32, shape=(-1,))],
}
with RemoteTriton(url, workspace) as triton:
    triton.bind("double", double, **tensors, config=ModelConfig(max_batch_size=8))
    triton.bind("count", count, **tensors, config=ModelConfig(max_batch_size=8, decoupled=True))
    print("bound", flush=True)
    sys.stdin.read()
