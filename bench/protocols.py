"""Each protocol's request as bytes for h2load, and the server's answer to those same bytes."""

import http.client
import json
import struct
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
import numpy as np
import tritonclient.grpc as grpc_client  # type: ignore[import-untyped]
import tritonclient.http as http_client  # type: ignore[import-untyped]
from tritonclient.utils import np_to_triton_dtype  # type: ignore[import-untyped]

from bench.errors import BenchError
from bench.h2load import Post
from bench.models import INPUT_NAME, OUTPUT_NAME, Array, Model
from bench.process import REQUEST_TIMEOUT_S, RunningServer

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
GRPC_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_GRPC_PREFIX = struct.Struct(">?I")
OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0))
"""Options for a gRPC channel that shares its connection with no other, and goes through no proxy."""


class InferProtocol(Protocol):
    def encode(self, server: RunningServer, model: Model) -> Post: ...

    def reply(self, server: RunningServer, post: Post) -> bytes:
        """The response's body, as h2load gets it."""

    def answer(self, server: RunningServer, post: Post) -> Array | None: ...


@dataclass(frozen=True)
class Http:
    binary: bool

    def encode(self, server: RunningServer, model: Model) -> Post:
        tensor = http_client.InferInput(INPUT_NAME, list(model.input.shape), np_to_triton_dtype(model.input.dtype))
        tensor.set_data_from_numpy(model.input, binary_data=self.binary)
        # When no output is named, tritonclient asks for all of them in binary.
        outputs = None if self.binary else [http_client.InferRequestedOutput(OUTPUT_NAME, binary_data=False)]
        body, json_length = http_client.InferenceServerClient.generate_request_body([tensor], outputs)
        headers = {_JSON_LENGTH_HEADER: str(json_length)} if self.binary else {"Content-Type": "application/json"}
        return Post(f"http://{server.http_address}/v2/models/{model.name}/infer", headers, body, http2=False)

    def reply(self, server: RunningServer, post: Post) -> bytes:
        return posted(server, post)[0]

    def answer(self, server: RunningServer, post: Post) -> Array | None:
        body, headers = posted(server, post)
        if (_JSON_LENGTH_HEADER in headers) != self.binary:
            raise BenchError(f"asked for {'binary' if self.binary else 'JSON'} output, got {body[:500]!r}")
        return http_output(body, headers)


@dataclass(frozen=True)
class Grpc:
    def encode(self, server: RunningServer, model: Model) -> Post:
        message = grpc_request(model)
        headers = {"content-type": "application/grpc", "te": "trailers"}
        body = _GRPC_PREFIX.pack(False, len(message)) + message
        return Post(f"http://{server.grpc_address}{GRPC_METHOD}", headers, body, http2=True)

    def reply(self, server: RunningServer, post: Post) -> bytes:
        with grpc.insecure_channel(server.grpc_address) as channel:
            infer: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(GRPC_METHOD)
            try:
                reply = infer(post.body[_GRPC_PREFIX.size :], REQUEST_TIMEOUT_S)
            except grpc.RpcError as error:
                raise BenchError(f"{GRPC_METHOD}: {error}") from error
        return _GRPC_PREFIX.pack(False, len(reply)) + reply

    def answer(self, server: RunningServer, post: Post) -> Array | None:
        return grpc_output(self.reply(server, post)[_GRPC_PREFIX.size :])


@dataclass(frozen=True)
class EventStream:
    """Asks `generate_stream` for a count of texts. The answer is all of them, in the order of their events."""

    def encode(self, server: RunningServer, model: Model) -> Post:
        url = f"http://{server.http_address}/v2/models/{model.name}/generate_stream"
        body = json.dumps({"count": model.input.item()}).encode()
        return Post(url, {"Content-Type": "application/json"}, body, http2=False)

    def reply(self, server: RunningServer, post: Post) -> bytes:
        return posted(server, post)[0]

    def answer(self, server: RunningServer, post: Post) -> Array | None:
        body = self.reply(server, post)
        events = [json.loads(line.removeprefix(b"data:")) for line in body.splitlines() if line.startswith(b"data:")]
        for event in events:
            if "text_output" not in event:
                raise BenchError(f"an event has no text: {event}")
        return np.array([event["text_output"] for event in events])


def posted(
    server: RunningServer, post: Post, timeout_s: float = REQUEST_TIMEOUT_S
) -> tuple[bytes, http.client.HTTPMessage]:
    return server.request(post.url.removeprefix(f"http://{server.http_address}"), post.body, post.headers, timeout_s)


def http_output(body: bytes, headers: http.client.HTTPMessage) -> Array | None:
    json_length = headers[_JSON_LENGTH_HEADER]
    return output_of(http_client.InferenceServerClient.parse_response_body(body, header_length=json_length))


def grpc_request(model: Model) -> bytes:
    request = grpc_client.service_pb2.ModelInferRequest(model_name=model.name)
    request.inputs.add(name=INPUT_NAME, datatype=np_to_triton_dtype(model.input.dtype), shape=model.input.shape)
    request.raw_input_contents.append(model.input.tobytes())
    return bytes(request.SerializeToString())


def grpc_output(reply: bytes) -> Array | None:
    return output_of(grpc_client.InferResult(grpc_client.service_pb2.ModelInferResponse.FromString(reply)))


def output_of(tritonclient_result: Any) -> Array | None:
    output: Array | None = tritonclient_result.as_numpy(OUTPUT_NAME)
    return output


HTTP_JSON = Http(binary=False)
HTTP_BINARY = Http(binary=True)
GRPC = Grpc()
SSE = EventStream()
