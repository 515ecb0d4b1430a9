"""The ways to load a server. Each checks the answers, so a fast wrong server gets no figure."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple, Protocol

import tritonclient.grpc as grpc_client  # type: ignore[import-untyped]
import tritonclient.http as http_client  # type: ignore[import-untyped]
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # type: ignore[import-untyped]

from bench import h2load
from bench.errors import BenchError
from bench.figures import Figure, Sample
from bench.models import INPUT_NAME, Model
from bench.process import REQUEST_TIMEOUT_S, RunningServer
from bench.protocols import InferProtocol, output_of

WARM_UP_S = 0.2
STATISTICS_LAG_S = 1.0


class Load(Protocol):
    def run(self, server: RunningServer, model: Model, seconds: float) -> Sample: ...


@dataclass(frozen=True)
class Replay:
    """h2load sends one request over and over."""

    protocol: InferProtocol
    clients: int
    by_statistics: bool = True
    """Whether the server's statistics vouch for the load. If not, each body must be as long as a checked one."""

    def run(self, server: RunningServer, model: Model, seconds: float) -> Sample:
        post = self.protocol.encode(server, model)
        timeout_s = 60 + 10 * seconds
        reply_bytes = None if self.by_statistics else len(self.protocol.reply(server, post))

        def counted(count: int) -> AbstractContextManager[None]:
            return expecting_successes(server, model, count) if self.by_statistics else nullcontext()

        def send(count: int) -> float:
            with counted(count):
                return h2load.send(
                    post, clients=self.clients, count=count, timeout_s=timeout_s, reply_bytes=reply_bytes
                )

        def check_answer() -> None:
            # Counted too: Triton counts a stream well after its end, when the next run would have begun.
            with counted(1):
                answer = self.protocol.answer(server, post)
            model.check_answer(answer)

        check_answer()
        # A run is a count, sized by the warm-up. A timed run would abandon the requests in flight
        # at its end, and the server's statistics could not be held to h2load's.
        rate = send(20 * self.clients)
        rate = send(max(self.clients, round(rate * WARM_UP_S)))
        count = max(self.clients, round(rate * seconds))
        cpu_before = server.cpu_seconds()
        rate = send(count)
        cpu_seconds = server.cpu_seconds() - cpu_before
        check_answer()
        return {Figure.THROUGHPUT: rate, Figure.CPU: cpu_seconds / count * 1e6}


@dataclass(frozen=True)
class TritonClient:
    """One real tritonclient, with a new request id for each call, so that no two requests are alike."""

    protocol: Literal["http", "grpc"]

    def run(self, server: RunningServer, model: Model, seconds: float) -> Sample:
        over_http = self.protocol == "http"
        library, address = (http_client, server.http_address) if over_http else (grpc_client, server.grpc_address)
        # The HTTP client has a timeout of its own; the gRPC client would wait for ever.
        options = {} if over_http else {"client_timeout": REQUEST_TIMEOUT_S}
        tensor = library.InferInput(INPUT_NAME, list(model.input.shape), np_to_triton_dtype(model.input.dtype))
        tensor.set_data_from_numpy(model.input)

        def call_for(duration_s: float, id_prefix: str) -> list[float]:
            latencies: list[float] = []
            deadline = time.perf_counter() + duration_s
            while not latencies or time.perf_counter() < deadline:
                request_id = f"{id_prefix}-{len(latencies)}"
                sent_at = time.perf_counter()
                result = client.infer(model.name, [tensor], request_id=request_id, **options)
                latencies.append(time.perf_counter() - sent_at)
                model.check_answer(output_of(result))
                answered_id = result.get_response().get("id") if over_http else result.get_response().id
                if answered_id != request_id:
                    raise BenchError(f"request {request_id!r} was answered as {answered_id!r}")
            return latencies

        with closing(library.InferenceServerClient(address)) as client:
            try:
                call_for(WARM_UP_S, "warm-up")
                cpu_before = server.cpu_seconds()
                latencies = call_for(seconds, "timed")
                cpu_seconds = server.cpu_seconds() - cpu_before
            except (InferenceServerException, OSError) as error:
                raise BenchError(f"tritonclient: {error}") from error
        return {Figure.LATENCY: median(latencies) * 1e6, Figure.CPU: cpu_seconds / len(latencies) * 1e6}


class Counts(NamedTuple):
    successes: int
    failures: int


@contextmanager
def expecting_successes(server: RunningServer, model: Model, count: int) -> Iterator[None]:
    """Holds the server's statistics to `count` more successes and no failure: h2load takes a gRPC error for a 200."""
    before = _settled_counts(server, model)
    yield
    expected = Counts(before.successes + count, before.failures)
    deadline = time.monotonic() + STATISTICS_LAG_S
    while (after := _counts(server, model)) != expected:
        if time.monotonic() > deadline:
            raise BenchError(
                f"{count} requests were sent to {model.name}, but its statistics count "
                f"{after.successes - before.successes} successes and {after.failures - before.failures} failures"
            )
        time.sleep(0.01)


def _settled_counts(server: RunningServer, model: Model) -> Counts:
    # A server may count a request a moment after it has answered.
    previous = None
    while (counts := _counts(server, model)) != previous:
        previous = counts
        time.sleep(0.02)
    return counts


def _counts(server: RunningServer, model: Model) -> Counts:
    (version,) = server.get_json(f"/v2/models/{model.name}/stats")["model_stats"]
    return Counts(*(int(version["inference_stats"][outcome]["count"]) for outcome in ("success", "fail")))
