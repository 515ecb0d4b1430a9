"""Rows in which every model is loaded: their memory, their start, and the CPU of traffic to all of them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from tritonclient.http import InferenceServerClient  # type: ignore[import-untyped]

from bench.clients.loadgen import LoadGenerator
from bench.clients.loads import WARM_UP_S
from bench.clients.protocols import GRPC, HTTP_BINARY, InferProtocol, check_example, send_post
from bench.clients.traffic import VariedTraffic
from bench.errors import BenchError
from bench.figures import Figure, Ratio, Sample
from bench.growth.meters import measuring_time
from bench.many_models.findings import AS_MIB, AS_RATIO, AS_US, MIB, Finding
from bench.many_models.models import large_table, onnx_models, torchscript_models
from bench.many_models.pss import isolated_pss_bytes
from bench.models import BenchModel
from bench.serving.process import RunningServer, serving
from bench.serving.servers import ServerSpec

REQUESTS_PER_MODEL = 10
CLIENTS = 32
MOST_BURSTS = 20


def onnx_at_rest(server: ServerSpec, count: int) -> list[Finding]:
    sample = start_and_ask(server, onnx_models(count))
    return [
        Finding("memory", sample[Figure.MEMORY], AS_MIB, 1000),
        Finding("time to ready", sample[Figure.TIME_TO_READY] / 1e3, "{:,.1f} s"),
    ]


def torchscript_memory(server: ServerSpec, count: int) -> list[Finding]:
    models = torchscript_models(count)
    one, many = (start_and_ask(server, some)[Figure.MEMORY] for some in (models[:1], models))
    return _against_one(many, one, 1.5)


def shared_weights_memory(server: ServerSpec, megabytes: float, instances: int) -> list[Finding]:
    def memory(count: int) -> float:
        model = large_table(megabytes, count)
        with serving(server, [model]) as running:
            ask_every_instance(running, model, count)
            return isolated_pss_bytes(running.pids()) / MIB

    return _against_one(memory(instances), memory(1), 1.2)


def spread_cpu(server: ServerSpec, many: int, few: int, rounds: int, seconds: float) -> list[Finding]:
    """Compares the CPU of a request between two servers, each with traffic to all its models."""
    models = onnx_models(many)
    findings = []
    with serving(server, models) as large, serving(server, models[:few]) as small:
        for running, count in ((large, many), (small, few)):
            for model in models[:count]:
                check_example(running, model)
        for name, protocol in (("HTTP binary", HTTP_BINARY), ("gRPC", GRPC)):
            loads = SpreadLoad(large, models, protocol), SpreadLoad(small, models[:few], protocol)
            samples: dict[SpreadLoad, list[Sample]] = {load: [] for load in loads}
            for number in range(rounds):
                for load in reversed(loads) if number % 2 else loads:
                    samples[load].append(load.run(seconds))
            for count, taken in zip((many, few), samples.values(), strict=True):
                cpu, batch = (median(each[figure] for each in taken) for figure in (Figure.CPU, Figure.BATCH_SIZE))
                findings.append(Finding(f"{name}, CPU a request over {count}", cpu, AS_US))
                findings.append(Finding(f"{name}, mean batch over {count}", batch, "{:.2f}"))
            ratio = Ratio.between(samples[loads[0]], samples[loads[1]], Figure.CPU)
            findings.append(Finding(f"{name}, CPU over {many} / over {few}", ratio.median, AS_RATIO, 1.5))
    return findings


def start_and_ask(server: ServerSpec, models: Sequence[BenchModel]) -> Sample:
    """Returns a server's time to ready, and its memory once every model has given right answers."""
    with serving(server, models) as running:
        for model in models:
            traffic = VariedTraffic(model, HTTP_BINARY)
            for number in range(REQUESTS_PER_MODEL):
                traffic.check_answer(number, *send_post(running, traffic.post(number)))
        memory = isolated_pss_bytes(running.pids())
        return {Figure.TIME_TO_READY: running.seconds_to_ready * 1e3, Figure.MEMORY: memory / MIB}


def ask_every_instance(running: RunningServer, model: BenchModel, instances: int) -> None:
    """Sends bursts of requests until that many processes have given right answers."""
    traffic = VariedTraffic(model, HTTP_BINARY)

    def ask(number: int) -> int:
        headers, body = send_post(running, traffic.post(number))
        traffic.check_answer(number, headers, body)
        json_length = headers["inference-header-content-length"]
        return int(InferenceServerClient.parse_response_body(body, header_length=json_length).as_numpy("PID")[0])

    pids: set[int] = set()
    burst = REQUESTS_PER_MODEL * instances
    with ThreadPoolExecutor(2 * instances) as threads:
        for first in range(0, MOST_BURSTS * burst, burst):
            pids.update(threads.map(ask, range(first, first + burst)))
            if len(pids) == instances:
                return
    raise BenchError(f"{model.name} should answer from {instances} processes, but did from {len(pids)}")


class _Counts(NamedTuple):
    successes: int
    failures: int
    batches: int


class SpreadLoad:
    """The load generator's traffic, each request of which goes to one of the models at random."""

    def __init__(self, running: RunningServer, models: Sequence[BenchModel], protocol: InferProtocol) -> None:
        self._running = running
        traffic = VariedTraffic(models[0], protocol, other_models=tuple(models[1:]))
        self._generator = LoadGenerator(traffic, protocol.transport.port_of(running), CLIENTS)

    def run(self, seconds: float) -> Sample:
        self._generator.probe()
        self._generator.send_for(WARM_UP_S)
        before = self._counts()
        with measuring_time(self._running.pids()) as spent:
            answers = self._generator.send_for(seconds).answers
        counted = _Counts(*(now - then for now, then in zip(self._counts(), before, strict=True)))
        if (counted.successes, counted.failures) != (answers, 0):
            raise BenchError(f"{answers} requests were sent, but the statistics count {counted}")
        return {Figure.CPU: spent.cpu_seconds / answers * 1e6, Figure.BATCH_SIZE: answers / counted.batches}

    def _counts(self) -> _Counts:
        models = self._running.get_json("/v2/models/stats")["model_stats"]
        outcomes = (sum(int(each["inference_stats"][key]["count"]) for each in models) for key in ("success", "fail"))
        return _Counts(next(outcomes), next(outcomes), sum(int(each["execution_count"]) for each in models))


def _against_one(many: float, one: float, limit: float) -> list[Finding]:
    return [
        Finding("memory", many, AS_MIB),
        Finding("memory of one", one, AS_MIB),
        Finding("all / one", many / one, AS_RATIO, limit),
    ]
