"""Ids, parameters and requested outputs, and that no request takes the meaning of a similar one before it."""

import itertools
import json
import random

import numpy as np
import pytest
import tritonclient
from tritonclient.grpc import service_pb2

from tests.e2e.protocol import protocol_models, wire

ONE = np.int32([[1, 2]])
PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
USUAL = {"model": "left", "version": "1", "id": "", "parameters": {}, "inputs": {"A": ONE}, "outputs": ["SEEN", "P"]}

# Within a group, the requests have the same size or compare equal in Python.
LOOKALIKES = {
    "model": ["left", "lift"],
    "version": ["1", "2"],
    "id": ["aa", "ab", "é", "", "%b"],
    "parameters": [{"k": 1}, {"k": 2}, {"j": 1}, {"k": 1.0}, {"k": True}, {"k": "1"}, {"k": 0.0}, {"k": -0.0}, {}],
    "inputs": [
        *({"A": ONE}, {"B": ONE}, {"A": ONE.T}, {"A": ONE + 1}),
        *({"A": ONE, "B": ONE + 1}, {"B": ONE, "A": ONE + 1}, {"A": ONE[:, :1], "B": np.int32([[2, 3, 4]])}),
    ],
    "outputs": [["SEEN", "P"], ["SEEN", "Q"]],
}


@pytest.fixture(scope="module")
def repository(folder):
    protocol_models.mirror(folder, "left", versions=(1, 2))
    protocol_models.mirror(folder, "lift", versions=(1, 2))
    return folder


def exchange(server, channel, encoding, model, version, id, parameters, inputs, outputs):
    """The response's model, id and parameters, and its outputs."""
    listed = [{"name": name} for name in outputs]
    if encoding.endswith("grpc"):
        typed = {name: {PARAMETER_FIELDS[type(value)]: value} for name, value in parameters.items()}
        fields = {"model_version": version, "id": id, "parameters": typed, "outputs": listed}
        response = wire.grpc_infer(channel, wire.grpc_request(model, inputs, encoding == "typed grpc", **fields))
        returned = {name: value.ListFields()[0][1] for name, value in response.parameters.items()}
        return (response.model_name, response.model_version, response.id, returned), wire.grpc_outputs(response)
    binary = encoding == "binary"
    tensors = [(wire.binary_input if binary else wire.json_input)(*pair) for pair in inputs.items()]
    message = {"inputs": tensors, "outputs": listed, "parameters": parameters, **({"id": id} if id else {})}
    tail = b"".join(array.tobytes() for array in inputs.values()) if binary else None
    reply = wire.post(server, f"{model}/versions/{version}", message, tail)
    outputs, body = wire.http_outputs(reply), reply.json()
    return (body["model_name"], body["model_version"], body.get("id", ""), body.get("parameters", {})), outputs


def check(server, channel, encoding, request):
    told, outputs = exchange(server, channel, encoding, **request)
    model, version, request_id, parameters, inputs, names = request.values()
    assert repr(told) == repr((model, version, request_id, parameters))
    assert sorted(outputs) == sorted(names)
    lists = {name: array.tolist() for name, array in inputs.items()}
    seen = {"model": f"{model}/{version}", "id": request_id, "parameters": parameters, "inputs": lists}
    assert outputs["SEEN"][2][4:].decode() == json.dumps(seen)


@pytest.mark.parametrize("encoding", ["json", "binary", "raw grpc", "typed grpc"])
class TestSimilarRequests:
    @pytest.mark.parametrize("part", LOOKALIKES)
    def test_keep_their_own_meaning_when_one_part_differs(self, server, channel, encoding, part):
        for request_id, value in itertools.product(["", "id"], LOOKALIKES[part] * 2):
            check(server, channel, encoding, {**USUAL, "id": request_id, part: value})

    def test_keep_their_own_meaning_in_any_order(self, server, channel, encoding):
        choose = random.Random(0).choice
        for _ in range(150):
            check(server, channel, encoding, {part: choose(values) for part, values in LOOKALIKES.items()})

    def test_keep_their_own_meaning_when_they_are_too_many_or_too_long_to_remember(self, server, channel, encoding):
        for number, length in [*zip(range(100), itertools.repeat(15_000)), (0, 15_000), (1, 50_000), (2, 50_000)]:
            check(server, channel, encoding, {**USUAL, "parameters": {"k": f"{number:{length}}"}})


def test_a_remembered_grpc_request_does_not_excuse_an_id_that_is_not_utf8(channel):
    data = wire.grpc_request("left", {"A": ONE}, id="a rather unusual id").SerializeToString()
    assert [wire.grpc_infer(channel, data).id for _ in range(2)] == ["a rather unusual id"] * 2
    failure = wire.grpc_failure(wire.grpc_infer, channel, data.replace(b"rather", b"\xffather"))
    assert failure == ("INVALID_ARGUMENT", "the request's id is not UTF-8")


def test_remembered_json_does_not_excuse_wrong_data_or_a_wrong_tail(server):
    described = {"inputs": [wire.binary_input("A", ONE)]}
    assert [wire.post(server, "left", described, bytes(size)).status for size in (8, 7, 9, 8)] == [200, 400, 400, 200]
    for data, status in (("[1,2]", 200), ("0", 400), ("[1]", 400), ("[1,2]", 200)):
        text = f'{{"inputs":[{{"name":"A","datatype":"INT32","shape":[1,2],"data":{data}}}]}}'
        assert wire.post(server, "left", text.encode(), b"").status == status


def test_grpc_fields_may_come_in_any_order_and_unknown_ones_are_ignored(channel):
    message = service_pb2.ModelInferRequest
    unknown = b"\xa0\x06\x01" + b"\xa9\x06" + bytes(8) + b"\xb5\x06" + bytes(4) + b"\xba\x06\x02hi"
    pieces = [message(raw_input_contents=[ONE.tobytes()]), message(id="x"), message(model_name="left")]
    pieces = [*(piece.SerializeToString() for piece in [*pieces, message(inputs=[wire.describe("A", ONE)])]), unknown]
    for order in itertools.permutations(pieces):
        seen = json.loads(wire.grpc_outputs(wire.grpc_infer(channel, b"".join(order)))["SEEN"][2][4:])
        assert seen == {"model": "left/2", "id": "x", "parameters": {}, "inputs": {"A": [[1, 2]]}}


@pytest.mark.parametrize("request_id", ['"\\\n\0', "🐢", "x" * 100_000], ids=["escapes", "emoji", "long"])
def test_an_id_reaches_the_model_and_comes_back(server, channel, request_id):
    for encoding in ("json", "binary", "raw grpc", "typed grpc"):
        check(server, channel, encoding, {**USUAL, "id": request_id})


def test_parameters_keep_their_types_and_the_servers_own_are_withheld(server, protocol):
    parameters = {"text": '50% "é"', "flag": False, "low": -(2**63), "ratio": 0.1}
    inputs = wire.client_inputs(protocol, A=ONE)
    result = server.client(protocol).infer("left", inputs, parameters=parameters, priority=3, timeout=60_000_000)
    assert json.loads(result.as_numpy("SEEN")[0])["parameters"] == parameters
    if protocol == "http":
        assert result.get_response()["parameters"] == parameters
    else:
        expected = {name: {PARAMETER_FIELDS[type(value)]: value} for name, value in parameters.items()}
        assert result.get_response().parameters == service_pb2.ModelInferResponse(parameters=expected).parameters


def test_an_unsigned_parameter_comes_back_unsigned(channel):
    request = wire.grpc_request("left", {"A": ONE}, parameters={"k": {"uint64_param": 2**64 - 1}})
    assert wire.grpc_infer(channel, request).parameters["k"].uint64_param == 2**64 - 1


def test_only_requested_outputs_are_sent_and_each_once(server, protocol):
    outputs = [getattr(tritonclient, protocol).InferRequestedOutput("Q")] * 2
    result = server.client(protocol).infer("left", wire.client_inputs(protocol, A=ONE), outputs=outputs)
    response = result.get_response()
    assert len(response["outputs"] if protocol == "http" else response.outputs) == 1
    assert result.as_numpy("Q").tolist() == [2]


def test_a_json_response_has_exactly_the_protocols_members(server):
    reply = server.infer("left", ("A", "INT32", [1, 1], [0]), outputs=[{"name": "P"}], id="7", unknown="ignored")
    output = {"name": "P", "datatype": "INT32", "shape": [1], "data": [1]}
    assert reply.json() == {"id": "7", "model_name": "left", "model_version": "2", "outputs": [output]}


@pytest.mark.parametrize(
    ("members", "binary"),
    [
        ({}, set()),
        ({"outputs": [], "parameters": {"binary_data_output": True}}, {"SEEN", "P", "Q"}),
        ({"outputs": [{"name": "P"}, {"name": "Q", "parameters": {"binary_data": True}}]}, {"Q"}),
        ({"outputs": [{"name": "Q"}, {"name": "P", "parameters": {"binary_data": True}}]}, {"P"}),
        ({"outputs": [{"name": "P"}, {"name": "Q"}], "parameters": {"binary_data_output": True}}, {"P", "Q"}),
        ({"outputs": [{"name": "P"}, {"name": "Q"}], "parameters": {"binary_data_output": False}}, set()),
        (
            {
                "outputs": [{"name": "P", "parameters": {"binary_data": False}}, {"name": "Q", "parameters": {}}],
                "parameters": {"binary_data_output": True},
            },
            {"Q"},
        ),
    ],
)
def test_an_output_is_binary_by_its_own_parameter_or_else_by_the_requests(server, members, binary):
    reply = server.infer("left", ("A", "INT32", [1, 1], [0]), **members)
    outputs = wire.http_outputs(reply)
    assert (outputs["P"][2], outputs["Q"][2]) == (b"\1\0\0\0", b"\2\0\0\0")
    assert {output["name"] for output in reply.json()["outputs"] if "data" not in output} == binary
    assert reply.headers["Content-Type"] == ("application/octet-stream" if binary else "application/json")


@pytest.mark.parametrize("order", [1, -1])
def test_json_and_binary_inputs_mix(server, order):
    inputs = [wire.json_input("A", ONE), wire.binary_input("B", ONE + 2)][::order]
    (seen,) = wire.post(server, "left", {"inputs": inputs}, (ONE + 2).tobytes()).data("SEEN")
    assert json.loads(seen)["inputs"] == {"A": [[1, 2]], "B": [[3, 4]]}
