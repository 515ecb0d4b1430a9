"""Models that note each of their loads, and the questions that the tests ask about them."""

import re

from tests.support.repositories import python_model

MIB = 2**20
ON_DEMAND = "--model-control-mode=on-demand"
TENSORS = """
input { name: "X" data_type: TYPE_INT32 dims: [1] }
output { name: "Y" data_type: TYPE_INT32 dims: [1] }
"""
_SOURCE = """
from pathlib import Path

HERE = Path(__file__).parent.parent


def call(name, x):
    response = pb_utils.InferenceRequest(model_name=name, requested_output_names=["Y"], inputs=[x]).exec()
    if response.has_error():
        raise RuntimeError(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, "Y").as_numpy()


class TritonPythonModel:
    def initialize(self, args):
        with open(HERE / "loads", "a") as loads:
            loads.write(".")
        while (HERE / ".stuck").exists():
            time.sleep(0.01)
        self.total = 0
        {initialize}

    def execute(self, requests):
        return [self.answer(request, request.inputs()[0]) for request in requests]

    def answer(self, request, x):
        {answer}
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.asarray(y, np.int32).reshape(1))])
"""


def lazy_model(repository, name, config="", initialize="pass", answer="y = x.as_numpy() + 1", version=1):
    source = _SOURCE.format(initialize=initialize, answer=answer)
    return python_model(repository, name, TENSORS + config, source, version)


def ensemble(repository, name, first, second):
    (repository / name / "1").mkdir(parents=True)
    steps = ", ".join(
        f'{{ model_name: "{model}" model_version: -1 input_map {{ key: "X" value: "{source}" }}'
        f' output_map {{ key: "Y" value: "{target}" }} }}'
        for model, source, target in [(first, "X", "between"), (second, "between", "Y")]
    )
    config = f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ step [{steps}] }}'
    (repository / name / "config.pbtxt").write_text(config)


def loads_of(folder):
    return len((folder / "loads").read_text()) if (folder / "loads").exists() else 0


def ask(server, name, x=1, **members):
    return server.infer(name, ("X", "INT32", [1], [x]), **members)


def loaded(server):
    return {row["name"] for row in server.post("/v2/repository/index", {"ready": True}).json()}


def metric(server, name, label=""):
    return sum(map(float, re.findall(rf"^{name}\b\S*{label}\S* (\S+)$", server.metrics(), re.MULTILINE)))
