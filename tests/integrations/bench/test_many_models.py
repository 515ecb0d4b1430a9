"""The `many-models` rows run at small sizes, and give no figure for an answer from the wrong model."""

import json
import mmap
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from bench import report
from bench.clients.protocols import GRPC, HTTP_BINARY
from bench.clients.traffic import VariedTraffic
from bench.errors import BenchError
from bench.many_models import loaded, on_demand
from bench.many_models.findings import AS_MIB, MIB, Finding, RowFindings
from bench.many_models.models import onnx_models
from bench.many_models.pss import isolated_pss_bytes
from bench.many_models.rows import MANY_MODELS_ROWS
from bench.rounds import BenchResults
from bench.rows import select_rows
from bench.serving.process import serving
from bench.serving.servers import despina

MODELS = [replace(model, distinct_requests=100) for model in onnx_models(3)]
# Maps a file twice. Each line of input makes it go on: first to read the file, and then to end.
MAPPER = """
import mmap, sys
file = open(sys.argv[1], "rb")
views = [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for _ in range(2)]
print(flush=True), input()
[view.find(b"x") for view in views]
print(flush=True), input()
"""


def values(findings):
    return {each.label: each.value for each in findings}


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(loaded, "WARM_UP_S", 0)
    monkeypatch.setattr(on_demand, "PAUSE_S", 0)


def test_the_group_and_each_row_can_be_selected():
    assert select_rows(["many-models"]) == list(MANY_MODELS_ROWS)
    assert all(select_rows([row.name]) == [row] for row in MANY_MODELS_ROWS)


def test_the_report_judges_only_figures_with_a_limit():
    findings = [Finding("at", 9, AS_MIB, 9), Finding("over", 10, AS_MIB, 9), Finding("free", 11, AS_MIB)]
    results = BenchResults({}, many_models={"row": RowFindings("Job", findings)})

    assert report.as_markdown(results, 1, 1).splitlines()[2:5] == [
        "| Job | at | 9 MiB | ≤ 9 MiB | met |",
        "|  | over | 10 MiB | ≤ 9 MiB | **missed** |",
        "|  | free | 11 MiB |  |  |",
    ]
    figures = json.loads(report.as_json(results, 1, 1))["many_models"]["row"]["figures"]
    assert [each["met"] for each in figures.values()] == [True, False, None]


def test_a_file_counts_once_and_in_full_though_this_process_maps_it_too(tmp_path):
    path = tmp_path / "library"
    path.write_bytes(bytes(32 * MIB))
    command = (sys.executable, "-c", MAPPER, path)
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as ours,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as mapper,
    ):
        ours.find(b"x")
        readings = []
        for _ in range(2):
            mapper.stdout.readline()
            readings.append(isolated_pss_bytes([mapper.pid]) / MIB)
            mapper.stdin.write(b"\n")

    assert readings[1] - readings[0] == pytest.approx(32, abs=1)


def test_onnx_models_report_memory_and_time():
    figures = values(loaded.onnx_at_rest(despina(), 2))

    assert 50 < figures["memory"] < 500 and figures["time to ready"] > 0


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_models_are_compared_with_one():
    assert 1 < values(loaded.torchscript_memory(despina(), 2))["all / one"] < 1.5


def test_instances_with_shared_weights_add_less_than_the_weights():
    figures = values(loaded.shared_weights_memory(despina(), megabytes=32, instances=2))

    assert 0 < figures["memory"] - figures["memory of one"] < 25


def test_spread_traffic_gives_every_model_a_like_share():
    traffic = VariedTraffic(MODELS[0], GRPC, other_models=tuple(MODELS[1:]))
    shares = Counter(traffic.request(number).model_name for number in range(100))

    assert len(shares) == 3 and min(shares.values()) > 20


def test_spread_traffic_is_compared_on_both_protocols(monkeypatch):
    monkeypatch.setattr(loaded, "onnx_models", lambda count: MODELS[:count])

    findings = loaded.spread_cpu(despina(), many=3, few=1, rounds=1, seconds=0.05)

    assert [each.label.split(",")[0] for each in findings if each.limit] == ["HTTP binary", "gRPC"]
    assert all(each.value > 0 for each in findings)


def test_an_answer_from_another_model_gets_no_figure():
    first, second, third = MODELS
    swapped = [first, replace(second, name=third.name), replace(third, name=second.name)]
    with serving(despina(), MODELS) as running:
        for protocol in (HTTP_BINARY, GRPC):
            with pytest.raises(BenchError, match="wrong answer"):
                loaded.SpreadLoad(running, swapped, protocol).run(0.05)
        exchange = on_demand.Exchange(swapped[1], 0)
        exchange.send(running)
    with pytest.raises(BenchError, match="wrong answer"):
        exchange.check()


def test_first_requests_are_timed():
    figures = values(on_demand.first_request(despina(), 3))

    assert 0 < figures["median of the others"] <= figures["slowest of the others"]


def test_zipf_traffic_evicts_and_tells_waits_from_hits():
    figures = values(on_demand.zipf_traffic(despina(), count=12, room=6, requests=30, rate=60))

    assert figures["right answers"] + figures["refused"] == 30
    assert 0 < figures["waited for a load"] < 30 and figures["evictions"] > 0
    assert figures["peak memory"] > 50
