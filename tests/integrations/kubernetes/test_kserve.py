"""The ServingRuntime and its example, with a real server that is started from the two."""

import copy
import signal

import yaml

import despina
from tests.support.gated import Gated
from tests.support.installing import CHECKOUT
from tests.support.server import request, wait_for

RUNTIME = yaml.safe_load((CHECKOUT / "deploy/kserve/servingruntime.yaml").read_text())
SERVICE = yaml.safe_load((CHECKOUT / "deploy/kserve/inferenceservice.yaml").read_text())
PREDICTOR = SERVICE["spec"]["predictor"]["model"]
(CONTAINER,) = RUNTIME["spec"]["containers"]


def test_example_asks_for_what_the_runtime_offers():
    assert PREDICTOR["runtime"] == RUNTIME["metadata"]["name"]
    assert PREDICTOR["protocolVersion"] in RUNTIME["spec"]["protocolVersions"]
    assert PREDICTOR["modelFormat"]["name"] in [each["name"] for each in RUNTIME["spec"]["supportedModelFormats"]]
    assert CONTAINER["image"] == f"despina:{despina.__version__}"


def test_runtime_serves_where_kserve_looks(start_pod, tmp_path):
    model = Gated(tmp_path / "download", "gated")
    (model.folder / "stuck").touch()
    # KServe puts the service's arguments after the runtime's, and the download at /mnt/models.
    spec = RUNTIME["spec"] | {"containers": [CONTAINER | {"args": CONTAINER["args"] + PREDICTOR["args"]}]}

    pod = model.server = start_pod(spec, {"/mnt/models": tmp_path / "download"})

    assert pod.passes("liveness")
    assert not pod.passes("readiness")
    (model.folder / "stuck").unlink()
    wait_for(lambda: pod.passes("readiness"))
    assert (pod.address(8080), pod.address(9000)) == (pod.http_address, pod.grpc_address)
    assert model.call("a").data("BATCH") == ["a"]
    assert pod.client("grpc").is_model_ready("gated")
    port, path = (spec["annotations"][f"prometheus.kserve.io/{name}"] for name in ("port", "path"))
    assert b'nv_inference_request_success{model="gated"' in request(pod.address(int(port)), "GET", path).body


def test_a_grpc_service_under_knative_is_live_until_it_hangs(start_pod, tmp_path):
    (tmp_path / "download").mkdir()
    container = copy.deepcopy(CONTAINER) | {"ports": [{"name": "h2c", "containerPort": 9000}]}
    # Knative points these kinds of liveness probe at the serving port. A readiness probe keeps its own.
    for kind in {"httpGet", "tcpSocket"} & container["livenessProbe"].keys():
        container["livenessProbe"][kind]["port"] = 9000

    pod = start_pod(RUNTIME["spec"] | {"containers": [container]}, {"/mnt/models": tmp_path / "download"})

    wait_for(lambda: pod.passes("readiness"))
    assert pod.passes("liveness")
    pod.process.send_signal(signal.SIGSTOP)  # the kernel still accepts connections
    try:
        assert not pod.passes("liveness")
    finally:
        pod.process.send_signal(signal.SIGCONT)
