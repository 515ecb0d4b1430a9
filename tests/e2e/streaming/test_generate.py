"""The generate routes: from keys to tensors and parameters, and events on the wire."""

import json

import pytest

from tests.e2e.protocol.wire import RawHttp
from tests.e2e.streaming.clients import Events

MODELS = ("scripted", "plain", "mirror")


def generate(server, body, model="mirror", headers=None):
    return server.post(f"/v2/models/{model}/generate", body, headers)


def raw_request(script, version="1.1"):
    body = json.dumps({"SCRIPT": script})
    return (
        f"POST /v2/models/scripted/generate_stream HTTP/{version}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )


def test_the_reply_is_flat(server):
    reply = generate(server, {"id": 'a"%b', "SCRIPT": "say:é%s"}, "plain/versions/1")
    assert reply.json() == {"id": 'a"%b', "model_name": "plain", "model_version": "1", "TEXT": "é%s"}


@pytest.mark.parametrize(
    ("name", "value", "shape", "returned"),
    [
        ("WORDS", 'a, [b]\n"c"', [1, 1], 'a, [b]\n"c"'),
        ("WORDS", ["a,", '\\"[', ""], [1, 3], ["a,", '\\"[', ""]),
        ("WORDS", [""], [1, 1], ""),
        ("WORDS", [], [1, 0], []),
        ("PAIRS", [1, 2, 3, 4, 5, 6], [1, 3, 2], [1, 2, 3, 4, 5, 6]),
        ("PAIRS", [9] * 100_000, [1, 50_000, 2], [9] * 100_000),
        ("SCALE", 2, [1, 1], 2.0),
        ("SCALE", [[0.5], [float("inf")]], [2, 1], [0.5, float("inf")]),
        ("FLAG", True, [1, 1], True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_key_that_names_an_input_is_a_tensor(server, name, value, shape, returned):
    for body in ({name: value}, {"parameters": {name: value}}):
        reply = generate(server, body).json()
        assert (json.loads(reply["SEEN"]), reply[f"{name}_OUT"]) == ({name: shape}, returned)


def test_other_keys_are_parameters(server):
    for top_k in (3, 4, 3):
        reply = generate(server, {"FLAG": True, "top_k": top_k, "parameters": {"stop": ".", "p": 0.5, "on": False}})
        assert json.loads(reply.json()["SEEN"]) == {"FLAG": [1, 1], "top_k": top_k, "stop": ".", "p": 0.5, "on": False}


def test_a_colon_in_a_key_or_a_value_is_no_repeated_key(server):
    reply = generate(server, {"FLAG": True, "a:b": "c:d", "parameters": {":": ":"}})
    assert json.loads(reply.json()["SEEN"]) == {"FLAG": [1, 1], "a:b": "c:d", ":": ":"}


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (b"", "the body is empty"),
        (b"[1]", "Expected `object`"),
        ({"PAIRS": [1, 2, 3]}, "takes a multiple of 2 elements, got 3"),
        ({"PAIRS": [[1, 2], [3, 4]]}, "give a flat array"),
        ({"PAIRS": [1, 2.5]}, "must hold whole numbers"),
        ({"WORDS": 5}, "must hold strings"),
        ({"SCALE": {"a": 1}}, "must hold numbers"),
        ({"SCALE": None}, "must hold numbers"),
        ({"WORD": ["a"]}, "did you mean 'WORDS'?"),
        ({"FLAG": True, "parameters": {"FLAG": True}}, "given twice"),
        (b'{"WORDS": "a", "WORDS": "b"}', "the key 'WORDS' is given twice"),
        (b'{"WORDS": "a:", "W\\u004fRDS": "b::", "k:": 1}', "the key 'WORDS' is given twice"),
        (b'{"SCALE": NaN, "SCALE": 1}', "the key 'SCALE' is given twice"),
        (b'{"FLAG": true, "parameters": {"p": 1, "p": 1}}', "the key 'p' is given twice"),
        (b'{"FLAG": true, "parameters": {}, "parameters": {}}', "the key 'parameters' is given twice"),
        ({"parameters": [1]}, "'parameters' must be an object"),
        ({"FLAG": True, "id": 5}, "'id' must be a string"),
        ({"FLAG": True, "p": float("nan")}, "must be a finite number"),
        ({"FLAG": True, "triton_x": 1}, "reserved"),
        (b'{"PAIRS":' + b"[" * 200 + b"]" * 200 + b"}", "nested deeper"),
        (dict.fromkeys(map(str, range(70_000)), 0), "more than 65536 keys"),
        ({"FLAG": True, "note": "x" * 4_200_000}, "apart from tensor data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(server, body, phrase):
    for route in ("generate", "generate_stream"):
        reply = server.post(f"/v2/models/mirror/{route}", body)
        assert reply.status == 400
        assert phrase in reply.error


def test_what_the_head_rules_out(server, closing):
    assert generate(server, {}, "missing").status == 404
    assert generate(server, {}, headers={"Content-Encoding": "gzip"}).status == 400
    assert server.get("/v2/models/plain/generate_stream").status == 405
    raw = closing(RawHttp(server.http_address))
    raw.send(b"POST /v2/models/plain/generate HTTP/1.1\r\nContent-Length: 8000001\r\n\r\n")
    assert "--http-max-input-size" in raw.reply().error


def test_generate_takes_one_response_of_a_decoupled_model(server):
    assert generate(server, {"SCRIPT": "say:a end"}, "scripted").json()["TEXT"] == "a"
    assert "use generate_stream" in generate(server, {"SCRIPT": "say:a last:b"}, "scripted").error


def test_any_model_streams(server, closing):
    events = closing(Events(server.http_address, "plain", {"SCRIPT": "say:a", "id": "r"}))
    assert events.response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert [*events] == [{"id": "r", "model_name": "plain", "model_version": "1", "TEXT": "a"}]


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [("say:a fail:b", 200, ["a", "!b"]), ("error:a last:b", 404, ["!a", "b"]), ("fail:a", 404, ["!a"])],
)
def test_the_first_response_fixes_the_status(server, closing, script, status, words):
    events = closing(Events(server.http_address, "scripted", {"SCRIPT": script}))
    assert (events.response.status, events.words()) == (status, words)


def test_the_connection_goes_on_after_a_stream_and_http_10_gets_no_chunks(server, closing):
    raw = closing(RawHttp(server.http_address))
    raw.send(raw_request("last:a") + raw_request("say:b last:c", "1.0"))
    event = b'data: {"model_name":"scripted","model_version":"1","TEXT":"%b"}\n\n'
    _, first, _, second = raw.rest().split(b"\r\n\r\n")
    assert first == b"%x\r\n%b\r\n0" % (len(event % b"a"), event % b"a")
    assert second == event % b"b" + event % b"c"
