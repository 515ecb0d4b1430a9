"""Measures what padding, splitting and concurrent batches gain, with two setups of one model in turn."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.clients.loadgen import LoadGenerator
from bench.clients.loads import WARM_UP_S, expecting_successes
from bench.clients.protocols import GRPC
from bench.clients.traffic import VariedTraffic
from bench.errors import BenchError
from bench.figures import Figure, Sample
from bench.frameworks.models import Forward, load_onnx, minilm_folder
from bench.models import TINY, WORKLOADS, Array, BenchModel, Tensors
from bench.serving.process import RunningServer, serving
from bench.serving.servers import ServerSpec

CLIENTS = 32
SPLIT_ROWS, PART_ROWS, SPLIT_TOKENS = 32, 8, 16  # an even number of parts, so that two instances get equal work
TOLERANCE = 1e-4
PADDING_BURSTS = 5

_CLS, _SEP = 101, 102  # the tokens that start and end a query
_MINILM_CONFIG = """backend: "onnxruntime"
max_batch_size: {max_batch_size}
input [
  {{ name: "input_ids" data_type: TYPE_INT64 dims: [-1] }},
  {{ name: "attention_mask" data_type: TYPE_INT64 dims: [-1] }},
  {{ name: "token_type_ids" data_type: TYPE_INT64 dims: [-1] }}
]
output [{{ name: "last_hidden_state" data_type: TYPE_FP32 dims: [-1, 384] }}]
dynamic_batching {{}}
instance_group [{{ kind: KIND_CPU count: {instances} }}]
"""


@dataclass(frozen=True)
class SetupPair:
    """Two setups of one model, which get the same gRPC requests in turn on one server."""

    subject: BenchModel
    reference: BenchModel
    clients: int
    figure: Figure = Figure.THROUGHPUT
    check_subject: Callable[[RunningServer, BenchModel], None] | None = None  # runs once, before the turns

    def compare(self, server: ServerSpec, rounds: int, seconds: float) -> tuple[list[Sample], list[Sample]]:
        """Returns each round's sample of the subject, and of the reference, on a server of their own."""
        with serving(server, [self.subject, self.reference]) as running:
            return self.take_turns(running, rounds, seconds)

    def take_turns(self, server: RunningServer, rounds: int, seconds: float) -> tuple[list[Sample], list[Sample]]:
        if self.check_subject:
            self.check_subject(server, self.subject)
        samples: tuple[list[Sample], list[Sample]] = [], []
        generators = [_generator(server, model, self.clients) for model in (self.subject, self.reference)]
        sides = list(zip((self.subject, self.reference), generators, samples, strict=True))
        for number in range(rounds):
            for model, generator, taken in reversed(sides) if number % 2 else sides:
                taken.append(self._measure(server, model, generator, seconds))
        return samples

    def _measure(self, server: RunningServer, model: BenchModel, generator: LoadGenerator, seconds: float) -> Sample:
        generator.probe()
        generator.send_for(WARM_UP_S)
        with expecting_successes(server, model) as expected:
            before = _work_done(server, model)
            run = generator.send_for(seconds)
            expected.count = run.answers
        after = _work_done(server, model)
        generator.probe()
        return {
            self.figure: run.rate if self.figure is Figure.THROUGHPUT else 1e3 * self.clients / run.rate,
            Figure.BATCH_SIZE: (after.rows - before.rows) / (after.batches - before.batches),
        }


def padding(shortest: int, longest: int) -> SetupPair:
    """Returns MiniLM with and without `pad_inputs`, for queries of `shortest` to `longest` tokens."""
    config = _MINILM_CONFIG.format(max_batch_size=32, instances=1)
    plain = _minilm("minilm", config, 1, range(shortest, longest + 1), distinct_requests=5_000)
    parameter = _parameter("pad_inputs", "input_ids:0,attention_mask:0,token_type_ids:0")
    padded = replace(plain, name="minilm_padded", config=config + parameter)
    return SetupPair(padded, plain, CLIENTS, check_subject=check_padded_answers)


def splitting() -> SetupPair:
    """Returns MiniLM with `split_batches` on two instances and on one. Each instance computes on one thread."""

    def on(instances: int) -> BenchModel:
        config = _MINILM_CONFIG.format(max_batch_size=PART_ROWS, instances=instances)
        config += _parameter("split_batches", "true") + _parameter("intra_op_thread_count", "1")
        lengths = range(SPLIT_TOKENS, SPLIT_TOKENS + 1)
        return _minilm(f"minilm_on_{instances}", config, SPLIT_ROWS, lengths, distinct_requests=500)

    return SetupPair(on(2), on(1), 1, Figure.TIME_PER_REQUEST)


def concurrent_batches() -> SetupPair:
    """Returns `wrapper` with a concurrent batch for each client, and without the parameter."""
    plain, folder = replace(TINY, name="wrapper", distinct_requests=10_000), WORKLOADS / "wrapper"

    def copy_code(version_folder: Path) -> None:
        shutil.copy(folder / "1" / "model.py", version_folder)

    config = (folder / "config.pbtxt").read_text() + _parameter("max_concurrent_batches", str(CLIENTS))
    return SetupPair(replace(plain, name="wrapper_concurrent", config=config, write_weights=copy_code), plain, CLIENTS)


def check_padded_answers(server: RunningServer, model: BenchModel) -> None:
    """Checks every answer of bursts of queries, until one burst is known to have been padded."""
    traffic, generator = VariedTraffic(model, GRPC), _generator(server, model, CLIENTS)
    for first in range(0, PADDING_BURSTS * CLIENTS, CLIENTS):
        with expecting_successes(server, model, CLIENTS):
            before = _work_done(server, model)
            generator.probe()
        lengths = {traffic.request(number).inputs["input_ids"].shape[1] for number in range(first, first + CLIENTS)}
        # With fewer batches than lengths, some batch had several lengths.
        if _work_done(server, model).batches - before.batches < len(lengths):
            return
    raise BenchError(f"{model.name} shows no padding: each burst of queries ran in at least a batch for each length")


class _Work(NamedTuple):
    rows: int
    batches: int


def _work_done(server: RunningServer, model: BenchModel) -> _Work:
    (statistics,) = server.get_json(f"/v2/models/{model.name}/stats")["model_stats"]
    return _Work(int(statistics["inference_count"]), int(statistics["execution_count"]))


def _generator(server: RunningServer, model: BenchModel, clients: int) -> LoadGenerator:
    return LoadGenerator(VariedTraffic(model, GRPC), server.grpc_port, clients)


def _parameter(key: str, value: str) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def _minilm(name: str, config: str, rows: int, lengths: range, distinct_requests: int) -> BenchModel:
    def queries(random: np.random.Generator) -> Tensors:
        tokens = random.integers(1000, 30000, (rows, random.integers(lengths.start, lengths.stop)))
        tokens[:, 0], tokens[:, -1] = _CLS, _SEP
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}

    return BenchModel(
        name,
        "onnxruntime",
        queries,
        _bare_vectors,
        "last_hidden_state",
        TOLERANCE,
        distinct_requests,
        config=config,
        write_weights=_link_minilm,
    )


def _link_minilm(version_folder: Path) -> None:
    (version_folder / "model.onnx").symlink_to(minilm_folder() / "model.onnx")


def _bare_vectors(inputs: Tensors) -> Array:
    """Returns ONNX Runtime's own answer to one request, which is neither padded nor split."""
    return _bare_minilm()(dict(inputs))


@cache
def _bare_minilm() -> Forward:
    return load_onnx(minilm_folder() / "model.onnx")
