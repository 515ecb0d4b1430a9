"""Forwarded headers, repeated keys and the errors of loads, on Despina and the real Triton."""

import json

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.compat import harness
from tests.support.repositories import python_model
from tests.support.server import request

pytestmark = pytest.mark.timeout(300)

PORTS = 'input { name: "X" data_type: TYPE_STRING dims: 1 } output { name: "Y" data_type: TYPE_STRING dims: 1 }'
TELLS = """
class TritonPythonModel:
    def execute(self, requests):
        told = [np.array([each.parameters()], object) for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", each)]) for each in told]
"""
CHAIN = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "m" model_version: -1 input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }"""
INFER = {"inputs": [{"name": "X", "datatype": "BYTES", "shape": [1], "data": ["x"]}]}


@pytest.fixture(scope="module")
def clients(tmp_path_factory, serve_for_module):
    """Despina's, then Triton's."""
    root = tmp_path_factory.mktemp("repository")
    python_model(root, "m", PORTS, TELLS)
    python_model(root, "reloaded", PORTS, TELLS)
    (root / "chain" / "1").mkdir(parents=True)
    (root / "chain" / "config.pbtxt").write_text(f"{PORTS} {CHAIN}")
    flags = "--model-control-mode=explicit", "--load-model=chain", "--http-header-forward-pattern=^x-user|^auth"
    log_file = tmp_path_factory.mktemp("triton") / "log"
    with harness.both(serve_for_module, root, log_file, *flags, "--exit-timeout-secs=1") as clients:
        yield clients


def load(client, config):
    body = {"parameters": {"config": config}}
    return request(client.http_address, "POST", "/v2/repository/models/reloaded/load", body)


@pytest.mark.parametrize("model", ["m", "chain"])
def test_a_forwarded_header_has_tritons_name_and_the_lower_case_one(clients, model):
    headers = {"Authorization": "Bearer a", "X-USER-id": "ann", "x-user-role": "cook"}

    ours, theirs = (json.loads(each.post_infer(model, INFER, headers)["outputs"][0]["data"][0]) for each in clients)

    assert theirs == headers
    assert ours == theirs | {"authorization": "Bearer a", "x-user-id": "ann"}


@pytest.mark.parametrize(
    ("body", "ours", "theirs"),
    [
        (b'{"X": "a", "X": "b"}', 400, 400),
        (b'{"X": "a", "parameters": {"X": "b"}}', 400, 400),
        (b'{"X": "a", "p": 1, "parameters": {"p": 2}}', {"p": 2}, {"p": 2}),
        (b'{"X": "a", "parameters": {"p": 2}, "p": 1}', {"p": 1}, {"p": 1}),
        (b'{"X": "a", "p": 1, "p": 2}', 400, {"p": 1}),
    ],
)
def test_a_key_that_generate_gets_twice(clients, body, ours, theirs):
    replies = [client.http("POST", "/v2/models/m/generate", body) for client in clients]

    assert [reply if reply == 400 else json.loads(reply["Y"]) for reply in replies] == [ours, theirs]


@pytest.mark.parametrize("config", ["{", '{"nope": 1}', '{"max_batch_size": "many"}', '{"name": "other"}'])
def test_a_load_with_a_malformed_config_says_that_it_failed_to_load(clients, config):
    message = service_pb2.RepositoryModelLoadRequest(model_name="reloaded")
    message.parameters["config"].string_param = config
    for client in clients:
        assert load(client, config).error.startswith("failed to load 'reloaded'")
        with pytest.raises(grpc.RpcError, match="failed to load 'reloaded'"):
            client.stub.RepositoryModelLoad(message, timeout=30)


@pytest.mark.parametrize(("dims", "initial", "loads"), [([], [], True), ([0, 2], [0, 2], True), ([], [1], False)])
def test_which_dims_a_state_may_have(clients, dims, initial, loads):
    first = {"name": "first", "data_type": "TYPE_INT32", "dims": initial, "zero_data": True}
    state = {"input_name": "A", "output_name": "B", "data_type": "TYPE_INT32", "dims": dims, "initial_state": [first]}
    text = {"data_type": "TYPE_STRING", "dims": [1]}
    config = {"backend": "python", "input": [{"name": "X", **text}], "output": [{"name": "Y", **text}]}
    config["sequence_batching"] = {"state": [state]}

    assert [load(client, json.dumps(config)).status == 200 for client in clients] == [loads, loads]
