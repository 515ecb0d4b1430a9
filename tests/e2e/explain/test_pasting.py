"""The lines that `despina explain` prints for a parameter are added to the config as they are, load, and help."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from despina.cli.explain import main
from tests.e2e.ensembles.step_models import ensemble, function, negate, ports
from tests.support import timed
from tests.support.repositories import parameters, python_model
from tests.support.server import wait_for

WAITS = """
import asyncio

class TritonPythonModel:
    running = 0

    async def execute(self, requests):
        self.running += 1
        seen = pb_utils.Tensor("Y", np.float32([[self.running]]))
        await asyncio.sleep(0.05)
        self.running -= 1
        return [pb_utils.InferenceResponse([seen])]
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    timed.sleeper(root, "narrow")
    timed.sleeper(root, "mixed", 0.02, "dynamic_batching {}")
    function(root, "nothing", ports("X", "Y"), "return {}")
    negate(root)
    ensemble(root, "exits", ports("X", "Y"), "nothing X=X > Y=a", "negate X=a > Y=Y")
    python_model(root, "waits", timed.BATCHES, WAITS)
    python_model(root, "slotted", timed.BATCHES + parameters(max_concurrent_batches=2), WAITS)
    server = serve_for_module(root, "--model-control-mode=explicit", "--load-model=*")
    server.root = root
    return server


@pytest.fixture
def paste(server, capsys):
    def run(model, parameter):
        """Adds the printed lines of the advice that sets `parameter`, if there is any, and reloads the model."""
        assert main([model, "--url", server.http_address]) == 0
        blocks = [each.partition("\n\n")[0] for each in capsys.readouterr().out.split(f"# {model}/config.pbtxt")[1:]]
        if lines := next((each for each in blocks if parameter in each), None):
            with (server.root / model / "config.pbtxt").open("a") as config:
                config.write(lines)
            assert server.post(f"/v2/repository/models/{model}/load").status == 200
        return lines

    return run


def ones(rows, width):
    return "X", "FP32", [rows, width], [1] * rows * width


def crowd(server, model, clients=8):
    """Returns the outputs of two requests from each client, whose lengths are 1, 2, 3 and so on."""
    with ThreadPoolExecutor(clients) as threads:
        return [*threads.map(lambda width: server.infer(model, ones(1, width)).data("Y"), range(1, 2 * clients + 1))]


def test_split_batches(server, paste):
    assert server.infer("narrow", ones(21, 1)).status == 400
    assert paste("narrow", "split_batches")
    assert server.infer("narrow", ones(21, 1)).data("Y") == [1] * 21


def test_branching(server, paste):
    tensor = "X", "INT32", [1], [1]
    assert server.infer("exits", tensor).status == 400
    assert paste("exits", "branching")
    assert server.infer("exits", tensor).status == 200


def test_pad_inputs(server, paste):
    def largest_batch():
        assert crowd(server, "mixed") == [[1] * width for width in range(1, 17)]
        return max(each["batch_size"] for each in server.statistics("mixed")["batch_stats"])

    wait_for(lambda: largest_batch() == 1 and paste("mixed", "pad_inputs"), "advice")
    wait_for(lambda: largest_batch() > 1, "a padded batch")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads run")
def test_max_concurrent_batches(server, paste):
    wait_for(lambda: max(crowd(server, "waits")) == [1] and paste("waits", "max_concurrent_batches"), "advice")
    wait_for(lambda: max(crowd(server, "waits")) > [1], "batches that overlap")


def test_the_overload_warning_counts_instances_and_not_slots(server):
    wait_for(lambda: crowd(server, "slotted", 64) and "'slotted' is overloaded" in server.log, "the warning")
    (line,) = (each for each in server.log.splitlines() if "'slotted' is overloaded" in each)
    assert "its 1 instance(s)" in line and "raise max_concurrent_batches" in line
    assert re.search(r"slotted +1 +python +1 CPU", server.log)  # as does the table of models
