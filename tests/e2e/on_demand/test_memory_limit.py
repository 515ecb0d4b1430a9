"""The loaded models stay within --model-memory-limit."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.on_demand.lazy_models import MIB, ON_DEMAND, ask, ensemble, lazy_model, loaded, loads_of, metric
from tests.support.repositories import onnx_model, parameters
from tests.support.server import DESPINA, wait_for

LIMIT = 500 * MIB  # the server, the pinned model, and two of the others


def weights(mib):
    return f"self.weights = np.ones({mib * MIB}, np.uint8)"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    lazy_model(repository, "pinned")
    for name in "abc":
        lazy_model(repository, name, initialize=weights(160))
    lazy_model(repository, "stateful", "sequence_batching { max_sequence_idle_microseconds: 600000000 }", weights(160))
    lazy_model(repository, "huge", initialize=weights(500))
    with (lazy_model(repository, "huge_file") / "1" / "weights").open("wb") as file:
        file.truncate(LIMIT)
    for version in 1, 2:
        folder = lazy_model(repository, "two_files", parameters(version_weights="1:90,2:10"), version=version)
        with (folder / str(version) / "weights").open("wb") as file:
            file.truncate(LIMIT - 200 * MIB)
    forks = "instance_group { count: 2 kind: KIND_CPU }" + parameters(share_weights="true")
    lazy_model(repository, "forked", forks, weights(60))
    onnx_model(repository, "tiny", "", "g (int32[1] X) => (int32[1] Y) { Y = Neg(X) }")
    ensemble(repository, "pipeline", "a", "b")
    return repository


@pytest.fixture(scope="module")
def server(serve_for_module, repository):
    return serve_for_module(repository, ON_DEMAND, f"--model-memory-limit={LIMIT}", "--load-model=pinned")


def real_use(server):
    root = psutil.Process(server.process.pid)
    return sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])


def onnx_templates(server):
    return [each for each in server.templates() if "onnx" in each.cmdline()[-1]]


def test_a_template_is_warm_before_the_first_request_and_is_no_part_of_the_model(server):
    (template,) = wait_for(lambda: onnx_templates(server), "the template")
    assert loaded(server) == {"pinned"}
    assert ask(server, "tiny", 3).data("Y") == [-3]
    assert onnx_templates(server) == [template]
    (worker,) = [each for each in server.workers() if "tiny" in " ".join(each.cmdline())]
    memory = worker.memory_full_info()
    assert metric(server, "despina_model_memory_bytes", "tiny") < (memory.uss + memory.pss) / 2
    assert server.post("/v2/repository/models/tiny/unload").status == 200


def test_shared_weights_count_as_their_models(server):
    assert ask(server, "forked").status == 200
    assert 60 * MIB < metric(server, "despina_model_memory_bytes", "forked") < 120 * MIB
    assert server.post("/v2/repository/models/forked/unload").status == 200


def test_what_cannot_fit_is_refused_and_evicts_nothing(server, repository):
    assert ask(server, "huge").status == 503  # only a load can tell its size
    assert ask(server, "pinned").status == ask(server, "a").status == 200
    for name in "huge_file", "two_files", "huge":
        reply = ask(server, name)
        assert reply.status == 503
        assert "cannot fit" in reply.error
        assert f"--model-memory-limit={LIMIT}" in reply.error
    assert [loads_of(repository / name) for name in ("huge_file", "two_files", "huge")] == [0, 0, 1]
    assert loaded(server) == {"pinned", "a"}
    assert metric(server, "despina_on_demand_refusals_total", "cannot_fit") == 4


def test_check_finds_files_that_cannot_fit(repository):
    flags = f"--model-memory-limit={LIMIT}", "--load-model=huge_file"
    result = subprocess.run([*DESPINA[:-1], "check", repository, *flags], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("it cannot fit")) == (1, 1)


def test_a_pipeline_goes_before_its_steps_and_an_open_sequence_stays(server):
    assert ask(server, "pipeline").data("Y") == [3]
    assert ask(server, "stateful", parameters={"sequence_id": 1, "sequence_start": True}).status == 200
    wait_for(lambda: not {"a", "b"} <= loaded(server), "the eviction")
    assert "pipeline" not in loaded(server)
    wait_for(lambda: len(server.templates()) == 1, "the unused templates to end")

    with ThreadPoolExecutor(2) as pool:  # they have to take turns
        assert [reply.data("Y") for reply in pool.map(lambda name: ask(server, name), "ac")] == [[2], [2]]
    assert ask(server, "stateful", parameters={"sequence_id": 1, "sequence_end": True}).status == 200
    wait_for(lambda: len(server.workers()) < 5 and real_use(server) <= LIMIT, "the memory to be within the limit")
    wait_for(lambda: abs(metric(server, "despina_memory_used_bytes") - real_use(server)) < 30 * MIB)
    assert 160 * MIB < metric(server, "despina_model_memory_bytes", "stateful") < 220 * MIB
    assert "pinned" in loaded(server)
