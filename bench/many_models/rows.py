"""The `many-models` rows, with their sizes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from bench.many_models import loaded, on_demand
from bench.many_models.findings import Finding, RowFindings
from bench.serving.servers import ServerSpec

ONNX_MODELS = 200


@dataclass(frozen=True)
class ManyModelsRow:
    """A job that only Despina runs, and that gives several figures."""

    name: str
    label: str
    measure: Callable[[ServerSpec, int, float], list[Finding]]  # also takes --rounds and --seconds

    def run(self, server: ServerSpec, rounds: int, seconds: float) -> RowFindings:
        print(f"{self.name}: {self.label}", file=sys.stderr)
        return RowFindings(self.label, self.measure(server, rounds, seconds))


ONNX_AT_REST = ManyModelsRow(
    "many-models-onnx", f"{ONNX_MODELS} small ONNX models", lambda server, *_: loaded.onnx_at_rest(server, ONNX_MODELS)
)
MANY_MODELS_ROWS = (
    ONNX_AT_REST,
    ManyModelsRow(
        "many-models-torchscript",
        "10 small TorchScript models",
        lambda server, *_: loaded.torchscript_memory(server, 10),
    ),
    ManyModelsRow(
        "many-models-shared",
        "4 instances of a 200 MB Python model with `share_weights`",
        lambda server, *_: loaded.shared_weights_memory(server, megabytes=200, instances=4),
    ),
    ManyModelsRow(
        "many-models-first",
        "The first request to a small ONNX model that is not loaded",
        lambda server, *_: on_demand.first_request(server, 21),
    ),
    ManyModelsRow(
        "many-models-zipf",
        "1,000 models on demand, room for 100, 1,500 Zipf requests",
        lambda server, *_: on_demand.zipf_traffic(server, count=1000, room=100, requests=1500, rate=50),
    ),
    ManyModelsRow(
        "many-models-spread",
        "Traffic spread evenly over 200 loaded models, and over 20",
        lambda server, rounds, seconds: loaded.spread_cpu(server, 200, 20, rounds, seconds),
    ),
)
