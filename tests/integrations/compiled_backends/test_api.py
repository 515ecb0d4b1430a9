"""One library in both servers, so that Triton shows that our header and our answers are right.

Despina runs under AddressSanitizer, with its own library and the backends built for that.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.compat import harness
from tests.integrations.compiled_backends.models import CONFIGS, PROBE, compile_backend, probe_models
from tests.support.installing import CHECKOUT, run

pytestmark = pytest.mark.timeout(300)

EXAMPLE = CHECKOUT / "examples/compiled_backend"
SANITIZE = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SETTING = "--backend-config=probe,colour=green"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = probe_models(tmp_path_factory.mktemp("models"), *CONFIGS.keys() - {"refuses"})
    shutil.copytree(EXAMPLE / "models/double", folder / "double")
    return folder


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory, serve_for_module):
    folder = tmp_path_factory.mktemp("sanitized")
    subprocess.run([sys.executable, "-m", "despina", "sdk", folder, "--no-java"], env={**os.environ, "CC": "false"})
    compile_backend(PROBE, folder / "probe/libtriton_probe.so", *SANITIZE)
    strict = ("-Wextra", "-pedantic", *SANITIZE)
    compile_backend(EXAMPLE / "scale.cc", folder / "scale/libtriton_scale.so", *strict, headers=folder / "include")
    variables = {"CFLAGS": shlex.join(("-O0", *SANITIZE)), "XDG_CACHE_HOME": str(folder)}
    build = "from despina.runtime.backends.compiled.build import find_or_build; find_or_build()"
    run(sys.executable, "-c", build, env=os.environ | variables)
    runtimes = (run("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so"))
    variables |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    server = serve_for_module(repository, f"--backend-directory={folder}", SETTING, env=os.environ | variables)
    yield server
    assert server.stop() == 0
    assert "Sanitizer" not in server.log and "runtime error" not in server.log, server.log


@pytest.fixture(scope="module")
def despina(server):
    with contextlib.closing(harness.Client(server.http_address, server.grpc_address, server.metrics_address)) as client:
        yield client


@pytest.fixture(scope="module")
def triton(repository, backends, tmp_path_factory):
    compile_backend(EXAMPLE / "scale.cc", backends / "scale/libtriton_scale.so")
    log_file = tmp_path_factory.mktemp("triton") / "log"
    with (
        harness.triton(repository, log_file, f"--backend-directory={backends}", SETTING) as addresses,
        contextlib.closing(harness.Client(*addresses)) as client,
    ):
        yield client


@pytest.fixture(params=["despina", "triton"])
def either(request):
    return request.getfixturevalue(request.param)


def tensor(name, datatype, rows):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(rows)), "data": np.ravel(rows).tolist()}


def ask(client, model, value, **members):
    """Returns the data of the only output, or the status of an error."""
    reply = client.post_infer(model, {"inputs": [tensor("X", "INT32", [value])], **members})
    return reply if isinstance(reply, int) else reply["outputs"][0]["data"][0]


def stream(client, model, value, id=""):
    for reply in client.stub.ModelStreamInfer(iter([harness.int_request(model, value, id)]), timeout=60):
        assert not reply.error_message
        yield from (int.from_bytes(data, "little") for data in reply.infer_response.raw_output_contents)


@pytest.mark.parametrize("size", [0, 3, 20_000])
def test_tensors_and_parameters_come_back(either, size):
    inputs = [
        tensor("F", "FP64", np.arange(2.0 * size).reshape(2, size)),
        tensor("S", "BYTES", [["", "é"], ["a\0b", "c"]]),
        tensor("X", "INT32", [[1], [2]]),
    ]
    parameters = {"text": "é", "number": -(2**40), "truth": True}
    body = {"inputs": inputs, "parameters": parameters, "outputs": [{"name": "F_OUT"}, {"name": "S_OUT"}]}
    reply = either.post_infer("echo", body)
    outputs = sorted(reply["outputs"], key=lambda output: output["name"])
    assert outputs == [each | {"name": each["name"] + "_OUT"} for each in inputs[:2]]
    assert reply["parameters"] == parameters


@pytest.mark.parametrize("number", [2**63 - 1, -(2**63), 2**63, 2**70, -(10**30)])
def test_a_parameter_beyond_64_bits_is_a_double(despina, number):
    reply = despina.post_infer("echo", {"inputs": [tensor("X", "INT32", [[1]])], "parameters": {"p": number}})
    expected = number if -(2**63) <= number < 2**63 else float(number)
    assert repr(reply["parameters"]["p"]) == repr(expected)


@pytest.mark.parametrize(("sequence_id", "seen"), [(0, "0"), (2**63 - 1, str(2**63 - 1)), ("one", "text one")])
def test_a_backend_sees_the_same_in_both(despina, triton, repository, sequence_id, seen):
    members = {"id": "abc", "parameters": {"timeout": 10**9, "sequence_id": sequence_id, "sequence_end": True}}
    ours, theirs = (json.loads(ask(client, "view", 0, **members)) for client in (despina, triton))
    for view in ours, theirs:
        assert view.pop("artifacts") == view["settings"]["cmdline"].pop("backend-directory") + "/probe"
    assert ours == theirs
    assert (ours["request"], ours["repository"]) == (f"abc 2 {10**9} 0 {seen}", str(repository / "view"))
    assert ours["settings"]["cmdline"]["colour"] == "green"


def test_the_backend_completes_the_config(despina, triton):
    ours, theirs = (client.get("/v2/models/completed/config") for client in (despina, triton))
    fields = ("max_batch_size", "input", "output", "dynamic_batching", "backend")
    assert [ours[field] for field in fields] == [theirs[field] for field in fields]
    assert despina.post_infer("completed", {"inputs": [tensor("X", "INT32", [[7]])]})["outputs"][0]["data"] == [7]


def test_a_response_may_follow_execute(either):
    assert ask(either, "late", 4) == 5


def test_the_final_flag_may_follow_the_response(despina):
    assert [ask(despina, "flag_later", value) for value in range(20)] == list(range(20))


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_a_factory_streams_after_the_release(either, count):
    assert list(stream(either, "stream", count)) == list(range(count))


def test_a_factory_learns_of_cancellation(despina, server):
    call = despina.stub.ModelStreamInfer(iter([harness.int_request("stream", -1)]), timeout=60)
    next(call)
    call.cancel()
    server.wait_for_log("probe: cancelled")


def test_another_thread_reschedules(either):
    assert list(stream(either, "iterate", 3, "first")) == [1, 2, 3]


@pytest.mark.parametrize("model", ["sum", "late_sum"])
def test_state_changes_only_when_it_is_updated(either, model):
    steps = [(1, 5, True), (2, 100, True), (1, -2, False), (1, 1, False), (2, 1, False)]
    sums = [ask(either, model, x, parameters={"sequence_id": id, "sequence_start": start}) for id, x, start in steps]
    assert sums == [5, 100, 3, 6, 101]
    for id in 1, 2:
        ask(either, model, 0, parameters={"sequence_id": id, "sequence_end": True})


def test_a_backend_calls_another_model(either):
    assert ask(either, "caller", 4) == 51
    assert ask(either, "caller", -1) >= 400


def test_metrics_and_statistics(either):
    assert [ask(either, "measure", value) for value in (3, 7)] == [3, 10]
    page = either.metrics()
    assert 'probe_total{who="probe"} 10' in page and 'probe_level{who="probe"} -7' in page
    assert re.findall(r'probe_sizes_bucket{.*le="([^"]+)".*} (\d+)', page) == [("1", "0"), ("5", "1"), ("+Inf", "2")]
    times = either.get("/v2/models/measure/stats")["model_stats"][0]["inference_stats"]
    assert times["success"]["count"] == 2
    assert times["compute_input"]["ns"] >= 120e6 > times["compute_infer"]["ns"]


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        (1, 500, "libtriton_probe.so released a request without ending it"),
        (3, 500, "gave output 'Y' (INT32 [1000]) a buffer of 4 bytes"),
        (4, 500, "gave output 'Y' (INT32 [-1, -1])"),
        (5, 500, "gave output 'TEXT' (BYTES [1]) a buffer of 6 bytes"),
        (6, 500, "without a response"),
        (7, 400, "not \ufffd this"),
        (8, 501, "no GPU memory"),
        (9, 501, "cannot ask the server for 'index'"),
        (13, 503, "not this batch"),
    ],
)
def test_a_mistake_fails_only_its_request(server, despina, mistake, status, words):
    reply = server.infer("misbehave", ("X", "INT32", [1], [mistake]))
    assert (reply.status, words in reply.error) == (status, True), reply.error
    assert ask(despina, "misbehave", 99) == 99


def test_an_unwritten_output_shows_nothing_of_earlier_ones(despina):
    assert [ask(despina, "misbehave", value) for value in (99, 10)] == [99, 0]


def test_a_second_response_is_refused(server, despina):
    assert ask(despina, "misbehave", 11) == 11
    server.wait_for_log("a second response: Invalid argument")


def test_an_instance_says_whether_it_is_ready(server, despina):
    for status in 400, 200:
        ask(despina, "misbehave", 12)
        assert server.get("/v2/models/misbehave/ready").status == status


def test_malformed_strings_never_reach_the_backend(despina):
    inputs = [{"name": "S", "datatype": "BYTES", "shape": [1, 1]}]
    reply = despina.rpc("ModelInfer", model_name="echo", inputs=inputs, raw_input_contents=[b"\xff\xff\xff\x7fab"])
    assert reply == "INVALID_ARGUMENT"


def test_the_example(either):
    body = {"inputs": [tensor("X", "FP32", [[3, 4]])]}
    assert either.post_infer("double", body)["outputs"][0]["data"] == [6, 8]
    assert either.post_infer("double", body | {"parameters": {"factor": 10}})["outputs"][0]["data"] == [30, 40]
    assert either.post_infer("double", body | {"parameters": {"factor": "x"}}) == 400
