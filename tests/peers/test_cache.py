"""The response cache answers and counts as Triton's does."""

import contextlib

from tests.bls.models import FLOATS
from tests.peers import harness
from tests.support.models import python_model

FLAG = "--cache-config=local,size=1048576"
SOURCE = """
class TritonPythonModel:
    runs = 0

    def execute(self, requests):
        self.runs += 1
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([self.runs]))])]
"""


def observe(client):
    bodies = [{"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [x]}]} for x in (1, 2, 1, 1, 3)]
    answers = [client.post_infer("m", body) for body in bodies]
    (statistics,) = client.get("/v2/models/m/stats")["model_stats"]
    counts = {name: statistics["inference_stats"][name]["count"] for name in ("success", "cache_hit", "cache_miss")}
    return answers, counts, statistics["execution_count"], client.get("/v2/models/m/config")


def test_same_hits_and_misses(serve, tmp_path):
    repository = tmp_path / "models"
    python_model(repository, "m", FLOATS + "response_cache { enable: true }", SOURCE)
    server = serve(repository, FLAG)
    with contextlib.closing(harness.Client(server.http_address, server.grpc_address, server.metrics_address)) as client:
        ours = observe(client)
    assert [answer["outputs"][0]["data"] for answer in ours[0]] == [[1], [2], [1], [1], [3]]
    with (
        harness.triton(repository, tmp_path / "log", FLAG) as addresses,
        contextlib.closing(harness.Client(*addresses)) as client,
    ):
        assert ours == observe(client)
