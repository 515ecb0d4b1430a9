"""Requests that only one protocol can express: JSON's forms, binary framing, compression, gRPC's contents."""

import gzip
import json
import zlib

import grpc

from tests.compat.cases.inference import ROW, X, Y
from tests.compat.harness import HEADER_LENGTH
from tests.compat.tensors import Tensor, framed

PLAIN = {"inputs": [X._asdict()]}
TEXT = json.dumps(PLAIN).encode()
RAW_BODY = {HEADER_LENGTH: "0"}


def data(datatype, elements):
    tensor = Tensor(datatype, datatype, [len(elements)], elements)
    return "types", {"inputs": [tensor._asdict()], "outputs": [{"name": f"{datatype}_OUT"}]}


def sized(tensor, size):
    return {**tensor.head(), "parameters": {"binary_data_size": size}}


def both_outputs(x_parameters, **parameters):
    outputs = [{"name": "X_OUT", "parameters": x_parameters}, {"name": "Y_OUT"}]
    return "pair", {"inputs": [ROW._asdict(), Y._asdict()], "outputs": outputs, "parameters": parameters}


HTTP = {
    "nested data": ("pair", {"inputs": [ROW._replace(data=[[1, 2]])._asdict()]}),
    "unknown members": ("echo", {"inputs": [{**X._asdict(), "note": 1}], "note": 1}),
    "empty list of outputs": ("echo", {**PLAIN, "outputs": []}),
    "empty id": ("echo", {**PLAIN, "id": ""}),
    "form content type": ("echo", TEXT, {"Content-Type": "application/x-www-form-urlencoded"}),
    "one output binary": both_outputs({"binary_data": True}),
    "listed outputs with binary_data_output": both_outputs({}, binary_data_output=True),
    "an output that declines binary_data_output": (
        "echo",
        {
            **PLAIN,
            "outputs": [{"name": "X_OUT", "parameters": {"binary_data": False}}],
            "parameters": {"binary_data_output": True},
        },
    ),
    "one input binary": ("pair", *framed({"inputs": [ROW._asdict(), sized(Y, 16)]}, Y.packed())),
    "header length of the whole body": ("echo", *framed(PLAIN, b"")),
    "raw body": ("echo", X.packed(), RAW_BODY),
    "raw body for a batching model": ("labelled", X.packed(), RAW_BODY),
    "gzip request": ("echo", gzip.compress(TEXT), {"Content-Encoding": "gzip"}),
    "deflate request": ("echo", zlib.compress(TEXT), {"Content-Encoding": "deflate"}),
    "gzip response": ("echo", TEXT, {"Accept-Encoding": "gzip"}),
    "deflate response": ("echo", TEXT, {"Accept-Encoding": "gzip;q=0.1, deflate;q=0.9"}),
    "gzip binary response": (*both_outputs({"binary_data": True}), {"Accept-Encoding": "gzip"}),
    "unknown response encoding": ("echo", TEXT, {"Accept-Encoding": "br"}),
    # Mistakes
    "malformed JSON": ("echo", TEXT[:-1]),
    "empty body": ("echo", b""),
    "no inputs member": ("echo", {}),
    "no data": ("echo", {"inputs": [X.head()]}),
    "no shape": ("echo", {"inputs": [{"name": "X", "datatype": "FP32", "data": [1]}]}),
    "unknown datatype": ("echo", {"inputs": [X._replace(datatype="FLOAT")._asdict()]}),
    "id as a number": ("echo", {**PLAIN, "id": 1}),
    "list as a parameter": ("echo", {**PLAIN, "parameters": {"a": [1]}}),
    "string for a number": data("FP32", ["1"]),
    "null for a number": data("FP32", [None]),
    "number for a string": data("BYTES", [1]),
    "number for a boolean": data("BOOL", [1]),
    "fraction for an integer": data("INT32", [1.5]),
    "negative for unsigned": data("UINT8", [-1]),
    "integer out of range": data("INT8", [300]),
    "binary part too short": ("echo", *framed({"inputs": [sized(X, 8)]}, bytes(4))),
    "binary part too long": ("echo", *framed({"inputs": [sized(X, 8)]}, bytes(12))),
    "header length past the body": ("echo", TEXT, {HEADER_LENGTH: "9999"}),
    "header length not a number": ("echo", TEXT, {HEADER_LENGTH: "x"}),
    "raw body of a broken element": ("echo", bytes(7), RAW_BODY),
    "raw body for two inputs": ("reshaped", bytes(16), RAW_BODY),
    "broken gzip": ("echo", TEXT, {"Content-Encoding": "gzip"}),
    "unknown request encoding": ("echo", TEXT, {"Content-Encoding": "br"}),
    "version not a number": ("echo/versions/x", PLAIN),
}

RAW = {"model_name": "echo", "inputs": [X.head()], "raw_input_contents": [X.packed()]}
GRPC = {
    "gzip request": {**RAW, "compression": grpc.Compression.Gzip},
    "deflate request": {**RAW, "compression": grpc.Compression.Deflate},
    "version -1": {**RAW, "model_version": "-1"},
    # Mistakes
    "version not a number": {**RAW, "model_version": "x"},
    "no model name": {**RAW, "model_name": ""},
    "no contents": {**RAW, "raw_input_contents": []},
    "surplus raw contents": {**RAW, "raw_input_contents": [X.packed()] * 2},
    "typed and raw contents": {**RAW, "inputs": [{**X.head(), "contents": {"fp32_contents": X.data}}]},
    "contents of another type": {"model_name": "echo", "inputs": [{**X.head(), "contents": {"int_contents": X.data}}]},
    "unknown datatype": {**RAW, "inputs": [X._replace(datatype="FLOAT").head()]},
}


def cases():
    for name, arguments in HTTP.items():
        yield f"{name}/http", lambda client, arguments=arguments: client.post_infer(*arguments)
    for name, fields in GRPC.items():
        yield f"{name}/grpc", lambda client, fields=fields: client.rpc("ModelInfer", **fields)
