"""Requests as production sends them: no two alike.

Each has its own id, values and `traceparent`, and an `x-request-id` as a proxy adds one. A gRPC call also has the
deadline that its client had left. A request follows from its number, so its answer can be checked later.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from bench.clients.protocols import BenchRequest, InferProtocol, Post
from bench.errors import BenchError
from bench.models import BenchModel
from bench.serving.servers import API_KEY

_DEADLINE_US = 10_000_000


@dataclass(frozen=True)
class VariedTraffic:
    """A reproducible, numbered series of requests in one protocol, and the check of their answers."""

    model: BenchModel
    protocol: InferProtocol
    with_api_key: bool = False  # adds the key, and eight headers of a gateway, which makes ten that vary
    with_parameters: bool = False  # adds a `sequence_id` and a parameter for the model
    other_models: tuple[BenchModel, ...] = ()  # each gets as large a share of the requests as `model`, at random

    def model_of(self, number: int) -> BenchModel:
        if not self.other_models:
            return self.model
        return Random(number % self.model.distinct_requests).choice((self.model, *self.other_models))

    def request(self, number: int) -> BenchRequest:
        request = varied_request(self.model_of(number), number % self.model.distinct_requests)
        if self.with_api_key:
            headers = {"authorization": f"Bearer {API_KEY}", **request.headers, **_gateway_headers(request.id)}
            request = replace(request, headers=headers)
        if self.with_parameters:
            parameters: dict[str, int | str] = {"sequence_id": int(request.id[-12:], 16) + 1, "user": request.id[:8]}
            request = replace(request, parameters=parameters)
        return request

    def post(self, number: int) -> Post:
        return self.protocol.encode(self.request(number))

    def check_answer(self, number: int, headers: Mapping[str, str], body: bytes) -> None:
        """Raises BenchError unless the response has the output and the id that request `number` should get."""
        request, model = self.request(number), self.model_of(number)
        try:
            answer = self.protocol.decode(model, headers, body)
        except BenchError:
            raise
        except Exception as error:  # each format's parser has its own
            raise BenchError(f"unreadable answer from {model.name}, {error!r}: {body[:500]!r}") from error
        model.check_answer(answer.output, request.inputs)
        if answer.id not in (request.id, None):
            raise BenchError(f"request {request.id!r} was answered as {answer.id!r}")


def varied_request(model: BenchModel, number: int) -> BenchRequest:
    """Returns a request whose inputs, id, headers and deadline are random, seeded by `number`."""
    random = np.random.default_rng(number)
    noise = random.bytes(42)
    request_id = str(uuid.UUID(bytes=noise[:16]))
    headers = {"traceparent": f"00-{noise[16:32].hex()}-{noise[32:40].hex()}-00", "x-request-id": request_id}
    timeout_us = _DEADLINE_US - 1 - int.from_bytes(noise[40:])
    return BenchRequest(model.name, model.draw_inputs(random), request_id, headers, timeout_us=timeout_us)


def _gateway_headers(request_id: str) -> dict[str, str]:
    noise = np.random.default_rng(uuid.UUID(request_id).int).bytes(64)
    return {
        "x-forwarded-for": f"10.{noise[0]}.{noise[1]}.{noise[2]}, 172.16.{noise[3]}.{noise[4]}",
        "x-request-start": f"t={1_700_000_000_000 + int.from_bytes(noise[5:9])}",
        "x-b3-traceid": noise[9:25].hex(),
        "x-b3-spanid": noise[25:33].hex(),
        "x-correlation-id": str(uuid.UUID(bytes=noise[33:49])),
        "x-user-id": str(int.from_bytes(noise[49:53])),
        "tracestate": f"gateway={noise[53:58].hex()}",
        "baggage": f"session={noise[58:].hex()}",
    }
