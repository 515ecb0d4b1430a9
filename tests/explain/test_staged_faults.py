"""Each fault is staged on a real server, named by `despina explain`, and mended with the lines that it gives."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.explain import stage
from tests.explain.stage import send
from tests.support.models import onnx_model
from tests.support.server import wait_for
from tests.support.tools import despina


class Scene:
    def __init__(self, server, repository):
        self.server, self.repository = server, repository

    def load(self, *names):
        for name in names:
            reply = self.server.post(f"/v2/repository/models/{name}/load")
            assert reply.status == 200, reply.body

    def explain(self, model):
        result = despina("explain", model, "--url", self.server.http_address, "--json")
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        return report["models"][0], report["advice"]

    def follow(self, advice):
        for change in advice["config"]:
            file = self.repository / change["model"] / "config.pbtxt"
            config, lines = (text_format.Parse(text, ModelConfig()) for text in (file.read_text(), change["lines"]))
            for port in lines.input:
                next(each for each in config.input if each.name == port.name).MergeFrom(port)
            lines.ClearField("input")
            for field, _ in lines.ListFields():
                if field.name != "parameters":
                    config.ClearField(field.name)
            config.MergeFrom(lines)
            file.write_text(text_format.MessageToString(config))
        self.load(*(change["model"] for change in advice["config"]))


@pytest.fixture(scope="module")
def scene(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    return Scene(serve_for_module(repository, "--model-control-mode=explicit"), repository)


def kinds(advice):
    return [each["kind"] for each in advice]


def shares(model):
    measured = model["measured"]
    found = {part.get("model", part["part"]): part["seconds"] for part in measured["time"]}
    assert sum(found.values()) == pytest.approx(measured["latency_seconds"]["mean"], rel=0.01)
    return {name: seconds / sum(found.values()) for name, seconds in found.items()}


def test_a_healthy_model_gets_no_advice(scene):
    stage.sleeper(scene.repository, "alone", 0.05)
    stage.sleeper(scene.repository, "batched", 0.05, "dynamic_batching {}")
    scene.load("alone", "batched")
    send(scene.server, "alone")
    send(scene.server, "batched", clients=6)
    for name, requests in (("alone", 12), ("batched", 72)):
        model, advice = scene.explain(name)
        assert (advice, model["measured"]["requests"]) == ([], requests)
        assert model["measured"]["latency_seconds"]["p99"] >= model["measured"]["latency_seconds"]["p50"] >= 0.048
    model, _ = scene.explain("alone")
    assert "goes to the model's own work" in model["summary"]
    assert all(shares(model)[part] > 0 for part in ("receiving", "queue", "compute", "copies", "sending"))
    assert [(each["kind"], each["pid"] in [w.pid for w in scene.server.workers()]) for each in model["instances"]] == [
        ("CPU", True)
    ]


def test_an_overloaded_model_without_batching(scene):
    stage.sleeper(scene.repository, "crowded", 0.03)
    scene.load("crowded")
    send(scene.server, "crowded", clients=8, each=5)
    model, advice = scene.explain("crowded")
    assert kinds(advice) == ["batching", "instances"]
    assert shares(model)["queue"] > 0.6

    scene.follow(advice[0])
    send(scene.server, "crowded", clients=8, each=5)
    model, advice = scene.explain("crowded")
    assert (advice, model["measured"]["requests"]) == ([], 40)  # what came before the reload is forgotten
    assert model["measured"]["batch_size"] > 2


@pytest.mark.parametrize(
    ("name", "config", "kind"),
    [
        ("refusing", 'parameters { key: "max_queue_seconds" value { string_value: "0.02" } }', "batching"),
        ("bounded", "dynamic_batching { default_queue_policy { max_queue_size: 1 } }", "instances"),
    ],
)
def test_a_model_that_keeps_its_queue_short_by_refusing(scene, name, config, kind):
    stage.sleeper(scene.repository, name, 0.05, config)
    scene.load(name)
    statuses = []

    def client(_):
        while statuses.count(200) < 20:
            statuses.append(scene.server.infer(name, ("X", "FP32", [1, 1], [0])).status)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    found = {each["kind"].replace("capacity", "instances"): each["why"] for each in scene.explain(name)[1]}
    assert "of the requests were refused for overload" in found[kind]


def test_several_instance_groups_grow_together(scene):
    stage.sleeper(scene.repository, "grouped", 0.05, "instance_group [{ kind: KIND_CPU }, { kind: KIND_CPU }]")
    scene.load("grouped")
    send(scene.server, "grouped", clients=16, each=3)
    (more,) = [each for each in scene.explain("grouped")[1] if each["kind"] == "instances"]
    counts = [group.count for group in text_format.Parse(more["config"][0]["lines"], ModelConfig()).instance_group]
    assert len(counts) == 2 and more["title"] == f"Run {sum(counts)} instances, not 2"


def test_failed_batches_keep_an_instance_busy_too(scene):
    folder = stage.sleeper(scene.repository, "failing", 0.05)
    code = folder / "1/model.py"
    code.write_text(
        code.read_text().replace("        return [", "        assert not requests[0].request_id()\n        return [")
    )
    scene.load("failing")
    for id in ("", *["wrong"] * 10, ""):
        scene.server.infer("failing", ("X", "FP32", [1, 1], [0]), id=id)
    measured = scene.explain("failing")[0]["measured"]
    assert measured["failures"] == 10 and measured["busy_share"] > 0.4  # the successes alone make a sixth


def test_a_batch_that_does_not_end(scene, tmp_path):
    folder, hold = stage.sleeper(scene.repository, "stuck", 0), tmp_path / "hold"
    code = folder / "1/model.py"
    code.write_text(code.read_text().replace("time.sleep(0)", f"while os.path.exists('{hold}'): time.sleep(0.01)"))
    scene.load("stuck")
    send(scene.server, "stuck")
    hold.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(send, scene.server, "stuck", clients=3, each=1)
            wait_for(lambda: scene.explain("stuck")[1], "advice")
            model, advice = scene.explain("stuck")
            printed = despina("explain", "--url", scene.server.http_address).stdout
        finally:
            hold.unlink()
    assert kinds(advice) == ["stuck"] and f"--pid {model['instances'][0]['pid']}" in advice[0]["why"]
    assert "A batch has been running for" in printed and "with 2 requests waiting" in printed
    assert "stuck" not in kinds(scene.explain("stuck")[1])


def step(scene, model, id, **flags):
    reply = scene.server.infer(model, ("X", "FP32", [1, 1], [0]), parameters={"sequence_id": id, **flags})
    assert reply.status == 200, reply.body


@pytest.mark.parametrize("strategy", ["oldest { max_candidate_sequences: 8", "direct { minimum_slot_utilization: 1"])
def test_a_sequence_batchers_delay(scene, strategy):
    name = strategy.split()[0]
    stage.sleeper(
        scene.repository, name, 0, f"sequence_batching {{ {strategy} max_queue_delay_microseconds: 40000 }} }}"
    )
    scene.load(name)
    for id in range(1, 13):
        step(scene, name, id, sequence_start=True, sequence_end=True)
    model, advice = scene.explain(name)
    assert (model["batching"], kinds(advice)) == ("sequence", ["delay"])
    assert advice[0]["config"][0]["lines"] == f"sequence_batching {{ {name} {{ max_queue_delay_microseconds: 0 }} }}"


def test_sequences_that_wait_for_a_slot(scene):
    config = "sequence_batching { max_sequence_idle_microseconds: 50000 oldest { max_candidate_sequences: 1 } }"
    stage.sleeper(scene.repository, "narrow", 0, config)
    scene.load("narrow")
    for id in range(1, 13):  # each waits until the one before has expired
        step(scene, "narrow", id, sequence_start=True)
    _, advice = scene.explain("narrow")
    assert kinds(advice) == ["slots"] and "max_candidate_sequences: 4" in advice[0]["config"][0]["lines"]


def test_full_batches(scene):
    stage.sleeper(scene.repository, "full", 0.05, "dynamic_batching {}")
    scene.load("full")
    send(scene.server, "full", clients=40, each=4)
    model, advice = scene.explain("full")
    assert model["measured"]["batches_closed_by"]["full"] > 0.5
    assert {each["kind"]: each["config"][0]["lines"] for each in advice}["batch_size"] == "max_batch_size: 16"


def test_a_delay_that_never_gathers_a_batch(scene):
    stage.sleeper(scene.repository, "patient", 0, "dynamic_batching { max_queue_delay_microseconds: 60000 }")
    scene.load("patient")
    send(scene.server, "patient")
    model, advice = scene.explain("patient")
    assert (kinds(advice), model["measured"]["batches_closed_by"]) == (["delay"], {"delay": 1})
    assert "gathers no batch" in advice[0]["title"]

    scene.follow(advice[0])
    send(scene.server, "patient")
    model, advice = scene.explain("patient")
    assert "delay" not in kinds(advice)
    assert model["measured"]["batches_closed_by"] == {"none_waiting": 1}


def test_shapes_that_prevent_batching(scene):
    stage.sleeper(scene.repository, "ragged", 0.03, "dynamic_batching {}")
    scene.load("ragged")
    send(scene.server, "ragged", clients=8, each=5, width=lambda client: 10 + client)
    model, advice = scene.explain("ragged")
    assert kinds(advice)[0] == "shapes"
    assert "The input X came as [1" in advice[0]["why"]
    assert model["measured"]["batch_size"] == 1

    scene.follow(advice[0])
    send(scene.server, "ragged", clients=8, each=5, width=lambda client: 10 + client)
    model, advice = scene.explain("ragged")
    assert (advice, model["measured"]["batch_size"] > 2) == ([], True)


def test_a_bls_model_that_waits_for_slow_calls(scene):
    stage.sleeper(scene.repository, "slow", 0.03)
    stage.sleeper(scene.repository, "brisk", 0.005)
    stage.caller(scene.repository, "serial", ["slow", "brisk", "slow"])
    stage.caller(scene.repository, "parallel", ["slow", "slow", "slow"], at_once=True)
    scene.load("slow", "brisk", "serial", "parallel")
    send(scene.server, "serial")
    model, advice = scene.explain("serial")
    assert "goes to calls to slow" in model["summary"]
    assert {part["model"]: part["count"] for part in model["measured"]["time"] if "model" in part} == {
        "slow": 2,
        "brisk": 1,
    }
    assert shares(model)["slow"] > shares(model)["brisk"] > 0
    assert "serial_calls" in kinds(advice)

    send(scene.server, "parallel")
    model, advice = scene.explain("parallel")
    assert model["measured"]["calls_overlap"] and shares(model)["slow"] > 0.5
    assert "serial_calls" not in kinds(advice)
    (calls,) = [part for part in model["measured"]["time"] if "model" in part]
    assert calls["seconds_each"] > 0.03 and calls["seconds_each"] > calls["seconds"] / calls["count"]


def test_a_bls_model_whose_calls_are_mostly_travel(scene):
    stage.sleeper(scene.repository, "leaf", 0)
    stage.caller(scene.repository, "chatty", ["leaf"] * 100)
    scene.load("leaf", "chatty")
    send(scene.server, "chatty")
    _, advice = scene.explain("chatty")
    (grouping,) = [each for each in advice if each["kind"] == "worker_group"]
    assert [change["model"] for change in grouping["config"]] == ["chatty", "leaf"]

    scene.follow(grouping)
    send(scene.server, "chatty")
    model, advice = scene.explain("chatty")
    assert (model["worker_group"], {"worker_group", "serial_calls"} & set(kinds(advice))) == ("chatty", set())
    assert [part["count"] for part in model["measured"]["time"] if part["part"] == "call"] == [100]


def test_no_worker_group_is_advised_where_it_cannot_help(scene):
    environment = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{sys.prefix}" }} }}'
    stage.sleeper(scene.repository, "near", 0)
    stage.sleeper(scene.repository, "apart", 0, environment)
    stage.caller(scene.repository, "awaiting", ["near"], at_once=True)
    stage.caller(scene.repository, "reaching", ["apart"] * 100)
    scene.load("near", "apart", "awaiting", "reaching")
    for name in ("awaiting", "reaching"):
        send(scene.server, name)
        assert "worker_group" not in kinds(scene.explain(name)[1])


def test_an_ensembles_steps_and_their_advice(scene):
    stage.sleeper(scene.repository, "first", 0)
    stage.sleeper(scene.repository, "second", 0.03)
    stage.ensemble(scene.repository, "both", ("first", "X", "T"), ("second", "T", "Y"))
    scene.load("both")
    send(scene.server, "both", clients=8, each=4)
    model, advice = scene.explain("both")
    assert model["steps"] == [{"model": "first", "after": []}, {"model": "second", "after": [0]}]
    assert shares(model)["second"] > 0.7
    assert (advice[0]["model"], advice[0]["kind"]) == ("second", "batching")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads wait")
def test_too_many_threads_for_the_cores(serve, tmp_path):
    graph = """g (float[B, N] X) => (float[B, N] Y) {
        Size = Constant <value_ints = [1024, 1024]> ()
        Sum = ReduceSum(X)
        A = Expand(Sum, Size)
        Square = MatMul(A, A)
        Cube = MatMul(Square, A)
        Total = ReduceSum(Cube)
        Y = Add(X, Total)
    }"""
    threads = 'parameters { key: "intra_op_thread_count" value { string_value: "16" } }'
    config = f'backend: "onnxruntime" {stage.BATCHES} instance_group [{{ count: 1 kind: KIND_CPU }}] {threads}'
    onnx_model(tmp_path, "dense", config, graph)
    core = {min(os.sched_getaffinity(0))}
    flags = ("--model-control-mode=explicit", "--load-model=dense")
    scene = Scene(serve(tmp_path, *flags, preexec_fn=lambda: os.sched_setaffinity(0, core)), tmp_path)

    def send_until_measured():
        def is_measured():
            send(scene.server, "dense", each=1)
            measured = scene.server.get("/v2/explain").json()["models"][0]["measured"]
            return measured and measured["cpu"] and measured["requests"] >= 10

        wait_for(is_measured, "the workers' use of the CPU")
        return scene.explain("dense")

    _, advice = send_until_measured()
    assert kinds(advice) == ["threads"]
    assert '"intra_op_thread_count" value { string_value: "1" }' in advice[0]["config"][0]["lines"]
    scene.follow(advice[0])
    assert send_until_measured()[1] == []
