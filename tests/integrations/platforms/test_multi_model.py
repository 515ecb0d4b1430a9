"""A SageMaker multi-model endpoint."""

import contextlib
import http.client
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.platforms import platform_models
from tests.integrations.platforms.container import Container
from tests.integrations.platforms.platform_models import REQUEST
from tests.integrations.platforms.router import archive_folder, runtime_client
from tests.support.repositories import python_model
from tests.support.server import wait_for

# It does what the files beside it say.
MOODY = """
import pathlib, signal
HERE = pathlib.Path(__file__).parents[1]

class TritonPythonModel:
    def initialize(self, args):
        exec((HERE / "initialize").read_text())

    def execute(self, requests):
        exec((HERE / "execute").read_text())
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]

    def finalize(self):
        exec((HERE / "finalize").read_text())
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"  # as the kernel does for memory
WAIT = "(HERE / 'began').touch()\nwhile not (HERE / 'go').exists(): time.sleep(0.01)"


def moody(repository, name="moody", **code):
    folder = python_model(repository, name, platform_models.VECTOR, MOODY)
    for step in ("initialize", "execute", "finalize"):
        (folder / step).write_text(code.get(step, ""))
    return folder


@pytest.fixture
def container(launch, tmp_path):
    return Container(launch, tmp_path)


def test_load_list_get_invoke_unload(container):
    platform_models.multiplier(container.folder("h1"), "triple", 3, 'name: "triple"')
    assert container.call("GET", "/ping").status == 200
    assert container.invoke("h1").status == 404
    assert container.load("h1", headers={"X-Amzn-SageMaker-Target-Model": "team/triple.tar.gz"}).status == 200
    assert container.load("h1").status == 409
    described = {"modelName": "h1", "modelUrl": str(container.folder("h1"))}
    assert container.call("GET", "/models").json() == {"models": [described]}
    assert container.call("GET", "/models/h1").json() == described
    reply = container.invoke("h1")
    assert (reply.data("Y"), reply.json()["model_name"]) == ([3, 6], "team/triple.tar.gz")
    assert container.invoke("h1", {"inputs": [{**REQUEST["inputs"][0], "name": "out of memory"}]}).status == 400

    assert container.call("DELETE", "/models/h1").status == 200
    assert container.server.workers() == []
    assert container.call("GET", "/models").json() == {"models": []}
    assert [container.call(method, "/models/h1").status for method in ("GET", "DELETE")] == [404, 404]
    assert container.invoke("h1").status == 404
    assert container.server.post("/v2/repository/index").json() == []

    # The same key may come back as another model, here with its config at the archive's top.
    other = container.folder("other")
    platform_models.multiplier(other.parent, "model", 4, 'name: "anything"')
    assert container.load("h1", other).status == 200
    assert container.invoke("h1").data("Y") == [4, 8]
    assert container.call("GET", "/models/h1").json()["modelUrl"] == str(other.parent)  # as Triton has it


def test_an_ensemble_loads_whatever_lies_beside_it(container):
    platform_models.crowded_archive(container.folder("h"), 3)
    assert container.load("h").status == 200
    assert container.invoke("h").data("Y") == [3, 6]
    assert container.server.get("/v2/health/ready").status == 200
    assert len(container.server.workers()) == 2  # the step, and the model that it calls
    assert container.call("DELETE", "/models/h").status == 200

    moody(container.folder("h"), "broken", initialize="raise MemoryError")
    assert container.load("h").status == 507  # the step may need it, and room can be made
    moody(container.folder("h"), "encoder", initialize="1 / 0")
    assert container.load("h").status == 400


def test_a_server_without_descriptors_asks_for_room(container):
    platform_models.multiplier(container.folder("h"), "m", 2)
    pid = container.server.process.pid
    limits, statuses = resource.prlimit(pid, resource.RLIMIT_NOFILE), []
    with contextlib.closing(http.client.HTTPConnection(container.server.platform, timeout=60)) as connection:

        def call(*arguments):
            connection.request(*arguments)
            with connection.getresponse() as response:
                return response.status, response.read()

        load = "POST", "/models", json.dumps({"model_name": "h", "url": str(container.folder("h"))})
        assert call("GET", "/ping")[0] == 200
        for limit in range(len(os.listdir(f"/proc/{pid}/fd")) - 2, 200):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
            statuses.append(call(*load))
            if statuses[-1][0] != 507:
                break
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert (statuses[0][0], statuses[-1][0]) == (507, 200), statuses
    assert container.invoke("h").data("Y") == [2, 4]


def test_a_client_gets_the_report_on_its_own_archive(container, tmp_path):
    platform_models.ensemble_archive(archive_folder(tmp_path, "a"), 2)
    platform_models.multiplier(archive_folder(tmp_path, "b"), "m", 2)
    with runtime_client(container.server.platform, tmp_path) as client:
        client.invoke_endpoint(EndpointName="e", TargetModel="b", Body=json.dumps(REQUEST))
        reply = client.invoke_endpoint(EndpointName="e", TargetModel="a", CustomAttributes="despina-explain", Body="{}")
        assert [row["name"] for row in json.load(reply["Body"])["models"]] == ["a", "encoder"]
    asks = {"X-Amzn-SageMaker-Custom-Attributes": "despina-explain"}
    assert container.call("POST", "/models/absent/invoke", {}, asks).status == 404


def test_archives_keep_their_parts_to_themselves(container, tmp_path):
    platform_models.bls_archive(archive_folder(tmp_path, "a.tar.gz"), 2)
    platform_models.bls_archive(archive_folder(tmp_path, "b.tar.gz"), 3)
    platform_models.ensemble_archive(archive_folder(tmp_path, "encoder"), 4)
    with runtime_client(container.server.platform, tmp_path) as client:

        def invoke(target):
            reply = client.invoke_endpoint(EndpointName="e", TargetModel=target, Body=json.dumps(REQUEST))
            return json.load(reply["Body"])["outputs"][0]["data"]

        assert [invoke(each) for each in ("a.tar.gz", "b.tar.gz", "encoder") * 2] == [[2, 4], [3, 6], [4, 8]] * 2
        lines = [line for line in container.server.metrics().splitlines() if line.startswith("nv_inference_count{")]
        assert len(lines) == len({line.split()[0] for line in lines}) == 6
        assert container.server.post("/v2/models/encoder/infer", REQUEST).status == 404

        assert container.call("DELETE", f"/models/{archive_folder(tmp_path, 'a.tar.gz').parent.name}").status == 200
        assert invoke("b.tar.gz") == [3, 6]

    # One that lacks its encoder does not get another's.
    python_model(container.folder("thief"), "pipeline", platform_models.VECTOR, platform_models.caller())
    assert container.load("thief").status == 200
    reply = container.invoke("thief")
    assert (reply.status, "unknown model: 'encoder'" in reply.error) == (400, True)


@pytest.mark.parametrize(
    ("code", "status"), [(KILL, 507), ("open('/dev/full', 'wb', 0).write(b'x')", 507), ("'no room' / 2", 400)]
)
def test_the_status_tells_a_lack_of_resources_from_other_failures(container, code, status):
    platform_models.bls_archive(container.folder("h"), 2)
    moody(container.folder("h"), "encoder", initialize=code)
    assert container.load("h").status == status
    assert container.server.workers() == []  # the part that did load is gone too
    assert container.server.get("/v2/health/ready").status == 200

    moody(container.folder("g"), execute=code)
    assert container.load("h", container.folder("g")).status == 200
    assert container.invoke("h").status == status


def test_a_clients_words_do_not_pass_for_a_lack_of_memory(container):
    moody(container.folder("h"), initialize="1 / 0")
    assert container.load("h", headers={"X-Amzn-SageMaker-Target-Model": "OOM-predictor.tar.gz"}).status == 400
    moody(container.folder("out_of_memory"), initialize="raise OSError(f'cannot read {HERE}')")
    assert container.load("out_of_memory").status == 400

    folder = moody(container.folder("g"), execute="float(requests[0].request_id())")
    assert container.load("g").status == 200
    for words in ("out of memory", "it's out of memory", """'a' "b" out of memory"""):
        reply = container.invoke("g", {**REQUEST, "id": words})
        assert (reply.status, "out of memory" in reply.error) == (400, True)
    for error in ("RuntimeError('CUDA out of memory')", "OSError(12, 'Cannot allocate memory')"):
        (folder / "execute").write_text(f"raise ValueError(repr({error}))")
        assert container.invoke("g").status == 507


@pytest.mark.parametrize("step", ["initialize", "finalize"])
def test_a_call_for_a_model_on_its_way_in_or_out_waits_for_it(container, step):
    """The platform gives up on a slow call, and then takes a 409 for loaded, or a 404 for gone."""
    folder = moody(container.folder("h"), **{step: WAIT})
    load = "POST", "/models", json.dumps({"model_name": "h", "url": str(container.folder("h"))})
    unload = "DELETE", "/models/h"
    first, second = (load, unload) if step == "initialize" else (unload, load)
    assert first is load or container.load("h").status == 200
    with contextlib.closing(http.client.HTTPConnection(container.server.platform, timeout=60)) as connection:
        connection.request(*first)
        wait_for((folder / "began").exists)
        connection.close()
        connection.request(*second)
        assert container.call("GET", "/models/h").status == 404  # by now the server has read the second call
        (folder / "go").touch()
        assert connection.getresponse().status == 200
    assert container.invoke("h").status == (200 if second is load else 404)
    assert len(container.server.workers()) == (second is load)


def test_the_platform_makes_room_at_507(container, tmp_path):
    taken = repr(str(tmp_path / "taken"))
    claim = f"if os.path.exists({taken}): raise MemoryError\nopen({taken}, 'w').close()"
    for target in ("a", "b"):
        moody(archive_folder(tmp_path, target), initialize=claim, finalize=f"os.remove({taken})")
    with runtime_client(container.server.platform, tmp_path) as client:
        for target in ("a", "b", "a"):
            reply = client.invoke_endpoint(EndpointName="e", TargetModel=target, Body=json.dumps(REQUEST))
            assert json.load(reply["Body"])["model_name"] == target


def test_an_unload_lets_requests_finish_with_their_parts(container):
    platform_models.bls_archive(container.folder("h"), 2)
    folder = container.folder("h") / "pipeline"
    source = platform_models.caller(first=WAIT)
    python_model(
        folder.parent, "pipeline", platform_models.VECTOR, f"import pathlib\nHERE = pathlib.Path('{folder}')\n{source}"
    )
    assert container.load("h").status == 200
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(container.invoke, "h")
        wait_for((folder / "began").exists)
        unload = pool.submit(container.call, "DELETE", "/models/h")
        wait_for(lambda: container.call("GET", "/models/h").status == 404)
        assert not unload.done()
        (folder / "go").touch()
        assert (reply.result().data("Y"), unload.result().status) == ([2, 4], 200)


def test_only_what_the_platform_unpacked_is_loaded(container, tmp_path):
    platform_models.multiplier(tmp_path / "elsewhere", "m", 2)
    container.folder("link").parent.mkdir(parents=True)
    container.folder("link").symlink_to(tmp_path / "elsewhere")
    for url in (tmp_path / "elsewhere", tmp_path / "models/../elsewhere", container.folder("link"), "a\0b"):
        reply = container.load("h", url)
        assert (reply.status, "url must be a folder under" in reply.error) == (400, True)
    reply = container.load("absent")
    assert (reply.status, "does not exist" in reply.error) == (400, True)
    assert "url" in container.call("POST", "/models", {"model_name": "h"}).error


def test_streams(launch, tmp_path):
    container = Container(launch, tmp_path, SAGEMAKER_TRITON_INFERENCE_TYPE="generate_stream")
    platform_models.talker(archive_folder(tmp_path, "t"))
    with runtime_client(container.server.platform, tmp_path) as client:
        reply = client.invoke_endpoint(EndpointName="e", TargetModel="t", Body='{"text_input": "a b"}')
    events = reply["Body"].read().decode().split("data: ")[1:]
    assert [json.loads(event)["text_output"] for event in events] == ["a", "b"]
