"""Many loaded models: what each costs to load and to keep, and what they add to a request and to a scrape."""

import shutil
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from bench.clients.loadgen import LoadGenerator
from bench.clients.loads import expecting_successes
from bench.clients.protocols import HTTP_BINARY, check_example
from bench.clients.traffic import VariedTraffic
from bench.errors import BenchError
from bench.growth.costs import Cost, Costs, Turn
from bench.growth.meters import idle_cpu_us_per_s, measuring_time, proportional_own_bytes
from bench.models import WORKLOADS, BenchModel
from bench.serving.process import REQUEST_TIMEOUT_S, RunningServer, serving
from bench.serving.servers import ServerSpec

TIME_TO_READY = Cost("ms_to_ready_per_model", "time to ready, a model", "{:,.0f} ms")
SERVER_CPU = Cost("server_cpu_ms_per_model", "the server's own CPU to load a model", "{:,.1f} ms")
MEMORY = Cost("mib_per_model", "memory a model", "{:,.1f} MiB")
IDLE_CPU = Cost("idle_cpu_us_per_s", "idle CPU a model", "{:,.1f} µs/s", negligible=5)
REQUEST_CPU = Cost("cpu_us_per_request", "CPU a request to one of them", "{:,.0f} µs")
SCRAPE_CPU = Cost("metrics_cpu_us_per_model", "CPU of `/metrics`, a model", "{:,.0f} µs")

CLIENTS = 32
REQUESTS = 10_000
SCRAPES = 5


class _StartupCost(NamedTuple):
    seconds: float
    server_cpu_seconds: float
    own_bytes: int


@dataclass(frozen=True)
class ManyModelsJob:
    """The job whose size is the number of loaded copies of one model."""

    model: BenchModel

    @contextmanager
    def prepare(self, server: ServerSpec, size: int) -> Iterator[Turn]:
        models = [self._numbered_copy(number) for number in range(size)]
        # A server with one model is subtracted, since its fixed costs would inflate the smaller job's.
        with serving(server, models[:1]) as running:
            one = _measure_startup(running, models[:1])
        with serving(server, models) as running:
            many = _measure_startup(running, models)
            at_rest = {
                TIME_TO_READY: (many.seconds - one.seconds) / (size - 1) * 1e3,
                SERVER_CPU: (many.server_cpu_seconds - one.server_cpu_seconds) / (size - 1) * 1e3,
                MEMORY: (many.own_bytes - one.own_bytes) / (size - 1) / (1 << 20),
                IDLE_CPU: idle_cpu_us_per_s(running) / size,
            }
            generator = LoadGenerator(VariedTraffic(models[-1], HTTP_BINARY), running.http_port, CLIENTS)

            def turn() -> Costs:
                return at_rest | {
                    REQUEST_CPU: _request_cpu_us(running, models[-1], generator),
                    SCRAPE_CPU: _scrape_cpu_us_per_model(running, models),
                }

            yield turn

    def _numbered_copy(self, number: int) -> BenchModel:
        folder = WORKLOADS / self.model.name

        def copy_code(version_folder: Path) -> None:
            shutil.copy(folder / "1" / "model.py", version_folder)

        return replace(
            self.model,
            name=f"{self.model.name}_{number}",
            config=(folder / "config.pbtxt").read_text(),
            write_weights=self.model.write_weights or copy_code,
        )


def _measure_startup(running: RunningServer, models: list[BenchModel]) -> _StartupCost:
    """Checks each model's answer, and returns the time, CPU and memory that the server's start took."""
    cpu_seconds = running.own_cpu_seconds()
    for model in models:
        check_example(running, model)
    return _StartupCost(running.seconds_to_ready, cpu_seconds, proportional_own_bytes(running.pids()))


def _request_cpu_us(running: RunningServer, model: BenchModel, generator: LoadGenerator) -> float:
    with expecting_successes(running, model, REQUESTS), measuring_time(running.pids()) as spent:
        generator.send(REQUESTS)
    generator.probe()
    return spent.cpu_seconds / REQUESTS * 1e6


def _scrape_cpu_us_per_model(running: RunningServer, models: list[BenchModel]) -> float:
    no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with measuring_time(running.pids()) as spent:
        for _ in range(SCRAPES):
            try:
                with no_proxy.open(f"http://{running.metrics_address}/metrics", timeout=REQUEST_TIMEOUT_S) as response:
                    page = response.read().decode()
            except OSError as error:
                raise BenchError(f"/metrics: {error}") from error
    for model in models:
        if f'nv_inference_request_success{{model="{model.name}",' not in page:
            raise BenchError(f"/metrics does not count {model.name}")
    return spent.cpu_seconds / SCRAPES / len(models) * 1e6
