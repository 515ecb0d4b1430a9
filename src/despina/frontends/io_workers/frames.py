"""The messages that pass between the server and an I/O worker.

The I/O worker numbers its requests, both inference and those in a tunnel. The server numbers the connections.
"""

from typing import Any, Final

from despina.core.ipc.frames import Frame, LogSettingsFrame, ReturnsFrame
from despina.core.requests import Buffers, PackedParameters

# The ports that I/O workers serve.
HTTP: Final = 0
GRPC: Final = 1

# A request's began_ns, deadline_ns, opened_during_drain, hides_models, forwarded headers, trace parent and trace state.
PackedContext = tuple[int, int, bool, bool, dict[str, str] | None, str, str]


class InferFrame(Frame):
    """The inference requests of one turn of the loop, sent to the server. Each list has one entry a request."""

    __slots__ = ("contexts", "headers", "ids", "inputs", "numbers", "parameters")

    def __init__(
        self,
        numbers: list[int],
        headers: list[bytes],
        ids: list[bytes],
        parameters: list[PackedParameters],
        contexts: list[PackedContext],
        *inputs: Buffers,
    ) -> None:
        self.numbers = numbers
        self.headers = headers
        self.ids = ids
        self.parameters = parameters
        self.contexts = contexts
        self.inputs = [*inputs]

    def fields(self) -> tuple[Any, ...]:
        return self.numbers, self.headers, self.ids, self.parameters, self.contexts

    def tensor_lists(self) -> list[Buffers]:
        return self.inputs


class ResponsesFrame(Frame):
    """The results of inference requests, sent to an I/O worker: for each, a header and outputs, or an error."""

    __slots__ = ("headers", "numbers", "outputs")

    def __init__(self, numbers: list[int], headers: list[bytes], *outputs: Buffers) -> None:
        self.numbers = numbers
        self.headers = headers
        self.outputs = [*outputs]

    def fields(self) -> tuple[Any, ...]:
        return self.numbers, self.headers

    def tensor_lists(self) -> list[Buffers]:
        return self.outputs


class TunnelFrame(Frame):
    """The base of the frames that are about one request, the one with this `number`."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def fields(self) -> tuple[Any, ...]:
        return (self.number,)


class OpenFrame(TunnelFrame):
    """Opens a tunnel to the server for a request other than unary inference. Its body, or its messages, follow."""

    __slots__ = ("deadline_ns", "head_text", "headers", "method", "opened_during_drain", "path", "port")

    def __init__(
        self,
        number: int,
        port: int,
        opened_during_drain: bool,
        method: str,
        path: str,
        headers: dict[str, str],
        deadline_ns: int,
        head_text: str = "",
    ) -> None:
        super().__init__(number)
        self.port = port
        self.opened_during_drain = opened_during_drain
        self.method = method
        self.path = path
        self.headers = headers
        self.deadline_ns = deadline_ns
        self.head_text = head_text  # an HTTP head as it was written, for the spelling of forwarded headers

    def fields(self) -> tuple[Any, ...]:
        return (
            self.number,
            self.port,
            self.opened_during_drain,
            self.method,
            self.path,
            self.headers,
            self.deadline_ns,
            self.head_text,
        )


class DataFrame(TunnelFrame):
    """Carries a message or a body through a tunnel, either way. An HTTP response's first has its `start`."""

    __slots__ = ("is_last", "parts", "start")

    def __init__(self, number: int, start: bytes, is_last: bool, parts: Buffers) -> None:
        super().__init__(number)
        self.start = start
        self.is_last = is_last
        self.parts = parts

    def fields(self) -> tuple[Any, ...]:
        return self.number, self.start, self.is_last

    def tensor_lists(self) -> list[Buffers]:
        return [self.parts]


class EndFrame(TunnelFrame):
    """Ends the client's side of a gRPC call or, with a status, the server's."""

    __slots__ = ("message", "status")

    def __init__(self, number: int, status: int, message: str) -> None:
        super().__init__(number)
        self.status = status
        self.message = message

    def fields(self) -> tuple[Any, ...]:
        return self.number, self.status, self.message


class AckFrame(TunnelFrame):
    """Flow control. To the server: `amount` more bytes were passed on. From it: message `amount` is done with."""

    __slots__ = ("amount",)

    def __init__(self, number: int, amount: int) -> None:
        super().__init__(number)
        self.amount = amount

    def fields(self) -> tuple[Any, ...]:
        return self.number, self.amount


class ResetFrame(TunnelFrame):
    """Tells the server that a client has gone, or an I/O worker to break a response off."""

    __slots__ = ()


class WindDownFrame(TunnelFrame):
    """Tells the server that the connection of a streaming call is draining."""

    __slots__ = ()


class ConnectionFrame(Frame):
    """Tells an I/O worker to close a connection, at once or when idle; or the server that it has closed."""

    __slots__ = ("at_once", "number")

    def __init__(self, number: int, at_once: bool) -> None:
        self.number = number
        self.at_once = at_once

    def fields(self) -> tuple[Any, ...]:
        return self.number, self.at_once


class NoticeFrame(Frame):
    """Carries a rare message either way, by `topic`: readiness, whose output follows, or news of the budget."""

    __slots__ = ("topic", "value")

    def __init__(self, topic: str, value: Any) -> None:
        self.topic = topic
        self.value = value

    def fields(self) -> tuple[Any, ...]:
        return self.topic, self.value


KINDS: Final[list[type[Frame]]] = [
    *(ReturnsFrame, LogSettingsFrame, NoticeFrame, ConnectionFrame, InferFrame, ResponsesFrame),
    *(OpenFrame, DataFrame, EndFrame, AckFrame, ResetFrame, WindDownFrame),
]
