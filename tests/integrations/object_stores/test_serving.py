import json
import os
import random
import threading
import uuid
import zlib

import pytest

import despina
from tests.integrations.object_stores.emulators import AWS, BUCKET, Proxy
from tests.support.repositories import PREAMBLE
from tests.support.server import free_ports, wait_for

POLL = ("--model-control-mode=poll", "--repository-poll-secs=1")
EXPLICIT = "--model-control-mode=explicit"
TENSORS = b"""
input [{ name: "X" data_type: TYPE_INT64 dims: [1] }]
output [{ name: "Y" data_type: TYPE_INT64 dims: [1] }]
"""
CONFIG = b'backend: "python"' + TENSORS
# It answers with the checksum of its weights.
SOURCE = """
import zlib

class TritonPythonModel:
    def initialize(self, args):
        with open(os.path.join(os.path.dirname(__file__), "weights é"), "rb") as file:
            self.sum = zlib.crc32(file.read())

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([self.sum]))]) for _ in requests]
"""


class Repository:
    """A prefix of its own in an emulator's bucket."""

    def __init__(self, store, serve, downloads):
        self.store, self._serve, self.downloads = store, serve, downloads
        self.prefix = f"{uuid.uuid4().hex}/models"
        self.url = f"{store.url}/{self.prefix}"
        downloads.mkdir()

    def put(self, path, content):
        self.store.put(f"{self.prefix}/{path}", content)

    def add(self, name, weights=b"first", config=b""):
        self.put(f"{name}/1/weights é", weights)
        self.put(f"{name}/1/model.py", (PREAMBLE + SOURCE).encode())
        self.put(f"{name}/config.pbtxt", CONFIG + config)

    def remove(self, name):
        for path in ("config.pbtxt", "1/model.py", "1/weights é"):
            self.store.delete(f"{self.prefix}/{name}/{path}")

    def serve(self, *flags, url=None, wait=True, **variables):
        mounts = {f"TRITON_{cloud}_MOUNT_DIRECTORY": str(self.downloads) for cloud in ("AWS", "GCS", "AZURE")}
        env = os.environ | self.store.variables | mounts | variables
        return self._serve(url or self.url, *flags, wait=wait, env=env)

    def files(self):
        return sorted(name for _, _, names in os.walk(self.downloads) for name in names if not name.endswith(".pyc"))


@pytest.fixture(params=["s3", "gcs", "azure"])
def repository(request, emulator, serve, tmp_path):
    return Repository(emulator(request.param), serve, tmp_path / "downloads")


@pytest.fixture
def proxied(emulator, serve, tmp_path):
    """A repository in S3, and the proxy that servers reach it through."""
    repository = Repository(emulator("s3"), serve, tmp_path / "downloads")
    with Proxy(repository.store.port) as proxy:
        repository.url = f"s3://http://127.0.0.1:{proxy.server_port}/{BUCKET}/{repository.prefix}"
        yield repository, proxy


def ask(server, model="m"):
    reply = server.infer(model, ("X", "INT64", [1], [0]))
    return reply.data("Y")[0] if reply.status == 200 else reply.status


def load(server, model="m"):
    return server.post(f"/v2/repository/models/{model}/load")


def test_on_demand_keeps_only_the_downloads_of_loaded_models(proxied):
    repository, _ = proxied
    repository.add("m")
    repository.add("broken", config=b"nonsense")
    server = repository.serve("--model-control-mode=on-demand", "--model-idle-secs=2")
    assert server.get("/v2/models/m/ready").status == 200
    assert "model.py" not in repository.files()

    assert [ask(server, "broken"), ask(server)] == [503, zlib.crc32(b"first")]
    assert repository.files().count("model.py") == 1
    wait_for(lambda: "model.py" not in repository.files(), "the eviction")

    repository.add("broken", b"mended")
    wait_for(lambda: server.get("/v2/models/broken/ready").status == 200, "the change to be seen")
    assert ask(server, "broken") == zlib.crc32(b"mended")


def test_polling_follows_the_store(repository):
    repository.add("m")
    repository.add("leaves")
    repository.put("README", b"not a model")
    repository.put("m/1/empty", b"")
    repository.store.put(f"{repository.prefix}-old/other/config.pbtxt", b"beside the repository, not in it")
    server = repository.serve(*POLL)
    assert [ask(server), ask(server, "leaves")] == [zlib.crc32(b"first")] * 2

    repository.put("m/1/weights é", b"second")
    repository.add("arrives")
    repository.remove("leaves")
    expected = [zlib.crc32(b"second"), zlib.crc32(b"first"), 404]
    wait_for(lambda: [ask(server, name) for name in ("m", "arrives", "leaves")] == expected, "the changes")
    wait_for(lambda: repository.files().count("model.py") == 2, "the disk to be freed")
    assert server.stop() == 0
    assert os.listdir(repository.downloads) == []


def test_a_version_waits_for_the_rest_of_its_upload(proxied):
    repository, proxy = proxied
    repository.add("m")
    server = repository.serve(*POLL)
    repository.put("m/2/weights é", b"one shard")
    repository.put("m/2/model.py", (PREAMBLE + SOURCE).encode())
    server.wait_for_log("model 'm' has changed in .*; it waits for its files to stand still for 5 s")
    proxy.requests.clear()
    wait_for(lambda: len(proxy.requests) >= 2, "two more polls")
    assert (proxy.downloads(), ask(server)) == ([], zlib.crc32(b"first"))

    repository.put("m/2/weights é", b"both shards")
    wait_for(lambda: ask(server) != zlib.crc32(b"first"), "the new version")
    assert ask(server) == zlib.crc32(b"both shards")


def test_one_call_to_poll_takes_up_a_change(proxied, monkeypatch):
    repository, _ = proxied
    repository.add("m")
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("despina.repository.repositories._LEAST_SETTLE_SECONDS", 0.5)
    with despina.Server(model_repository=repository.url, model_control_mode=despina.ModelControlMode.POLL) as server:
        repository.put("m/1/weights é", b"second")
        server.poll_model_repository()
        assert server.model("m").predict({"X": [0]})["Y"] == [zlib.crc32(b"second")]


def test_a_connection_string_for_another_account_serves_nothing(emulator, serve, tmp_path):
    repository = Repository(emulator("azure"), serve, tmp_path / "downloads")
    repository.add("m")
    server = repository.serve(url=repository.url.replace("as://account", "as://production"), wait=False)
    assert server.process.wait(60) == 1
    assert "in the account 'production', but AZURE_STORAGE_CONNECTION_STRING is for 'account'" in server.log


@pytest.mark.parametrize("kind", ["s3", "azure"])  # the emulator of GCS ignores ranges
def test_a_large_file_comes_whole_from_its_parts(emulator, serve, tmp_path, kind):
    repository = Repository(emulator(kind), serve, tmp_path / "downloads")
    repository.add("m", weights := random.Random(1).randbytes(17 * 2**20 + 5))
    assert ask(repository.serve()) == zlib.crc32(weights)


def test_a_wrong_place_is_reported_in_the_stores_own_words(repository):
    repository.add("m")
    words = {"s3": "NoSuchBucket", "gs": "404 GET", "as": "The specified container does not exist"}[repository.url[:2]]
    for url, expected in (
        (repository.url.replace(BUCKET, "absent"), words),
        (repository.url + "x", "does not exist; check the path"),
        (repository.url + "/m", "is the folder of one model"),
    ):
        server = repository.serve(url=url, wait=False)
        assert server.process.wait(60) == 1
        assert expected in server.log


def test_an_endpoint_that_is_down_is_named(proxied):
    repository, _ = proxied
    (port,) = free_ports(1)
    server = repository.serve(url=f"s3://127.0.0.1:{port}/{BUCKET}", wait=False)
    assert server.process.wait(60) == 1
    assert f'Could not connect to the endpoint URL: "http://127.0.0.1:{port}' in server.log


def test_only_what_is_loaded_is_downloaded_and_kept(proxied):
    repository, proxy = proxied
    group = b'parameters { key: "worker_group" value { string_value: "together" } }'
    repository.add("m", config=group)
    repository.add("partner", config=group)
    repository.add("idle")
    server = repository.serve(EXPLICIT)
    assert [row["name"] for row in server.post("/v2/repository/index").json()] == ["idle", "m", "partner"]
    assert proxy.downloads() == []
    assert load(server).status == 200
    wait_for(lambda: ask(server, "partner") == zlib.crc32(b"first"))
    assert [path for path in proxy.downloads() if "/idle/1" in path] == []

    assert load(server, "idle").status == 200
    proxy.requests.clear()
    repository.put("idle/1/weights é", b"second")
    assert (load(server, "idle").status, ask(server, "idle")) == (200, zlib.crc32(b"second"))
    assert [path.rpartition("/")[2] for path in proxy.downloads()] == ["weights%20%C3%A9"]
    assert server.post("/v2/repository/models/idle/unload").status == 200
    wait_for(lambda: repository.files().count("model.py") == 2, "the disk to be freed")
    assert (load(server, "idle").status, ask(server, "idle")) == (200, zlib.crc32(b"second"))


def test_an_outage_or_a_broken_download_unloads_nothing(proxied):
    repository, proxy = proxied
    repository.add("m")
    server = repository.serve(*POLL)
    proxy.fault = lambda path, headers: "deny"
    server.wait_for_log("AccessDenied.*the role has expired; the models go on serving")
    repository.put("m/1/weights é", b"second")
    repository.add("new")
    proxy.fault = lambda path, headers: "cut" if "weights" in path else None
    for name in ("m", "new"):
        server.wait_for_log(f"cannot download .*/{name}: .*stays as it is")
    assert (ask(server), server.get("/v2/health/ready").status) == (zlib.crc32(b"first"), 200)

    # A worker that starts now finds the old files, whole.
    (worker,) = server.workers()
    worker.kill()
    wait_for(lambda: server.workers() not in ([], [worker]) and ask(server) == zlib.crc32(b"first"), "the restart")

    proxy.fault = lambda path, headers: None
    wait_for(lambda: [ask(server), ask(server, "new")] == [zlib.crc32(b"second"), zlib.crc32(b"first")])


def test_a_load_gets_the_stores_error_and_local_models_still_load(proxied, tmp_path):
    repository, proxy = proxied
    repository.add("m")
    (tmp_path / "local/near/1").mkdir(parents=True)
    for path, content in (("config.pbtxt", CONFIG), ("1/model.py", (PREAMBLE + SOURCE).encode()), ("1/weights é", b"")):
        (tmp_path / "local/near" / path).write_bytes(content)
    server = repository.serve(EXPLICIT, "--load-model=m", f"--model-repository={tmp_path / 'local'}")
    proxy.fault = lambda path, headers: "deny"
    for reply in (load(server), load(server, "unheard"), server.post("/v2/repository/index")):
        assert (reply.status, "the role has expired" in reply.error) == (503, True)
    assert (load(server, "near").status, ask(server)) == (200, zlib.crc32(b"first"))


def test_files_that_change_during_a_download_are_not_mixed(proxied):
    repository, proxy = proxied
    repository.add("m")
    server = repository.serve(EXPLICIT)

    def upload_more(path, headers):
        if path.endswith("model.py"):
            repository.put("m/1/more", b"x")

    proxy.fault = upload_more
    assert "its files changed meanwhile" in load(server).error
    assert load(server).status == 200


def test_parts_come_at_once_with_progress_and_a_stop_does_not_wait_for_them(proxied):
    repository, proxy = proxied
    repository.add("m", bytes(20 * 2**20))
    ranges, release = set(), threading.Event()

    def hold(path, headers):
        if "weights" in path and not headers["Range"].startswith("bytes=0-"):
            ranges.add(headers["Range"])
            release.wait(60)

    proxy.fault = hold
    server = repository.serve(wait=False)
    server.wait_for_log(r"downloading .*/m: 40% of 20.0 MiB")
    assert len(ranges) == 2
    assert server.stop() == 0  # which allows less time than a read's timeout
    release.set()
    assert os.listdir(repository.downloads) == []


def test_odd_keys_stay_inside_and_markers_make_folders(proxied):
    repository, _ = proxied
    repository.add("m")
    for key in ("m/", "m/1", "m/../../escaped", "m//double", "../up/file", ".hidden/config.pbtxt"):
        repository.put(key, b"")
    step = 'model_name: "m" model_version: -1 input_map {key: "X" value: "X"} output_map {key: "Y" value: "Y"}'
    scheduling = f"ensemble_scheduling {{ step [{{ {step} }}] }}".encode()
    repository.put("whole/config.pbtxt", b'platform: "ensemble"' + TENSORS + scheduling)
    repository.put("whole/1/", b"")
    server = repository.serve(EXPLICIT, "--load-model=whole")
    assert ask(server, "whole") == zlib.crc32(b"first")
    assert repository.files() == ["config.pbtxt", "config.pbtxt", "model.py", "weights é"]


def test_the_longest_prefix_chooses_the_credentials(proxied, tmp_path):
    repository, proxy = proxied
    repository.add("m")
    keys = {"": "general", repository.url[:-3]: "nearest", "s3://other": "wrong"}
    listed = {"s3": {prefix: {"key_id": key, "secret_key": "s", "region": "eu-west-1"} for prefix, key in keys.items()}}
    (tmp_path / "credentials.json").write_text(json.dumps(listed))
    repository.serve(EXPLICIT, TRITON_CLOUD_CREDENTIAL_PATH=str(tmp_path / "credentials.json"))
    signed = proxy.requests[0][1]["Authorization"]
    assert "Credential=nearest/" in signed
    assert "/eu-west-1/" in signed


def test_new_keys_in_the_file_of_credentials_end_an_outage(proxied, tmp_path):
    repository, proxy = proxied
    repository.add("m")
    file = tmp_path / "credentials.json"
    file.write_text(json.dumps({"s3": {"": {"key_id": "old", "secret_key": "s"}}}))
    server = repository.serve(EXPLICIT, TRITON_CLOUD_CREDENTIAL_PATH=str(file))
    proxy.fault = lambda path, headers: "deny" if "Credential=old/" in headers["Authorization"] else None
    assert load(server).status == 503
    file.write_text(json.dumps({"s3": {"": {"key_id": "new", "secret_key": "s"}}}))
    assert load(server).status == 200


def test_an_embedded_server_registers_a_store(proxied, tmp_path, monkeypatch):
    repository, _ = proxied
    repository.add("m")
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "none").mkdir()
    with despina.Server(model_repository=tmp_path / "none", model_control_mode=despina.ModelControlMode.EXPLICIT) as s:
        s.register_model_repository(repository.url, {"m": "renamed"})
        assert s.load("renamed").predict({"X": [0]})["Y"] == [zlib.crc32(b"first")]
