"""POST infer. An input is up to three bodies, each of them JSON and perhaps binary tensors."""

import json

from tests.fuzz.clients import HttpClient
from tests.fuzz.harness import NEXT, on_a_loop, requests_in
from tests.fuzz.mutations import mutate_json, mutate_one_request
from tests.fuzz.reference import DATATYPES, STAND_INS, comparable, flattened, tensor_bytes

BINARY = b"<BINARY>"  # ends the JSON
REPEATS = 4  # the server looks for a shortcut once it has had this many requests

WORDS = [
    *(NEXT, BINARY, b"NaN", b"-Infinity", b"null", b"true", b"1e39", b"-0.0", b"18446744073709551616", b"\\ud800"),
    *(b"\\u0000", b"\xef\xbb\xbf", b"[]", b"%s", b'"id":"",', b'"data":[1],', b'"parameters":{},'),
    *(name.encode() for name in DATATYPES),
]


@on_a_loop
async def check(data):
    warm = HttpClient()
    for number, body in enumerate(requests_in(data)):
        text, has_binary, binary = body.partition(BINARY)
        if has_binary and not text:
            continue  # that would be a raw request, which only a model can give a meaning
        request = (text, binary if has_binary else None)
        seen, response = await (HttpClient() if number else warm).infer(*request)
        for _ in range(1 if number else REPEATS):
            assert await warm.infer(*request) == (seen, response)
        assert response.status in ((200, 400) if seen else (400,))
        if response.status == 200:
            check_request(seen, text, binary)
            check_response(seen, response)
        else:
            assert response.parts()[0]["error"]


def parse(text):
    """None where the server is known to read more than the json module does."""
    try:
        return json.loads(text.removeprefix(b"\xef\xbb\xbf").decode(errors="surrogateescape"))
    except ValueError:
        assert b"NaN" in text or b"Infinity" in text  # they pass as digits, in a field that nobody reads
        return None


def check_request(seen, text, binary):
    message = parse(text)
    if message is None or any(number in text for number in STAND_INS):
        return
    assert seen.id == (message.get("id") or "")
    assert seen.inputs == [(tensor["name"], tensor["datatype"], tensor["shape"]) for tensor in message["inputs"]]
    for tensor, buffer in zip(message["inputs"], seen.buffers, strict=True):
        if "data" in tensor:
            assert buffer == tensor_bytes(tensor["datatype"], flattened(tensor["data"]))
        else:
            size = (tensor.get("parameters") or {}).get("binary_data_size") or 0
            assert buffer == binary[:size]
            binary = binary[size:]
    assert not binary
    given = message.get("parameters") or {}
    assert all(repr(given[name]) == repr(value) for name, value in seen.terms["parameters"].items())


def check_response(seen, response):
    message, binary = response.parts()
    assert (message.get("id", ""), message.get("parameters", {})) == (seen.id, seen.terms["parameters"])
    assert [(tensor["name"], tensor["datatype"], tensor["shape"]) for tensor in message["outputs"]] == seen.inputs
    for tensor, buffer in zip(message["outputs"], seen.buffers, strict=True):
        if "data" in tensor:
            kind = tensor["datatype"]
            assert comparable(kind, tensor_bytes(kind, tensor["data"])) == comparable(kind, buffer)
        else:
            size = tensor["parameters"]["binary_data_size"]
            assert buffer == binary[:size]
            binary = binary[size:]
    assert not binary


def mutate(data, rng):
    def mutate_body(body):
        text, mark, binary = body.partition(BINARY)
        return (mutated := mutate_json(text, rng)) and mutated + mark + binary

    return mutate_one_request(data, rng, mutate_body)


def seeds():
    def body(*inputs, **members):
        return json.dumps({"inputs": inputs, **members}, separators=(",", ":")).encode()

    def tensor(datatype, data, shape=None, name="x"):
        return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}

    def described(datatype, shape, **parameters):
        return {"name": "b", "datatype": datatype, "shape": shape, "parameters": parameters}

    values = {"BOOL": [True, False], "BYTES": ['é"]', ""], "FP32": [0.1, float("nan")], "BF16": [1.01, -3e38]}
    pair = body(tensor("FP32", [3, 4.5]), tensor("INT8", [7], name="y"))
    binary = body(described("INT16", [2], binary_data_size=4), parameters={"binary_data_output": True}) + BINARY
    mixed = body(described("BYTES", [1], binary_data_size=5), tensor("UINT8", [1]), id="a") + BINARY
    region = {"shared_memory_region": "r", "shared_memory_byte_size": 4, "shared_memory_offset": 8}
    sequence = {"sequence_id": 7, "sequence_start": True, "priority": 1, "timeout": 5, "k": 1.5, "s": "%"}
    return [
        *(body(tensor(datatype, values.get(datatype, [1, 127]))) for datatype in DATATYPES),
        NEXT.join([pair, pair.replace(b"4.5", b"-25"), pair.replace(b'"y"', b'"z"')]),
        NEXT.join([binary + b"abcd", binary + b"efgh"]),
        NEXT.join([mixed + b"\1\0\0\0z", mixed.replace(b'"a"', b'"b"') + b"\1\0\0\0y"]),
        body(tensor("FP64", [[1, 2], [3, float("-inf")]], [2, 2]), parameters=sequence),
        body(tensor("INT32", [], [2, 0]), outputs=[{"name": "x", "parameters": {"binary_data": True}}]),
        body(described("FP32", [1], **region), outputs=[{"name": "y", "parameters": {**region, "classification": 2}}]),
    ]
