"""NVIDIA's own libtriton_python.so, unchanged, serves models in Despina as it does in Triton."""

import contextlib
import os
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.compat import harness
from tests.integrations.compiled_backends.models import ports
from tests.support.installing import CHECKOUT, run
from tests.support.repositories import FOREVER, python_model
from tests.support.server import wait_for

pytestmark = pytest.mark.timeout(300)

RUNTIME = 'runtime: "libtriton_python.so"\ninstance_group { kind: KIND_CPU }\n'
NUMBERS = ports({"X": "INT32"}, {"Y": "INT32"})
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
HELPERS = """
import sys
FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
assert "c_python_backend_utils" in sys.builtin_module_names  # so this is NVIDIA's stub

def x(request):
    return int(pb_utils.get_input_tensor_by_name(request, "X").as_numpy()[0])

def y(value):
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.int32([value]))])
"""
MODELS = {
    "shout": (
        "",
        """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "TEXT", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "LOUD", "data_type": "TYPE_STRING", "dims": [-1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def initialize(self, args):
        family = pb_utils.MetricFamily(name="shouts", description="How many.", kind=pb_utils.MetricFamily.COUNTER)
        self.family, self.shouts = family, family.Metric(labels={"model": args["model_name"]})
        self.end = json.loads(args["model_config"])["max_batch_size"] * b"!"
        pb_utils.Logger.log_info("ready to shout")

    def execute(self, requests):
        return [*map(self.shout, requests)]

    def shout(self, request):
        self.shouts.increment(1)
        texts = request.inputs()[0].as_numpy()
        if json.loads(request.parameters()).get("quiet"):
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("no", pb_utils.TritonError.INVALID_ARG))
        loud = np.array([[text.upper() + self.end for text in row] for row in texts], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("LOUD", loud)])
""",
    ),
    "count": (
        NUMBERS + DECOUPLED,
        """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for value in range(x(request)):
                sender.send(y(value))
            sender.send(flags=FINAL)
""",
    ),
    "total": (
        NUMBERS,
        """
    def execute(self, requests):
        return [*map(self.total, requests)]

    def total(self, request):
        call = pb_utils.InferenceRequest(model_name="count", inputs=request.inputs(), requested_output_names=["Y"])
        outputs = [tensor for response in call.exec(decoupled=True) for tensor in response.output_tensors()]
        text = pb_utils.Tensor("TEXT", np.array([[b"abc"]], object))
        call = pb_utils.InferenceRequest(model_name="shout", inputs=[text], requested_output_names=["LOUD"])
        loud = call.exec().output_tensors()[0].as_numpy().item()
        return y(100 * sum(int(tensor.as_numpy()[0]) for tensor in outputs) + len(loud))
""",
    ),
    "iterate": (
        NUMBERS + DECOUPLED + f"sequence_batching {{ {FOREVER} iterative_sequence: true }}",
        """
    turn = 0

    def execute(self, requests):
        (request,) = requests
        self.turn += 1
        if self.turn < x(request):
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        request.get_response_sender().send(y(self.turn), 0 if self.turn < x(request) else FINAL)
""",
    ),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (config, methods) in MODELS.items():
        python_model(folder, name, RUNTIME + config, f"{HELPERS}\nclass TritonPythonModel:{methods}")
    return folder


@pytest.fixture(scope="module")
def server(repository, serve_for_module, tmp_path_factory):
    """The stub's Python is the first on PATH. It has NumPy 1, which the stub needs, and Despina, as a user's may."""
    words = run(harness.launcher("tritonserver"), "--print-command").splitlines()
    variables = dict(word.split("=", 1) for word in words if word.startswith(("PATH=", "LD_LIBRARY_PATH=")))
    peer, environment = Path(variables["PATH"].split(":")[0]).parent, tmp_path_factory.mktemp("environment")
    run(peer / "bin/python", "-m", "venv", "--without-pip", environment)
    folders = *peer.glob("lib/*/site-packages"), CHECKOUT / "src", sysconfig.get_path("purelib")
    (next(environment.glob("lib/*/site-packages")) / "packages.pth").write_text("\n".join(map(str, folders)))
    run(environment / "bin/python", "-I", "-c", "import despina")
    variables["PATH"] = f"{environment}/bin:{variables['PATH']}"
    flags = f"--backend-directory={words[words.index('--backend-directory') + 1]}"
    small = "--backend-config=python,shm-default-byte-size=1048576"
    return serve_for_module(repository, flags, small, env=os.environ | variables)


@pytest.fixture(scope="module")
def clients(server, repository, tmp_path_factory):
    with (
        harness.triton(repository, tmp_path_factory.mktemp("triton") / "log") as theirs,
        contextlib.ExitStack() as stack,
    ):
        ours = server.http_address, server.grpc_address, server.metrics_address
        yield [stack.enter_context(contextlib.closing(harness.Client(*addresses))) for addresses in (ours, theirs)]


def test_nvidias_library_runs_without_nvidias_core(server):
    server.wait_for_log("ready to shout")
    assert "has no effect" not in server.log
    for worker in server.workers():
        libraries = [Path(each.path).name for each in worker.memory_maps()]
        assert "libtriton_python.so" in libraries
        assert [name for name in libraries if name.startswith("libtritonserver")] == []


def test_config_answers_errors_and_metrics(clients):
    body = {"id": "a", "inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [2, 1], "data": ["hi", ""]}]}
    ours, theirs = (
        [
            client.get("/v2/models/shout/config")["input"],
            client.post_infer("shout", body),
            client.post_infer("shout", body | {"parameters": {"quiet": True}}),
        ]
        for client in clients
    )
    assert ours == theirs
    assert (ours[1]["outputs"][0]["data"], ours[2]) == (["HI!!!!", "!!!!"], 400)
    assert 'shouts{model="shout"} 2' in clients[0].metrics()


@pytest.mark.parametrize(("model", "expected"), [("count", [0, 1, 2, 3]), ("total", [607]), ("iterate", [1, 2, 3, 4])])
def test_streams_calls_and_rescheduling(clients, model, expected):
    for client in clients:
        replies = list(client.stub.ModelStreamInfer(iter([harness.int_request(model, 4)]), timeout=60))
        assert [reply.error_message for reply in replies if reply.error_message] == []
        data = [each for reply in replies for each in reply.infer_response.raw_output_contents]
        assert [int.from_bytes(each, "little") for each in data] == expected


def test_its_stubs_end_with_the_server(server, clients):
    stubs = [child for worker in server.workers() for child in worker.children()]
    assert len(stubs) == len(MODELS)
    assert server.stop() == 0
    wait_for(lambda: not psutil.wait_procs(stubs, 0)[1], "the stubs to end")
