"""Measures Despina's handling of thread pools against the libraries' own, with and without competing processes."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from bench.clients.loads import VariedLoad
from bench.clients.protocols import GRPC
from bench.figures import Sample
from bench.models import INPUT_NAME, Array, BenchModel, Tensors
from bench.serving.process import serving
from bench.serving.servers import ServerSpec
from despina.core.system.machine import usable_cpus

_WIDTH, _DEPTH = 256, 50
_DEFAULTS = {"GOMP_SPINCOUNT": "300000", "OPENBLAS_THREAD_TIMEOUT": "28", "OPENBLAS_NUM_THREADS": str(usable_cpus())}
_SETTLE_SECONDS = 2  # a worker looks at its threads once a second
_SPARE_SECONDS = 30  # for a load's warm-up and checks
_SPIN = "import sys, time\nend = time.monotonic() + float(sys.argv[1])\nwhile time.monotonic() < end: pass"


@cache
def _weights() -> Array:
    return np.random.default_rng(0).standard_normal((_DEPTH, _WIDTH, _WIDTH), np.float32) / 32


def _forward(inputs: Tensors) -> Array:
    hidden = x = inputs[INPUT_NAME]
    for weights in _weights():
        hidden = np.tanh(x + np.einsum("ij,jk", hidden, weights))  # not by BLAS, whose threads would compete
    return hidden


LAYERS = BenchModel(
    "layers",
    "python",
    lambda random: {INPUT_NAME: random.standard_normal((1, _WIDTH), np.float32)},
    _forward,
    tolerance=1e-3,
    distinct_requests=500,
    write_weights=lambda folder: np.save(folder / "layers.npy", _weights()),
)
NUMPY_LAYERS = replace(LAYERS, name="numpy_layers")


def compare(
    server: ServerSpec, model: BenchModel, is_busy: bool, rounds: int, seconds: float
) -> tuple[list[Sample], list[Sample]]:
    """Returns each round's sample with Despina's defaults, and with the libraries' own."""
    samples: tuple[list[Sample], list[Sample]] = [], []
    load = VariedLoad(GRPC, clients=1)
    spinning = replace(server, environment={**server.environment, **_DEFAULTS})
    with serving(server, [model]) as ours, serving(spinning, [model]) as reference:
        sides = list(zip((ours, reference), samples, strict=True))
        for number in range(rounds):
            for running, taken in reversed(sides) if number % 2 else sides:
                with competing_processes(usable_cpus() if is_busy else 0, seconds + _SPARE_SECONDS):
                    load.run(running, model, _SETTLE_SECONDS)
                    taken.append(load.run(running, model, seconds))
    return samples


@contextmanager
def competing_processes(count: int, most_seconds: float) -> Iterator[None]:
    """Keeps `count` cores busy during the block. The processes end by themselves even if this one is killed."""
    with ExitStack() as stack:
        for _ in range(count):
            # A session each, as a worker has: Linux may share the cores out by session.
            process = subprocess.Popen([sys.executable, "-c", _SPIN, str(most_seconds)], start_new_session=True)
            stack.callback(stack.enter_context(process).kill)
        yield
