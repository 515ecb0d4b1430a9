"""`despina init` on the files of PyTorch, OpenVINO, the forest libraries and transformers."""

import json
import warnings

import pytest
import torch

from tests.e2e.tools.init_command import SERVE_FLAGS, check_printed_request, init, refusal, send
from tests.frameworks.forests import trained
from tests.frameworks.hub.tiny_encoders import save_classic
from tests.frameworks.llm.tiny_models import CONFIGS, save_tiny
from tests.frameworks.openvino import graphs
from tests.support.tools import despina


class Shift(torch.nn.Module):
    def forward(self, x):
        return x @ torch.ones(3, 2) + 1


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("init") / "my models").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(repository, serve_for_module):
    return serve_for_module(repository, *SERVE_FLAGS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    graphs.ov.save_model(graphs.convnet(), folder / "net.xml")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.trace(Shift(), torch.ones(1, 3)), folder / "traced.pt")
        rows = {"x": {0: torch.export.Dim("rows", max=4)}}
        torch.export.save(torch.export.export(Shift(), (torch.ones(2, 3),), dynamic_shapes=rows), folder / "shift.pt2")
    (folder / "boost.json").write_bytes(trained.xgboost_forest(trained.AMOUNT, "reg:squarederror").content)
    (folder / "light.txt").write_bytes(trained.lightgbm_forest(trained.BINARY, "binary").content)
    (folder / "trees.tl").write_bytes(
        trained.sklearn_forest(trained.AMOUNT, "RandomForestRegressor", max_depth=2).content
    )
    return folder


@pytest.mark.parametrize(
    ("order", "max_batch_size", "shape", "first"),
    [
        ("net.xml", 8, [1, 6], pytest.approx(1 / 6, abs=0.01)),
        ("shift.pt2", 4, [1, 2], 1),
        ("traced.pt --input=x:FP32:-1,3 --output=y:FP32:-1,2 --max-batch-size=32", 32, [1, 2], 1),
        ("boost.json", 1024, [1, 1], None),
        ("light.txt", 1024, [1, 1], None),
        ("trees.tl", 1024, [1, 1], None),
    ],
)
def test_the_printed_request_works(files, repository, server, order, max_batch_size, shape, first):
    check_printed_request(files, repository, server, order, max_batch_size, shape, first)


def test_a_language_model(tmp_path, repository, server):
    result = init(save_tiny(tmp_path / "tiny", next(iter(CONFIGS))), repository)
    assert "text_output" in json.loads(send(server, result))
    done = despina("init", "hf:some-org/Chat-1B", "models", cwd=tmp_path)
    assert (tmp_path / "models/Chat-1B/1/model.yaml").read_text() == 'model: "some-org/Chat-1B"\n'
    assert "  despina serve --model-repository=models\n" in done.stdout
    assert "  curl 127.0.0.1:8000/v2/models/Chat-1B/generate -d " in done.stdout


def test_an_embedder(tmp_path, repository, server):
    result = init(save_classic(tmp_path / "embedder"), repository)
    assert len(json.loads(send(server, result))["embedding"]) == 16


def test_flags_that_do_not_fit_a_torchscript_file_are_found_by_running_it(tmp_path, files):
    error = refusal(tmp_path, files / "traced.pt", "--input=x:FP32:-1,5", "--output=y:FP32:-1,2")
    assert "cannot be multiplied" in error and "correct --input and --output" in error
