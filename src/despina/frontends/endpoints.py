"""An engine's ports."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass

from despina.core.limits import DEFAULT_MAX_INPUT_BYTES
from despina.engine.engine import Engine
from despina.frontends.grpc import service as grpc_service
from despina.frontends.http import routes as http_routes
from despina.frontends.metrics import metrics_service
from despina.transport.grpc import GrpcConnection
from despina.transport.http1 import HttpConnection
from despina.transport.listener import Connections, Listener


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0 for any that is free
    reuse_port: bool = False


@dataclass(frozen=True)
class EndpointOptions:
    http: Address | None
    grpc: Address | None
    metrics: Address | None
    max_input_bytes: int = DEFAULT_MAX_INPUT_BYTES
    compress_grpc_responses: bool = False


class Endpoints:
    """Takes its ports when made, and raises ServingError if it cannot. Clients are let in from `start` on."""

    def __init__(self, engine: Engine, options: EndpointOptions) -> None:
        limit = options.max_input_bytes
        http = functools.partial(HttpConnection, http_routes.kserve_service(engine, limit))
        grpc = functools.partial(
            GrpcConnection, grpc_service.kserve_service(engine, limit, options.compress_grpc_responses)
        )
        metrics = functools.partial(HttpConnection, metrics_service(engine))
        self._ports: dict[Listener, Callable[[Connections], asyncio.BaseProtocol]] = {}
        try:
            self._bind("HTTP", options.http, http)
            self._bind("gRPC", options.grpc, grpc)
            self._bind("metrics", options.metrics, metrics)
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> dict[str, str]:
        return {listener.label: listener.address for listener in self._ports}

    async def start(self) -> None:
        for listener, connect in self._ports.items():
            await listener.start(connect)

    async def drain(self) -> None:
        await asyncio.gather(*(listener.drain() for listener in self._ports))

    def close(self) -> None:
        for listener in self._ports:
            listener.close()

    def _bind(
        self, label: str, address: Address | None, connect: Callable[[Connections], asyncio.BaseProtocol]
    ) -> None:
        if address:
            flag = f"--{label.lower()}-port"
            listener = Listener(label, address.host, address.port, port_flag=flag, reuse_port=address.reuse_port)
            self._ports[listener] = connect
