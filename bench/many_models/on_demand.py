"""Rows in which requests load the models: the first request to one, and Zipf traffic with room for a few."""

import json
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from bench.clients.protocols import HTTP_BINARY, check_example
from bench.clients.traffic import VariedTraffic
from bench.errors import BenchError
from bench.many_models.findings import AS_COUNT, AS_MIB, AS_MS, AS_RATIO, MIB, Finding
from bench.many_models.models import onnx_models
from bench.many_models.peak import tree_pss_bytes, watching_pss
from bench.models import BenchModel
from bench.serving.process import RunningServer, serving
from bench.serving.servers import ServerSpec

PAUSE_S = 0.2  # before each first request, so that it meets an idle server
ZIPF_EXPONENT = 1.0
MOST_OPEN_REQUESTS = 1024
ANSWER_TIMEOUT_S = 60  # longer than the server lets a request wait for room
_REFUSED = 503
_EVICTED = re.compile(rb"model '(\w+)' is evicted")


def first_request(server: ServerSpec, count: int) -> list[Finding]:
    """Times one request to each of `count` models that are not loaded."""
    models = onnx_models(count)
    milliseconds = []
    with serving(_on_demand(server), models, are_loaded=False) as running:
        if _count_loaded(running):
            raise BenchError("a model was loaded before its first request")
        for number, model in enumerate(models):
            exchange = Exchange(model, number)
            exchange.send(running)
            exchange.check()
            if exchange.is_refused:
                raise BenchError(f"{model.name} was refused: {exchange.body[:500]!r}")
            milliseconds.append(exchange.seconds * 1e3)
            time.sleep(PAUSE_S)
    return [
        Finding("the very first after the start", milliseconds[0], AS_MS),
        Finding("median of the others", median(milliseconds[1:]), AS_MS, 100),
        Finding("slowest of the others", max(milliseconds[1:]), AS_MS),
    ]


def zipf_traffic(server: ServerSpec, count: int, room: int, requests: int, rate: float) -> list[Finding]:
    """Sends the same traffic to a server with room for `room` models, and to one that has loaded all that it names."""
    models = onnx_models(count)
    popular = models[:room][::-1]  # the most popular last, as the most recently used
    weights = np.arange(1, count + 1) ** -ZIPF_EXPONENT
    named = [models[rank] for rank in np.random.default_rng(0).choice(count, requests, p=weights / weights.sum())]
    limited, unlimited = ([Exchange(model, number) for number, model in enumerate(named)] for _ in range(2))

    with serving(_on_demand(server), models, are_loaded=False) as running:
        _ask_each(running, popular)
        limit = tree_pss_bytes(running.pids()[0])
    with (
        serving(_on_demand(server, f"--model-memory-limit={limit}"), models, are_loaded=False) as running,
        watching_pss(running.pids()[0]) as peak_bytes,
    ):
        loaded = LoadedModels(running.log)
        for warm_up in (Exchange(model, 0) for model in popular):
            loaded.send(warm_up, running)
            warm_up.check()
        _send_on_schedule(limited, rate, lambda exchange: loaded.send(exchange, running))
        peak = peak_bytes()
        loaded_at_end = _count_loaded(running)
    distinct = list(dict.fromkeys(named))
    with serving(server, distinct) as running:
        _ask_each(running, distinct)
        _send_on_schedule(unlimited, rate, lambda exchange: exchange.send(running))

    hits = [number for number, each in enumerate(limited) if each.found_loaded and not each.is_refused]
    if not hits or any(each.is_refused for each in unlimited):
        raise BenchError("no request found its model loaded, or the server with all of them loaded refused one")
    refused = sum(each.is_refused for each in limited)
    p99, reference = (float(np.percentile([side[at].seconds for at in hits], 99)) for side in (limited, unlimited))
    waits = [each.seconds for each in limited if not (each.found_loaded or each.is_refused)]
    return [
        Finding("right answers", requests - refused, AS_COUNT),
        Finding("refused", refused, AS_COUNT, 0),
        Finding("waited for a load", len(waits), AS_COUNT),
        Finding("their median latency", median(waits or [0]) * 1e3, AS_MS),
        Finding("evictions", loaded.evictions.total(), AS_COUNT),
        Finding("models loaded at the end", loaded_at_end, AS_COUNT),
        Finding("peak memory", peak / MIB, AS_MIB, limit / MIB),
        Finding("p99 of loaded models", p99 * 1e3, AS_MS),
        Finding("p99 with all loaded", reference * 1e3, AS_MS),
        Finding("p99 / p99 with all loaded", p99 / reference, AS_RATIO, 2),
    ]


@dataclass
class Exchange:
    """One request and its answer. Encoding and checking are kept out of the time."""

    model: BenchModel
    number: int
    found_loaded: bool = False

    def __post_init__(self) -> None:
        self._traffic = VariedTraffic(self.model, HTTP_BINARY)
        self._post = self._traffic.post(self.number)

    def send(self, running: RunningServer) -> None:
        path, headers, body = self._post
        began = time.perf_counter()
        self._response, self.body = running.exchange(path, body, headers, ANSWER_TIMEOUT_S)
        self.seconds = time.perf_counter() - began

    @property
    def is_refused(self) -> bool:
        return self._response.status == _REFUSED

    def check(self) -> None:
        """Raises BenchError unless the answer is right, or a refusal."""
        if self._response.status == 200:
            headers = {name.lower(): value for name, value in self._response.headers.items()}
            self._traffic.check_answer(self.number, headers, self.body)
        elif not self.is_refused:
            raise BenchError(f"{self._post.path}: status {self._response.status}, {self.body[:500]!r}")


class LoadedModels:
    """Knows which models have answered since their last eviction. It reads the log, which costs the server nothing."""

    def __init__(self, log: Path) -> None:
        self.evictions: Counter[str] = Counter()
        self._answered_after: dict[str, int] = {}  # how many evictions
        self._log, self._read_bytes = log, 0
        self._lock = threading.Lock()

    def send(self, exchange: Exchange, running: RunningServer) -> None:
        """Sends the request, and notes in it whether its model was loaded just before."""
        name = exchange.model.name
        with self._lock:
            self._read_log()
            evictions = self.evictions[name]
            exchange.found_loaded = self._answered_after.get(name) == evictions
        exchange.send(running)
        if not exchange.is_refused:
            with self._lock:
                self._answered_after[name] = max(evictions, self._answered_after.get(name, 0))

    def _read_log(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            lines, end, _ = log.read().rpartition(b"\n")
        self._read_bytes += len(lines + end)
        self.evictions.update(name.decode() for name in _EVICTED.findall(lines))


def _send_on_schedule(exchanges: Sequence[Exchange], rate: float, send: Callable[[Exchange], None]) -> None:
    """Sends at random times with a mean of `rate` a second, without waiting for answers, and then checks them all."""
    times = np.random.default_rng(0).exponential(1 / rate, len(exchanges)).cumsum() + time.monotonic()
    with ThreadPoolExecutor(MOST_OPEN_REQUESTS) as threads:
        sent = []
        for exchange, due in zip(exchanges, times, strict=True):
            time.sleep(max(due - time.monotonic(), 0))
            sent.append(threads.submit(send, exchange))
    for exchange, future in zip(exchanges, sent, strict=True):
        future.result()
        exchange.check()


def _count_loaded(running: RunningServer) -> int:
    return len(json.loads(running.request("/v2/repository/index", b'{"ready": true}')[0]))


def _ask_each(running: RunningServer, models: Sequence[BenchModel]) -> None:
    for model in models:
        check_example(running, model)


def _on_demand(server: ServerSpec, *flags: str) -> ServerSpec:
    return replace(server, command=(*server.command, "--model-control-mode=on-demand", *flags))
