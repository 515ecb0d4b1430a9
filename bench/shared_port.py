"""One event loop's ceiling, and what a second server on the same port adds."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import tritonclient.grpc as grpc_client  # type: ignore[import-untyped]

from bench import h2load
from bench.errors import BenchError
from bench.figures import Figure, Sample
from bench.growth.meters import spending
from bench.models import Model
from bench.process import READY_POLL_S, READY_TIMEOUT_S, REQUEST_TIMEOUT_S, RunningServer, serving
from bench.protocols import Http
from bench.servers import Server

# Enough to keep full batches waiting at two servers, however the kernel divides the connections.
CLIENTS = 256


@dataclass(frozen=True)
class SharedPort:
    model: Model
    protocol: Http

    def compare(self, server: Server, rounds: int, seconds: float) -> tuple[list[Sample], list[Sample]]:
        """The samples of two servers, and of one. Those that are not being measured are idle."""
        sharing = replace(server, command=(*server.command, "--reuse-http-port=true"))
        with (
            serving(server, [self.model]) as alone,
            serving(sharing, [self.model]) as first,
            serving(sharing, [self.model], http_port=first.http_port) as second,
        ):
            self._wait_until_ready(second)
            two: list[Sample] = []
            one: list[Sample] = []
            sides = [([first, second], two), ([alone], one)]
            for number in range(rounds):
                for servers, samples in reversed(sides) if number % 2 else sides:
                    rate = self._load(servers, 4 * CLIENTS)[Figure.THROUGHPUT]
                    samples.append(self._load(servers, max(CLIENTS, round(rate * seconds))))
        return two, one

    def _load(self, servers: Sequence[RunningServer], count: int) -> Sample:
        post = self.protocol.encode(servers[0], self.model)
        before = [self._successes(each) for each in servers]
        with spending([each.pids()[0] for each in servers]) as loops:
            rate = h2load.send(post, clients=CLIENTS, count=count, timeout_s=120)
        shares = [self._successes(each) - earlier for each, earlier in zip(servers, before, strict=True)]
        if sum(shares) != count or not all(shares):
            raise BenchError(f"{count} requests were sent to {len(servers)} servers, which count {shares}")
        self.model.check_answer(self.protocol.answer(servers[0], post))
        loop_seconds = loops.cpu_seconds / count
        return {
            Figure.THROUGHPUT: rate,
            Figure.LOOP_BUSY: 100 * loop_seconds * rate / len(servers),
            Figure.LOOP_CEILING: 1 / loop_seconds,
        }

    # These two ask on gRPC, since only that port is one server's own.

    def _successes(self, server: RunningServer) -> int:
        with closing(grpc_client.InferenceServerClient(server.grpc_address)) as client:
            (version,) = client.get_inference_statistics(self.model.name, client_timeout=REQUEST_TIMEOUT_S).model_stats
        return int(version.inference_stats.success.count)

    def _wait_until_ready(self, server: RunningServer) -> None:
        deadline = time.monotonic() + READY_TIMEOUT_S
        with closing(grpc_client.InferenceServerClient(server.grpc_address)) as client:
            while not client.is_server_ready(client_timeout=REQUEST_TIMEOUT_S):
                if time.monotonic() > deadline:
                    raise BenchError(f"the second server is not ready after {READY_TIMEOUT_S} s")
                time.sleep(READY_POLL_S)
