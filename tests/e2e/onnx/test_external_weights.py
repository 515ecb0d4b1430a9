"""External weights that are links out of the version's folder, and locations that try to leave it."""

import numpy as np
import onnx
import pytest

from tests.e2e.gpu.scripted_models import parameter
from tests.support.array_calls import assert_same, failure, infer, lines
from tests.support.repositories import onnx_bytes, write_model
from tests.support.server import wait_for

WEIGHTS = np.arange(512, dtype=np.float32)
X = np.ones((1, 512), np.float32)
GROUP = parameter("worker_group", "all")
PLAIN = "g (float[N, 512] X) => (float[N, 512] Y) { Y = Mul(X, W) }"
BRANCHED = """g (float[N, 512] X) => (float[N, 512] Y) {
    yes = Constant <value = bool {1}> ()
    Y = If (yes) <then_branch = a () => (float[N, 512] A) { A = Mul(X, W) },
                  else_branch = b () => (float[N, 512] B) { B = Neg(X) }>
}"""
OUTSIDE = {"parent": "../weights", "absolute": "{store}/weights", "through_link": "folder/../store/weights"}


def model_with(location, graph=PLAIN):
    model = onnx.load_from_string(onnx_bytes(graph))
    owner = model.graph if graph is PLAIN else model.graph.node[1].attribute[0].g
    weights = owner.initializer.add(name="W", data_type=onnx.TensorProto.FLOAT, dims=[512], data_location="EXTERNAL")
    weights.external_data.add(key="location", value=location)
    model.metadata_props.add(key="location", value="../no file")
    return model.SerializeToString()


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    root = tmp_path_factory.mktemp("linked")
    repository, store = root / "models", root / "store"
    store.mkdir()
    (store / "weights").write_bytes(WEIGHTS.tobytes())
    with (store / "large").open("wb") as file:  # too large to be read into memory
        file.write(WEIGHTS.tobytes())
        file.truncate(65 << 20)
    (store / "graph").write_bytes(model_with("w.data"))

    def add(name, model, links):
        folder = write_model(repository, name, GROUP, {"model.onnx": model} if model else {})
        for link, target in links.items():
            (folder / "1" / link).symlink_to(target)
        return folder

    add("file", model_with("w.data"), {"w.data": "../../../store/weights"})
    add("large", model_with("folder/large"), {"folder": store})
    add("folder", model_with("./folder/weights"), {"folder": store})
    add("subgraph", model_with("w.data", BRANCHED), {"w.data": store / "weights"})
    add("cache", None, {"model.onnx": store / "graph", "w.data": store / "large"})
    (add("hard", model_with("w.data", BRANCHED), {}) / "1" / "w.data").hardlink_to(store / "weights")
    add("dangling", model_with("w.data"), {"w.data": store / "nothing"})
    for name, location in OUTSIDE.items():
        folder = add(name, model_with(location.format(store=store), BRANCHED), {"folder": store})
        (folder / "weights").write_bytes(WEIGHTS.tobytes())
    return serve_for_module(repository, "--exit-on-error=false")


@pytest.mark.parametrize("model", ["file", "large", "folder", "subgraph", "cache", "hard"])
def test_linked_weights_load(server, model):
    assert_same(infer(server, model, {"X": X}), {"Y": WEIGHTS[None]})


def test_only_large_weights_far_from_the_graphs_real_file_are_copied(server):
    assert lines(server, "/large/", "loaded from a copy")
    assert not lines(server, "/file/", "loaded from a copy")
    assert not lines(server, "/cache/", "loaded from a copy")


@pytest.mark.parametrize("model", OUTSIDE)
def test_the_graph_cannot_name_a_file_outside_its_folder(server, model):
    assert "must be a path inside" in failure(server, model)


def test_a_link_to_nothing_is_named(server):
    assert "w.data, which is not there" in failure(server, "dangling")


def test_linked_weights_change_only_by_a_load(serve, tmp_path):
    (blob := tmp_path / "blob").write_bytes(WEIGHTS.tobytes())
    folder = write_model(tmp_path / "models", "m", None, {"model.onnx": model_with("w.data")})
    (folder / "1" / "w.data").symlink_to(blob)
    server = serve(tmp_path / "models", "--model-control-mode=explicit", "--load-model=m")
    with blob.open("r+b") as file:
        file.write((-WEIGHTS).tobytes())
    assert_same(infer(server, "m", {"X": X}), {"Y": WEIGHTS[None]})

    (worker,) = server.workers()
    worker.kill()
    wait_for(lambda: lines(server, "has changed since"))
    wait_for(lambda: server.get("/v2/models/m/ready").status == 200)
    assert_same(infer(server, "m", {"X": X}), {"Y": WEIGHTS[None]})

    assert server.post("/v2/repository/models/m/load").status == 200
    assert_same(infer(server, "m", {"X": X}), {"Y": -WEIGHTS[None]})
