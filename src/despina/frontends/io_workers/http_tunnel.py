"""An HTTP request that an I/O worker does not decode itself, at both ends of its tunnel."""

from collections.abc import Callable

from despina.core.budgets.pending_requests import RequestBudget
from despina.core.buffers import Buffer
from despina.core.errors import ServingError
from despina.core.ipc.frames import Frame
from despina.frontends.http.detached import DetachedConnection, ResponsePiece
from despina.frontends.http.responses import error_response
from despina.frontends.io_workers.frames import HTTP, AckFrame, DataFrame, OpenFrame
from despina.frontends.io_workers.link import IoWorkerLink
from despina.frontends.io_workers.tunnel import Tunnel, Tunnels
from despina.transport.http1.parsing import HttpError, RequestHead
from despina.transport.http1.service import BodyWriter, HttpService, ResponseWriter, Route


class TunnelRoute(Route):
    """A route that reads a body within the limits of `route`, and has the server run that route on it."""

    def __init__(
        self,
        route: Route,
        head: RequestHead,
        opened_during_drain: bool,
        open_tunnel: Callable[[ResponseWriter], Tunnel],
    ) -> None:
        super().__init__(route.body_limit, route.account, route.aligned_offset)
        self._route, self._head, self._opened_during_drain, self._open = route, head, opened_during_drain, open_tunnel

    def too_large_error(self) -> HttpError:
        return self._route.too_large_error()

    def handle(self, connection: ResponseWriter, body: Buffer) -> None:
        tunnel, head = self._open(connection), self._head
        try:
            parts = tunnel.link.copy_to_arena([body])
        except ServingError as error:
            tunnel.close()
            connection.respond(*error_response(error))
            return
        opening = OpenFrame(
            tunnel.number, HTTP, self._opened_during_drain, head.method, head.path, head.headers, 0, head.text
        )
        tunnel.link.send(opening)
        tunnel.link.send(DataFrame(tunnel.number, b"", True, parts))


class HttpClientEnd(Tunnel):
    """The I/O worker's end of a tunnelled request, which writes the server's response to the client."""

    def __init__(self, link: IoWorkerLink, tunnels: Tunnels, number: int, connection: ResponseWriter) -> None:
        super().__init__(link, tunnels, number)
        self._connection = connection
        self._body: BodyWriter | None = None
        self._unreported = 0
        connection.on_disconnect = self.reset

    def receive(self, frame: Frame) -> None:
        if not isinstance(frame, DataFrame):
            self.close()
            self._connection.abort()
        elif frame.is_last and self._body is None:
            self.close()
            self._connection.respond(frame.start, b"", frame.parts)
        else:
            self._stream(frame)

    def _stream(self, frame: DataFrame) -> None:
        if self._body is None:
            self._body = self._connection.respond_streaming(frame.start)
            self._body.on_pressure = self._report
        piece = b"".join(frame.parts)
        self._body.write(piece)
        self._unreported += len(piece)
        if frame.is_last:
            self.close()
            self._body.end()
        else:
            self._report()

    def _report(self) -> None:
        """Tells the server how much more of a streamed response has been written, unless the client lags."""
        if self._unreported and self._body and not self._body.congested:
            self.link.send(AckFrame(self.number, self._unreported))
            self._unreported = 0


class HttpServerEnd(Tunnel):
    """The server's end of a tunnelled request, which runs its route and sends the response back in pieces."""

    def __init__(
        self, link: IoWorkerLink, tunnels: Tunnels, opening: OpenFrame, service: HttpService, budget: RequestBudget
    ) -> None:
        super().__init__(link, tunnels, opening.number)
        route = service.find_route(RequestHead(opening.method, opening.path, opening.headers, None, opening.head_text))
        self._connection = DetachedConnection(route, budget, self._deliver)

    def receive(self, frame: Frame) -> None:
        if isinstance(frame, DataFrame):
            self._connection.handle(frame.parts[0])
        elif isinstance(frame, AckFrame):
            self._connection.taken(frame.amount)
        else:
            self.close()
            self._connection.hang_up()

    def _deliver(self, piece: ResponsePiece | None) -> None:
        """Sends a piece of the response. Resets the tunnel for None, or if the arena has no room for the piece."""
        try:
            parts = piece and self.link.copy_to_arena([piece.body])
        except ServingError:
            parts = None
        if not (piece and parts):
            self.reset()
            return
        if piece.start and self._connection.is_streaming:  # so that even a short stream leaves as one
            self.link.send(DataFrame(self.number, piece.start, False, []))
        self.link.send(DataFrame(self.number, piece.start, piece.is_last, parts))
        if piece.is_last:
            self.close()
