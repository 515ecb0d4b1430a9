"""Opens, drains and closes an engine's ports."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from despina.engine.engine import Engine
from despina.frontends.endpoint_options import Address, EndpointOptions
from despina.frontends.metrics.service import metrics_service
from despina.frontends.services import grpc_service, http_service
from despina.transport.descriptors import DescriptorGuard
from despina.transport.grpc.connection import GrpcConnection
from despina.transport.http1.connection import HttpConnection
from despina.transport.listener import Listener, ProtocolFactory

if TYPE_CHECKING:
    from despina.frontends.io_workers.pool import IoWorkerPool


class Endpoints:
    """An engine's listening ports. Making it binds them, or raises ServingError; `start` lets clients in."""

    def __init__(self, engine: Engine, options: EndpointOptions) -> None:
        self._engine = engine
        self._rules = options.rules
        self._listeners: dict[Listener, Callable[[bool], ProtocolFactory]] = {}
        self._guard = DescriptorGuard()
        self._io_workers: IoWorkerPool | None = None
        engine.router.forward_headers(options.http_access.forward_pattern, options.grpc_access.forward_pattern)
        try:
            self._bind_all(engine, options)
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> dict[str, str]:
        return {listener.label: listener.address for listener in self._listeners}

    @property
    def ports(self) -> dict[str, int]:
        return {listener.label: listener.port for listener in self._listeners}

    async def start(self) -> None:
        if self._io_workers:
            await self._io_workers.start()
        for listener, service in self._listeners.items():
            await listener.start(service(False))

    async def drain(self) -> None:
        """Returns once every request in progress has been answered.

        Meanwhile new connections are still let in: for probes, for scrapes, and for the next steps of open sequences.
        """
        await asyncio.gather(*(listener.drain(service(True)) for listener, service in self._listeners.items()))
        await self._engine.wait_until_idle()
        await self.finish()

    async def finish(self) -> None:
        """Stops accepting connections, and returns when those that are open have their answers."""
        await asyncio.gather(*(listener.drain() for listener in self._listeners))

    def close(self) -> None:
        if self._io_workers:  # first, or the workers would be told to drop answers that they have yet to write
            self._io_workers.close()
        for listener in self._listeners:
            listener.close()

    async def wait_closed(self) -> None:
        """Returns once the I/O workers, if there are any, have ended."""
        if self._io_workers:
            await self._io_workers.wait_closed()

    def _bind_all(self, engine: Engine, options: EndpointOptions) -> None:
        """Binds each port that is on. What most servers never need is imported only here."""
        http, grpc = options.http, options.grpc
        if options.io_workers and (http or grpc):
            from despina.frontends.io_workers import frames, pool

            self._io_workers = workers = pool.IoWorkerPool(engine, options)  # they also do the TLS
            for label, address, port in (("HTTP", http, frames.HTTP), ("gRPC", grpc, frames.GRPC)):
                self._bind(label, address and replace(address, tls=None), partial(workers.connect, port))
        else:
            self._bind("HTTP", http, lambda drains: partial(HttpConnection, http_service(engine, options, drains)))
            self._bind("gRPC", grpc, lambda drains: partial(GrpcConnection, grpc_service(engine, options, drains)))
        self._bind("metrics", options.metrics, lambda _: partial(HttpConnection, metrics_service(engine)))
        if options.openai:
            from despina.frontends.openai.port import openai_service

            service = partial(openai_service, engine, options)
            self._bind("OpenAI", options.openai, lambda drains: partial(HttpConnection, service(drains)))
        if options.sagemaker:
            from despina.frontends.platforms.sagemaker import SageMakerRoutes

            address, sagemaker = options.sagemaker
            self._bind("SageMaker", address, lambda drains: SageMakerRoutes(engine, options, sagemaker, drains).connect)
        if options.vertex:
            from despina.frontends.platforms.vertex import VertexRoutes

            address, vertex = options.vertex
            self._bind("Vertex AI", address, lambda drains: VertexRoutes(engine, options, vertex, drains).connect)

    def _bind(self, label: str, address: Address | None, service: Callable[[bool], ProtocolFactory]) -> None:
        """Binds a port, if it is on. `service` makes its protocol factory, given whether the server is draining."""
        if address:
            tls = address.tls.make_context() if address.tls else None
            listener = Listener(label, address.host, address.port, address.reuse_port, self._rules, tls, self._guard)
            self._listeners[listener] = service
