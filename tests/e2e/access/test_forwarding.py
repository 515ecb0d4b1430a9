"""Only a header sets a parameter that a forward pattern matches, on every way in."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

import despina
from tests.e2e.access.platform_ports import serve_with_platform_ports
from tests.e2e.lifecycle.marked_models import chain, ports, tagged
from tests.support.repositories import python_model
from tests.support.server import request

PATTERN = "X-User.*"
OWN = {"x-user-id": "eve", "X-USER-ROLE": "admin", "max_users": 3}
REDIRECT = {"X-Vertex-Ai-Triton-Redirect": "v2/models/m/infer"}
TEXTS = ports("text_input", "text_output")
TELLS = """
class TritonPythonModel:
    def execute(self, requests):
        told = [np.array([each.parameters()], object) for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("text_output", each)]) for each in told]
"""
CALLS = (
    'pb_utils.InferenceRequest(model_name="m", inputs=request.inputs(), parameters={"x-user-id": "model"})'
    ".exec().output_tensors()[0].as_numpy()[0]"
)
RELAYS = CALLS.replace('{"x-user-id": "model"}', "json.loads(request.parameters())")
INFER = {"inputs": [{"name": "X", "datatype": "BYTES", "shape": [1], "data": ["x"]}], "parameters": OWN}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    tagged(repository, "m", "", "response_cache { enable: true }", expression="request.parameters()")
    tagged(repository, "caller", "", expression=CALLS)
    python_model(repository, "text", TEXTS, TELLS)
    tagged(repository, "relay", "", expression=RELAYS)
    chain(repository, "chain", "m")
    return repository


@pytest.fixture(scope="module", params=[0, 1], ids=["one process", "I/O worker"])
def server(request, serve_for_module, models):
    return serve_with_platform_ports(
        serve_for_module,
        models,
        *(f"--{port}-header-forward-pattern={PATTERN}" for port in ("http", "grpc")),
        *("--sagemaker-default-model=m", "--vertex-ai-default-model=m", "--cache-config=local,size=100000"),
        *("--allow-grpc=true", f"--io-workers={request.param}"),
    )


def tensors(protocol):
    return [getattr(tritonclient, protocol).InferInput("X", [1], "BYTES").set_data_from_numpy(np.array(["x"], object))]


def by_client(server, headers, protocol, model="m"):
    return server.client(protocol).infer(model, tensors(protocol), headers=headers, parameters=OWN).as_numpy("Y")[0]


def by_stream(server, headers):
    client, results = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: results.put(result or error), headers=headers)
    client.async_stream_infer("m", tensors("grpc"), parameters=OWN)
    client.stop_stream()
    return results.get_nowait().as_numpy("Y")[0]


def by_events(server, headers):
    body = server.post("/v2/models/m/generate_stream", {"X": "x", "parameters": OWN}, headers).body
    return json.loads(body.removeprefix(b"data: "))["Y"]


ROUTES = {
    "JSON": lambda server, headers: server.post("/v2/models/m/infer", INFER, headers).data("Y")[0],
    "binary": lambda server, headers: by_client(server, headers, "http"),
    "gRPC": lambda server, headers: by_client(server, headers, "grpc"),
    "gRPC stream": by_stream,
    "generate": lambda server, headers: server.post("/v2/models/m/generate", {"X": "x", **OWN}, headers).json()["Y"],
    "generate_stream": by_events,
    "ensemble": lambda server, headers: by_client(server, headers, "http", "chain"),
    "BLS": lambda server, headers: by_client(server, headers, "http", "relay"),
    "SageMaker": lambda server, headers: request(server.sagemaker, "POST", "/invocations", INFER, headers).data("Y")[0],
    "Vertex AI": lambda server, headers: request(server.vertex, "POST", "/predict", INFER, headers).data("Y")[0],
    "Vertex AI redirect": lambda server, headers: ROUTES["Vertex AI"](server, headers | REDIRECT),
}


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_header_sets_the_parameter(server, route):
    assert json.loads(ROUTES[route](server, {"x-user-id": "ann"})) == {"max_users": 3, "x-user-id": "ann"}
    assert json.loads(ROUTES[route](server, {})) == {"max_users": 3}
    assert server.log.count("was dropped, since a header forward pattern matches it") == 1


@pytest.mark.parametrize("route", [route for route in ROUTES if "gRPC" not in route])
def test_a_header_has_the_clients_spelling_and_the_lower_case_one(server, route):
    for name in ("X-User-Id", "X-USER-ID"):  # the cache must not answer the second with the first
        assert json.loads(ROUTES[route](server, {name: "ann"})) == {"max_users": 3, "x-user-id": "ann", name: "ann"}


def test_each_spelling_of_a_repeated_header_has_its_own_values(server):
    told = json.loads(ROUTES["JSON"](server, {"X-User": "é".encode(), "x-user": "b", "X-USER": "c"}))
    assert told == {"max_users": 3, "X-User": "é", "X-USER": "c", "x-user": "é, b, c"}


def test_an_openai_request_cannot_bring_one(server):
    body = {"model": "text", "prompt": "x"}
    for headers in ({}, {"X-User-Id": "ann"}):
        told = json.loads(server.post("/v1/completions", body, headers).json()["choices"][0]["text"])
        assert told.get("x-user-id") == told.get("X-User-Id") == headers.get("X-User-Id")
    assert server.post("/v1/completions", body | {"x-user-id": "eve"}).status == 400


def test_a_model_may_pass_one_on(server):
    assert json.loads(by_client(server, {}, "http", "caller")) == {"x-user-id": "model"}


@pytest.mark.parametrize(("guarded", "other"), [("http", "grpc"), ("grpc", "http")])
def test_the_other_port_is_no_way_round(serve, tmp_path, guarded, other):
    tagged(tmp_path, "m", "", expression="request.parameters()")
    server = serve(tmp_path, f"--{guarded}-header-forward-pattern={PATTERN}")
    assert json.loads(by_client(server, {"x-user-id": "eve"}, other)) == {"max_users": 3}


def test_a_program_that_embeds_the_server_may_set_one(tmp_path):
    tagged(tmp_path, "m", "", expression="request.parameters()")
    with (
        despina.Server(model_repository=tmp_path) as server,
        despina.KServeHttp(server, address="127.0.0.1", port=0, header_forward_pattern=PATTERN) as listener,
    ):
        (response,) = server.model("m").infer(inputs={"X": np.array(["x"], object)}, parameters=OWN)
        assert json.loads(response.outputs["Y"].to_string_array()[0]) == OWN
        reply = request(listener.address, "POST", "/v2/models/m/infer", INFER)
        assert json.loads(reply.data("Y")[0]) == {"max_users": 3}
