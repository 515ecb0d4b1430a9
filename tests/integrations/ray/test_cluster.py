"""On a real cluster of two nodes. Ray's own commands deploy, and this process never joins it."""

import contextlib
import gzip
import http.client
import ipaddress
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

from bench.features.ray_proxy import local_cluster
from tests.integrations.ray.ray_models import write_double, write_repository
from tests.support.installing import CHECKOUT
from tests.support.server import request, wait_for

pytestmark = pytest.mark.timeout(300)

EXAMPLE = CHECKOUT / "examples" / "ray" / "serve.yaml"
SERVE = (sys.executable, "-c", "from ray.serve.scripts import cli; cli()")
LIBRARIES = {"http": tritonclient.http, "grpc": tritonclient.grpc}
KEY = {"authorization": "Bearer sesame", "application": "models"}  # gRPC names the application once there are several
SECRET, PAGE = "known-to-the-nodes", "https://app.example.com"
PATIENCE_S = 120


class Deployed:
    def __init__(self, cluster, folder):
        self.cluster, self.repository = cluster, folder / "models"
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self.ports = {"http": one.getsockname()[1], "grpc": other.getsockname()[1]}
        self.http, self.grpc = (f"127.0.0.1:{port}" for port in self.ports.values())

    def command(self, *arguments, **variables):
        environment = {**self.cluster.environment, **variables}
        return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)

    def client(self, protocol):
        return contextlib.closing(LIBRARIES[protocol].InferenceServerClient(getattr(self, protocol)))

    def is_ready(self):
        with contextlib.suppress(OSError):
            return request(self.http, "GET", "/v2/health/ready").status == 200

    def node_of(self, pid):
        return next(parent.pid for parent in psutil.Process(pid).parents() if parent.name() == "raylet")


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    # Each node has room for one replica of "models". Its GPU is only a number in Ray's books.
    nodes = {"num_cpus": 1, "num_gpus": 1}, {"num_cpus": 1, "num_gpus": 1}
    variables = {
        "CUDA_VISIBLE_DEVICES": "5",
        "DESPINA_HTTP_RESTRICTED_API": f"statistics:admin={SECRET}",
        "DESPINA_GRPC_RESTRICTED_PROTOCOL": f"statistics:admin={SECRET}",
        "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "0.5",
        "RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "0.5",
        "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",  # or light load would stay on the proxy's node
    }
    with local_cluster(*nodes, variables=variables) as cluster:
        deployed = Deployed(cluster, folder)
        write_repository(deployed.repository)
        config = yaml.safe_load(EXAMPLE.read_text())
        config["proxy_location"] = "HeadOnly"  # two would want the same ports
        for protocol, port in deployed.ports.items():
            config[f"{protocol}_options"]["port"] = port
        (application,) = config["applications"]
        application["args"]["model_repository"] = str(deployed.repository)
        application["args"]["flags"] = [
            "--api-key=sesame",
            "--http-header-forward-pattern=^x-user",
            f"--cors-origins={PAGE}",
            "--http-max-input-size=1000000",
        ]
        scaling = {"max_replicas": 2, "target_ongoing_requests": 12, "upscale_delay_s": 0.5, "look_back_period_s": 2}
        application["deployments"] = [{"name": "despina", "autoscaling_config": scaling, "health_check_period_s": 1}]
        (folder / "serve.yaml").write_text(yaml.safe_dump(config))
        result = deployed.command(*SERVE, "run", "--non-blocking", folder / "serve.yaml")
        assert result.returncode == 0, result.stdout + result.stderr
        wait_for(deployed.is_ready, "the application", PATIENCE_S)
        yield deployed


def infer(client, model, x, binary=True, headers=KEY, **options):
    library = LIBRARIES["http" if isinstance(client, tritonclient.http.InferenceServerClient) else "grpc"]
    tensor = library.InferInput("X", list(x.shape), "INT32")
    tensor.set_data_from_numpy(x.astype(np.int32), **({} if binary else {"binary_data": False}))
    return client.infer(model, [tensor], headers=dict(headers), **options)  # the HTTP client adds to them


def where(result):
    return json.loads(result.as_numpy("WHERE")[0])


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


@contextlib.contextmanager
def events(ray, text):
    with contextlib.closing(http.client.HTTPConnection(ray.http, timeout=60)) as connection:
        connection.request("POST", "/v2/models/words/generate_stream", json.dumps({"text_input": text}), KEY)
        with connection.getresponse() as response:
            assert response.headers["Content-Type"].startswith("text/event-stream")
            yield (json.loads(line[len("data: ") :])["text_output"] for line in response if line.strip())


@pytest.mark.parametrize("size", [3, 2_000_000])
def test_tritonclient(ray, protocol, size):
    with ray.client(protocol) as client:
        assert client.is_server_ready(KEY) and client.is_model_ready("double", headers=KEY)
        assert "double" in str(client.get_model_config("double", headers=KEY))
        assert "words" in str(client.get_model_repository_index(KEY))
        assert np.array_equal(infer(client, "double", np.arange(size)).as_numpy("Y"), np.arange(size) * 2)


def test_json_compression_chunks_and_the_size_limit(ray):
    with ray.client("http") as client:
        outputs = [tritonclient.http.InferRequestedOutput("Y", binary_data=False)]
        assert infer(client, "double", np.array([4]), binary=False, outputs=outputs).get_output("Y")["data"] == [8]
        squeezed = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"}
        assert infer(client, "double", np.arange(50_000), **squeezed).as_numpy("Y")[-1] == 99_998
    path = "/v2/models/d%6Fuble/infer"
    body = json.dumps({"inputs": [{"name": "X", "datatype": "INT32", "shape": [1], "data": [5]}]}).encode()
    assert request(ray.http, "POST", path, iter([body[:9], body[9:]]), KEY).data("Y") == [10]
    large = body + b" " * 1_000_000
    for sent, headers in ((large, {}), (iter([large]), {}), (gzip.compress(large), {"Content-Encoding": "gzip"})):
        reply = request(ray.http, "POST", path, sent, KEY | headers)
        assert reply.status == 400 and "--http-max-input-size" in reply.error


def test_error_codes(ray, protocol):
    with ray.client(protocol) as client:
        for model, x, request_id, codes, words in [
            ("nothing", np.zeros(1), "", ("404", "NOT_FOUND"), "unknown model"),
            ("double", np.zeros((2, 2)), "", ("400", "INVALID_ARGUMENT"), "shape"),
            ("double", np.zeros(1), "wordy", ("500", "INTERNAL"), "first é"),
        ]:
            code, message = refusal(infer, client, model, x, request_id=request_id)
            assert code == codes[protocol == "grpc"] and words in message


def test_the_key_and_restricted_apis_hold(ray, protocol):
    stranger = {"application": "models"}
    with ray.client(protocol) as client:
        assert client.is_server_live(stranger)
        assert refusal(infer, client, "double", np.zeros(1), headers=stranger)[0] in ("401", "UNAUTHENTICATED")
        assert refusal(client.unload_model, "double", headers=stranger)[0] in ("401", "UNAUTHENTICATED")
        assert "restricted" in refusal(client.get_inference_statistics, headers=KEY)[1]
        admin = {"admin" if protocol == "http" else "triton-grpc-protocol-admin": SECRET}
        assert "double" in str(client.get_inference_statistics(headers=KEY | admin))


def test_rays_logs_have_the_flags_but_no_secret_from_the_environment(ray):
    files = Path(ray.cluster.environment["RAY_TMPDIR"]).glob("ray/session_latest/logs/**/*")
    logs = b"".join(file.read_bytes() for file in files if file.is_file())
    assert b"--http-max-input-size" in logs
    assert SECRET.encode() not in logs


def test_only_a_header_sets_a_forwarded_parameter(ray, protocol):
    def seen(headers):
        return where(infer(client, "double", np.zeros(1), headers=headers, parameters={"x-user": "eve", "own": 1}))

    with ray.client(protocol) as client:
        assert seen(KEY)["parameters"] == {"own": 1}
        forwarded = {"x-user": "ann"} if protocol == "http" else {}
        assert seen(KEY | {"x-user": "ann"})["parameters"] == {"own": 1, **forwarded}


def test_only_a_named_web_page_may_call(ray):
    for path, status in (("/v2/models/words/generate_stream", 200), ("/v2/logging", 501)):
        body = {"text_input": "a"}
        assert request(ray.http, "POST", path, body, KEY | {"Origin": "https://other.example.com"}).status == 403
        asked = request(ray.http, "OPTIONS", path, None, {"Origin": PAGE, "Access-Control-Request-Method": "POST"})
        reply = request(ray.http, "POST", path, body, KEY | {"Origin": PAGE})
        assert (asked.status, reply.status) == (200, status)
        assert asked.headers["Access-Control-Allow-Origin"] == reply.headers["Access-Control-Allow-Origin"] == PAGE


def test_changes_to_one_replica_are_refused(ray, protocol):
    with ray.client(protocol) as client:
        for call, *arguments in [
            (client.load_model, "double"),
            (client.unload_model, "double"),
            (client.register_system_shared_memory, "region", "/key", 8),
            (client.update_log_settings, {"log_verbose_level": 1}),
            (client.update_trace_settings, "double", {"trace_rate": "1"}),
        ]:
            code, message = refusal(call, *arguments, headers=KEY)
            assert code in ("501", "UNIMPLEMENTED") and "only one replica" in message
        assert "log_verbose_level" in str(client.get_log_settings(headers=KEY))
        assert "trace_rate" in str(client.get_trace_settings(headers=KEY))


@pytest.mark.parametrize("path", ["double/load", "org/double/unload/"])
def test_the_openai_routes_change_no_replica_either(ray, path):
    reply = request(ray.http, "POST", f"/v1/models/{path}", {}, KEY)
    assert (reply.status, b"only one replica" in reply.body) == (501, True)


def test_grpc_health_and_no_streams(ray):
    with grpc.insecure_channel(ray.grpc) as channel:
        options = {"metadata": [*KEY.items(), ("other-bin", b"\xff")], "timeout": 60}
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), **options)
        assert health.status == health.SERVING
        with pytest.raises(grpc.RpcError) as caught:
            list(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([]), **options))
        assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED and "generate_stream" in caught.value.details()


def test_events_come_one_by_one(ray):
    with events(ray, "one wait-two") as words:
        assert next(words) == "one"
        (ray.repository / "words" / "wait-two").touch()
        assert list(words) == ["wait-two"]
    many = [f"{number:0500}" for number in range(1500)]  # far more than congests a stream
    with events(ray, " ".join(many)) as words:
        assert list(words) == many


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of completions
def test_openai_streams(ray):
    with openai.OpenAI(base_url=f"http://{ray.http}/v1", api_key="sesame") as client:
        chunks = client.completions.create(model="words", prompt="one wait-openai", stream=True)
        assert next(chunks).choices[0].text == "one"
        (ray.repository / "words" / "wait-openai").touch()
        assert "".join(chunk.choices[0].text for chunk in chunks) == "wait-openai"


def test_a_client_that_leaves_cancels_its_request(ray):
    with events(ray, "one wait-for-ever") as words:
        assert next(words) == "one"
    wait_for((ray.repository / "words" / "wait-for-ever.cancelled").exists, "the stream to be cancelled")

    with ray.client("grpc") as client:
        tensor = tritonclient.grpc.InferInput("X", [1, 1], "INT32").set_data_from_numpy(np.zeros((1, 1), np.int32))
        call = client.async_infer("gated", [tensor], lambda result, error: None, request_id="hold", headers=KEY)
        wait_for((ray.repository / "gated" / "batches").read_text, "the call to run")
        call.cancel()
        wait_for((ray.repository / "gated" / "hold.cancelled").exists, "the call to be cancelled")


def test_batches_fill(ray):
    def batch_of(name):
        with ray.client("grpc") as client:
            return infer(client, "eights", np.zeros((1, 1)), request_id=name).as_numpy("BATCH")[0, 0]

    with ThreadPoolExecutor(8) as pool:  # more than Ray would let into a replica by itself
        (batch,) = set(pool.map(batch_of, "abcdefgh"))
    assert sorted(batch.decode().split(",")) == list("abcdefgh")


def test_a_replica_has_only_its_share_and_no_port(ray):
    with ray.client("http") as client:
        place = where(infer(client, "double", np.zeros(1)))
    assert (place["gpus"], place["threads"]) == ("", "1")
    listening = [each for each in psutil.Process(place["replica"]).net_connections() if each.status == "LISTEN"]
    assert not {8000, 8001, 8002} & {each.laddr.port for each in listening}


def test_the_cluster_connects_only_to_loopback(ray):
    for process in ray.cluster.root.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for address in (ipaddress.ip_address(each.raddr.ip) for each in process.net_connections() if each.raddr):
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_scales_up_and_outlives_a_replica(ray):
    answers, failures, done = [], [], threading.Event()  # each answer is the place that it came from

    def load(number):
        with ray.client("grpc" if number % 2 else "http") as client:
            while not done.is_set():
                number += 1000
                try:
                    result = infer(client, "double", np.array([number]), request_id="slow")
                except InferenceServerException as error:
                    failures.append(error.status())
                else:
                    assert result.as_numpy("Y").tolist() == [number * 2]
                    answers.append(where(result))

    def wait_for_two_nodes(gone=None):
        start = len(answers)

        def replicas():
            return {place["replica"] for place in answers[start:]} - {gone}

        wait_for(lambda: len(replicas()) == 2 or any(each.done() for each in clients), "two replicas", PATIENCE_S)
        assert len({ray.node_of(pid) for pid in replicas()}) == 2

    with ThreadPoolExecutor(24) as pool:
        clients = [pool.submit(load, number) for number in range(24)]
        try:
            wait_for_two_nodes()
            assert not failures
            victim = answers[-1]
            worker = psutil.Process(victim["worker"])
            psutil.Process(victim["replica"]).kill()
            wait_for_two_nodes(gone=victim["replica"])
            failed, answered = len(failures), len(answers)
            wait_for(lambda: len(answers) > answered + 50, "more answers")
            assert len(failures) == failed
        finally:
            done.set()
            for each in clients:
                each.result()
    assert set(failures) <= {"500", "503", "StatusCode.INTERNAL", "StatusCode.UNAVAILABLE"}
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_serve_run_with_arguments(ray, tmp_path):
    folder = write_double(tmp_path / "a")
    write_double(tmp_path / "b", "twice")
    result = ray.command(
        *(*SERVE, "run", "--non-blocking", "--name=other", "--route-prefix=/team/one", "despina.deploy.ray:build"),
        *(f"model_repository={tmp_path / 'a'},{tmp_path / 'b'}", "flags=--id 'a b'", "num_cpus=0", "num_gpus=1"),
    )
    reply = request(ray.http, "GET", "/team/one/v2")
    assert reply.status == 200 and reply.json()["name"] == "a b", result.stdout + result.stderr
    assert request(ray.http, "GET", "/team/one/v2/models/twice/ready").status == 200
    with ray.client("grpc") as client:
        place = where(infer(client, "double", np.zeros(1), headers={"application": "other"}))
    assert place["gpus"] == "5"

    ray.command(sys.executable, "-c", "from ray import serve; serve.delete('other')")
    wait_for((folder / "1" / f"finalized-{place['worker']}").exists, "the engine to stop in good order")


# Both at once, and each only until its first replica has failed.
_REFUSED = """
import os, sys, time
from ray import serve
from despina.deploy.ray import build

hidden = build({"model_repository": sys.argv[1], "flags": ["--model-repository", sys.argv[2]], "num_cpus": 0})
os.environ["DESPINA_API_KEY"] = "only-here"
keyless = build({"model_repository": sys.argv[1], "num_cpus": 0})
targets = [
    serve.RunTarget(application, name=name, route_prefix=f"/{name}")
    for name, application in (("hidden", hidden), ("keyless", keyless))
]
serve.run_many(targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
for name in ("hidden", "keyless"):
    while "Traceback" not in (status := str(serve.status().applications[name])):
        time.sleep(0.1)
    print(status)
    serve.delete(name, _blocking=False)
"""


def test_a_replica_refuses_what_build_could_not_see(ray, tmp_path):
    (tmp_path / "empty").mkdir()
    write_double(tmp_path / "hidden", "counter", "max_batch_size: 1 sequence_batching {}")
    result = ray.command(sys.executable, "-c", _REFUSED, tmp_path / "empty", tmp_path / "hidden")
    assert "models with sequence_batching cannot be deployed" in result.stdout, result.stderr
    assert "DESPINA_API_KEY was set where the application was built" in result.stdout
